"""Every key of a grounding recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from finetune.schema import ExamplesData
from pretrain.engine.spec import TaskSpec
from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe


@dataclass(kw_only=True)
class GroundingData(ExamplesData):
    refs: Path
    """RefCOCO's refs(unc).p or its JSON form, or a table with the columns image, phrase and box."""
    instances: Path | None = None
    """The boxes of a refs file. By default the instances.json beside it."""
    split: str = "train"
    """What to train on, where the file has splits."""
    validation_split: str | None = "val"
    """Scored after each epoch, and the best model is kept. `val` is passed over if the shards lack it."""
    validation_refs: Path | None = None
    """Another file to validate on."""
    phrase_column: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.validation_refs and self.hold_out:
            raise ValueError("give validation_refs or hold_out, not both")


@dataclass(kw_only=True)
class GroundingRecipe(ModelRecipe):
    data: GroundingData
    loss: Literal["sigmoid", "softmax"] = "sigmoid"
    """On each candidate, as in the paper, or over all of an image's."""
    head_dropout: Dropout = 0.0
    """Before the layer that scores a region."""

    free_keys = ModelRecipe.free_keys | {
        f"data.{key}" for key in ("refs", "instances", "validation_refs", "*_column")
    }


GROUNDING = TaskSpec(
    "grounding",
    "finetune.grounding.recipes",
    GroundingRecipe,
    "finetune.grounding.task:grounding_task",
    {name: f"finetune.grounding.flags:{name}" for name in ("evaluate", "predict", "ask")},
)
