"""Fine-tuning for visual question answering, grounding, retrieval and VCR, through pretrain.engine."""

from typing import TYPE_CHECKING

from pretrain.common.plugins import lazy_exports

if TYPE_CHECKING:
    from finetune.grounding.model import GroundingModel
    from finetune.retrieval.model import RetrievalModel
    from finetune.vcr.model import VcrModel
    from finetune.vqa.models.base import VqaModel

__all__ = ["GroundingModel", "RetrievalModel", "VcrModel", "VqaModel"]

__getattr__ = lazy_exports(
    __name__,
    {
        "GroundingModel": "grounding.model",
        "RetrievalModel": "retrieval.model",
        "VcrModel": "vcr.model",
        "VqaModel": "vqa.models.base",
    },
)
