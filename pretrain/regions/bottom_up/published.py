"""The published detector, as its Detectron2 port and unc-nlp/frcnn-vg-finetuned store it."""

from pathlib import Path

import torch

from pretrain.regions.bottom_up.config import DetectorConfig
from pretrain.regions.bottom_up.foreign import (
    Place,
    check_shapes,
    read_tensors,
    shapes_at,
    take_weights,
    without_counters,
)
from pretrain.regions.bottom_up.network import PIXEL_STD, Detector
from pretrain.regions.bottom_up.resnet import FoldedConv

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


def load_published(path: Path) -> Detector:
    tensors = without_counters(read_tensors(path))
    with torch.device("meta"):
        detector = Detector(CONFIG, CLASS_COUNT, ATTRIBUTE_COUNT)
    places = _places(detector)
    shapes = shapes_at(detector, places) | {_ANCHORS: (len(detector.proposer.cell_anchors), 4)}
    check_shapes(path, "the published bottom-up detector", tensors, shapes)
    take_weights(detector.to_empty(device="cpu"), places, tensors)

    # These are Caffe's anchors, which differ from computed ones in order, centre and rounding.
    detector.proposer.cell_anchors = tensors[_ANCHORS].tolist()
    # It was trained on BGR from 0 to 255.
    stem = detector.backbone.stem
    stem.weight.data, stem.scale = stem.weight.data.flip(1), stem.scale * (255 * PIXEL_STD)
    return detector


def _places(detector: Detector) -> dict[str, Place]:
    places = {ours: Place(theirs) for ours, theirs in _PLAIN_LAYERS.items()}
    for name, layer in detector.named_modules():
        if isinstance(layer, FoldedConv):
            theirs = name.replace("stem", "stem.conv1").replace("head.", "roi_heads.")
            places[name] = Place(theirs, norm=f"{theirs}.norm")
    return places
