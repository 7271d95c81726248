"""A trained detector as a folder: config.json, the trained tensors and the fixed ones."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.files import read_versioned_json, write_json
from pretrain.common.tensors import WEIGHTS_FILE, load_checked_tensors, save_tensors
from pretrain.regions.bottom_up.config import DetectorConfig
from pretrain.regions.bottom_up.foreign import check_shapes
from pretrain.regions.bottom_up.network import Detector
from pretrain.regions.importers import Names

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
FIXED_FILE = "fixed.safetensors"


@dataclass
class _Description:
    format_version: int
    kind: Literal["detector"]
    model: DetectorConfig
    class_names: list[str]
    attribute_names: list[str]


def save_config(config: DetectorConfig, names: Names, fixed: Mapping[str, Tensor], folder: Path) -> None:
    """Write everything but the trained tensors, which the engine saves."""
    write_json(folder / CONFIG_FILE, asdict(_Description(FORMAT_VERSION, "detector", config, *names)))
    save_tensors(folder / FIXED_FILE, fixed)


def load_stored(folder: Path) -> tuple[Detector, Names]:
    """An exported detector, or a checkpoint."""
    if not (folder / FIXED_FILE).exists():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise InputError(f"{folder}: no detector of train-detector here (no {FIXED_FILE}){hint}")
    description = read_versioned_json(folder / CONFIG_FILE, _Description, FORMAT_VERSION)
    names = Names(description.class_names, description.attribute_names)
    detector = Detector(description.model, *map(len, names))
    load_weights(detector, folder)
    return detector, names


def load_weights(detector: Detector, folder: Path) -> None:
    tensors = load_checked_tensors(folder / FIXED_FILE) | load_checked_tensors(folder / WEIGHTS_FILE)
    shapes = {name: tuple(tensor.shape) for name, tensor in detector.state_dict().items()}
    check_shapes(folder, "the detector's settings", tensors, shapes)
    detector.load_state_dict(tensors)
