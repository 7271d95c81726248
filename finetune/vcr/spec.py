"""Every key of a VCR recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from finetune.schema import QuestionsData
from pretrain.engine.spec import TaskSpec
from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe
from pretrain.shards.storage.location import RecipeLocation


@dataclass(kw_only=True)
class VcrData(QuestionsData):
    questions: list[Path]
    """VCR's JSON Lines, A-OKVQA's JSON, or tables with the columns image, question, choices and answer."""
    object_shards: list[RecipeLocation] = field(default_factory=list)
    """The same images at the boxes of VCR's metadata (`shard --boxes`). They follow the detected regions."""
    choices_column: list[str] = field(default_factory=list)
    """One column of lists, or a column for each choice."""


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
    {name: f"finetune.vcr.flags:{name}" for name in ("evaluate", "predict", "ask")},
)
