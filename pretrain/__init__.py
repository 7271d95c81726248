"""Pretraining of a two-stream vision-language Transformer. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pretrain.inference.dataset import ShardDataset
    from pretrain.model.embedder import Siglip
    from pretrain.model.pairs import Batch, Outputs, Pair
    from pretrain.model.pretraining import PretrainingModel
    from pretrain.regions.types import Regions

__all__ = ["Batch", "Outputs", "Pair", "PretrainingModel", "Regions", "ShardDataset", "Siglip"]

_MODULES = {
    **dict.fromkeys(("Batch", "Outputs", "Pair"), "model.pairs"),
    "PretrainingModel": "model.pretraining",
    "Regions": "regions.types",
    "ShardDataset": "inference.dataset",
    "Siglip": "model.embedder",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that commands without a model do not wait for torch.
    if name in _MODULES:
        return getattr(importlib.import_module(f"pretrain.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
