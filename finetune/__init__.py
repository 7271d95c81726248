"""Visual question answering, trained through pretrain.engine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finetune.vqa.models.base import VqaModel

__all__ = ["VqaModel"]


def __getattr__(name: str) -> type:
    # Imported on first use, so that commands without a model do not wait for torch.
    if name == "VqaModel":
        from finetune.vqa.models.base import VqaModel

        return VqaModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
