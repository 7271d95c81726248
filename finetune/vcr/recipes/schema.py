"""Every key of a VCR recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from pretrain.engine.spec import TaskSpec
from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe, ShardsConfig
from pretrain.shards.location import RecipeLocation


@dataclass(kw_only=True)
class VcrData(ShardsConfig):
    questions: list[Path]
    """VCR's JSON Lines, A-OKVQA's JSON, or tables with the columns image, question, choices and answer."""
    validation_questions: list[Path] = field(default_factory=list)
    """Scored after each epoch, and the best model is kept. Their images must be among the shards too."""
    hold_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Without validation questions: the share of the training images, such as 0.05, to validate on."""
    object_shards: list[RecipeLocation] = field(default_factory=list)
    """The same images at the boxes of VCR's metadata (`shard --boxes`). They follow the detected regions."""
    image_column: str | None = None
    question_column: str | None = None
    choices_column: list[str] = field(default_factory=list)
    """One column of lists, or a column for each choice."""
    answer_column: str | None = None

    def __post_init__(self) -> None:
        if self.validation_questions and self.hold_out:
            raise ValueError("give validation_questions or hold_out, not both")


@dataclass(kw_only=True)
class VcrRecipe(ModelRecipe):
    data: VcrData
    loss: Literal["sigmoid", "softmax"] = "sigmoid"
    """On each choice, as in the official code, or over all of a question's, as in ViLBERT."""
    head_dropout: Dropout = 0.1
    """Before the layers that score a choice."""

    free_keys = ModelRecipe.free_keys | {
        f"data.{key}" for key in ("questions", "validation_questions", "object_shards", "*_column")
    }


VCR = TaskSpec(
    "vcr",
    "finetune.vcr.recipes",
    VcrRecipe,
    "finetune.vcr.task:vcr_task",
    {name: f"finetune.vcr.commands:{name}" for name in ("evaluate", "predict", "ask")},
)
