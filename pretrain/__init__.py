"""Pretraining of a two-stream vision-language Transformer. docs/python.md describes these names."""

from typing import TYPE_CHECKING

from pretrain.common.plugins import lazy_exports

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
__getattr__ = lazy_exports(__name__, _MODULES)
