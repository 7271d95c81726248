"""Every key of a fine-tuning recipe."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe, ShardsConfig


@dataclass(kw_only=True)
class VqaData(ShardsConfig):
    questions: Path
    annotations: Path
    validation_questions: Path | None = None
    """Their images must be among the shards too."""
    validation_annotations: Path | None = None
    answers: Path | None = None
    """The answer list, one a line or as a JSON list. By default it is built from the annotations."""
    min_answer_count: PositiveInt = 9
    """A built list takes what is the commonest answer to at least this many questions."""

    def __post_init__(self) -> None:
        if (self.validation_questions is None) != (self.validation_annotations is None):
            raise ValueError("give both validation_questions and validation_annotations, or neither")


@dataclass(kw_only=True)
class VqaRecipe(ModelRecipe):
    data: VqaData
    head_dropout: Dropout = 0.5
    """Between the two layers of the answer head."""

    free_keys = ModelRecipe.free_keys | {
        *("data.shards", "data.questions", "data.annotations", "data.answers"),
        *("data.validation_questions", "data.validation_annotations"),
    }
