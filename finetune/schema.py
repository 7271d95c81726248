"""The keys that the recipes of several tasks have in their `data` section."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pretrain.recipes.schema import ShardsConfig


@dataclass(kw_only=True)
class ExamplesData(ShardsConfig):
    hold_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Without a file to validate on: the share of the training images, such as 0.05, to validate on."""
    image_column: list[str] = field(default_factory=list)
    """The column or key that names the image, if it has none of the usual names."""


@dataclass(kw_only=True)
class QuestionsData(ExamplesData):
    validation_questions: list[Path] = field(default_factory=list)
    """Scored after each epoch, and the best model is kept. Their images must be among the shards too."""
    question_column: list[str] = field(default_factory=list)
    answer_column: list[str] = field(default_factory=list)
    """For VQA, several hold the answers of several people."""

    def __post_init__(self) -> None:
        if self.validation_questions and self.hold_out:
            raise ValueError("give validation_questions or hold_out, not both")
