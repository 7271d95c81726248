"""Fine-tuning for visual question answering, grounding, retrieval and VCR, through pretrain.engine."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finetune.grounding.model import GroundingModel
    from finetune.retrieval.model import RetrievalModel
    from finetune.vcr.model import VcrModel
    from finetune.vqa.models.base import VqaModel

__all__ = ["GroundingModel", "RetrievalModel", "VcrModel", "VqaModel"]

_MODULES = {
    "GroundingModel": "finetune.grounding.model",
    "RetrievalModel": "finetune.retrieval.model",
    "VcrModel": "finetune.vcr.model",
    "VqaModel": "finetune.vqa.models.base",
}


def __getattr__(name: str) -> type:
    # Imported on first use, so that commands without a model do not wait for torch.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
