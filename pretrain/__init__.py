"""Pretraining of a two-stream vision-language Transformer. See docs/architecture.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pretrain.model.pretraining import PretrainingModel

__all__ = ["PretrainingModel"]


def __getattr__(name: str) -> type:
    # Imported on first use, so that commands without a model do not wait for torch.
    if name == "PretrainingModel":
        from pretrain.model.pretraining import PretrainingModel

        return PretrainingModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
