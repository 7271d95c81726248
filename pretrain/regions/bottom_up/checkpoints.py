"""The detector's weights: a folder of `train-detector`, or the published ones in Detectron2's layout."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.files import read_versioned_json, write_json
from pretrain.common.tensors import WEIGHTS_FILE, load_checked_tensors, save_tensors
from pretrain.regions.bottom_up.config import DetectorConfig
from pretrain.regions.bottom_up.foreign import ForeignLayer, check_shapes, load_foreign, read_tensors
from pretrain.regions.bottom_up.network import PIXEL_STD, Detector
from pretrain.regions.bottom_up.resnet import FoldedConv
from pretrain.regions.importers import Names

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
FIXED_FILE = "fixed.safetensors"

CONFIG = DetectorConfig(caffe_strides=True)
CLASS_COUNT, ATTRIBUTE_COUNT = 1600, 400

_ANCHORS = "proposal_generator.anchor_generator.cell_anchors.0"
_PLAIN_LAYERS = {
    "proposer.hidden": "proposal_generator.rpn_head.conv",
    "proposer.logits": "proposal_generator.rpn_head.objectness_logits",
    "proposer.offsets": "proposal_generator.rpn_head.anchor_deltas",
    "head.classes": "roi_heads.box_predictor.cls_score",
    "head.offsets": "roi_heads.box_predictor.bbox_pred",
    "head.class_embedding": "roi_heads.box_predictor.cls_embedding",
    "head.attribute_hidden": "roi_heads.box_predictor.fc_attr",
    "head.attributes": "roi_heads.box_predictor.attr_score",
}


@dataclass
class _StoredConfig:
    format_version: int
    kind: Literal["detector"]
    model: DetectorConfig
    class_names: list[str]
    attribute_names: list[str]


def save_config(config: DetectorConfig, names: Names, fixed: Mapping[str, Tensor], folder: Path) -> None:
    """Write everything but the trained tensors, which the engine saves."""
    write_json(folder / CONFIG_FILE, asdict(_StoredConfig(FORMAT_VERSION, "detector", config, *names)))
    save_tensors(folder / FIXED_FILE, fixed)


def load_stored(folder: Path) -> tuple[Detector, Names]:
    """Load a detector of `train-detector`, from its export or from a checkpoint."""
    if not (folder / FIXED_FILE).exists():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise InputError(f"{folder}: no detector of train-detector here (no {FIXED_FILE}){hint}")
    description = read_versioned_json(folder / CONFIG_FILE, _StoredConfig, FORMAT_VERSION)
    names = Names(description.class_names, description.attribute_names)
    detector = Detector(description.model, *map(len, names))
    load_weights(detector, folder)
    return detector, names


def load_weights(detector: Detector, folder: Path) -> None:
    tensors = load_checked_tensors(folder / FIXED_FILE) | load_checked_tensors(folder / WEIGHTS_FILE)
    shapes = {name: tuple(tensor.shape) for name, tensor in detector.state_dict().items()}
    check_shapes(folder, "the detector's settings", tensors, shapes)
    detector.load_state_dict(tensors)


def load_published(path: Path) -> Detector:
    """Load the published detector from either of its files."""
    tensors, what = read_tensors(path), "the published bottom-up detector"
    with torch.device("meta"):
        detector = Detector(CONFIG, CLASS_COUNT, ATTRIBUTE_COUNT)
    anchors = {_ANCHORS: tensors.pop(_ANCHORS)} if _ANCHORS in tensors else {}
    load_foreign(path, what, tensors, detector.to_empty(device="cpu"), _places(detector))
    check_shapes(path, what, anchors, {_ANCHORS: (len(detector.proposer.cell_anchors), 4)})

    # These are Caffe's anchors, which differ from computed ones in order, centre and rounding.
    detector.proposer.cell_anchors = anchors[_ANCHORS].tolist()
    # It was trained on BGR from 0 to 255.
    stem = detector.backbone.stem
    stem.weight.data, stem.scale = stem.weight.data.flip(1), stem.scale * (255 * PIXEL_STD)
    return detector


def _places(detector: Detector) -> dict[str, ForeignLayer]:
    """The name that the published files have for each layer."""
    places = {ours: ForeignLayer(theirs) for ours, theirs in _PLAIN_LAYERS.items()}
    for name, layer in detector.named_modules():
        if isinstance(layer, FoldedConv):
            theirs = name.replace("stem", "stem.conv1").replace("head.", "roi_heads.")
            places[name] = ForeignLayer(theirs, norm=f"{theirs}.norm")
    return places
