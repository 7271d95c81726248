"""Every key of a retrieval recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from pretrain.engine.spec import TaskSpec
from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe, ShardsConfig
from pretrain.shards.location import RecipeLocation
from pretrain.shards.reader import Shards


@dataclass(kw_only=True)
class RetrievalData(ShardsConfig):
    validation_shards: list[RecipeLocation] = field(default_factory=list)
    """Their captions are ranked against fixed negatives after each epoch, and the best model is kept."""

    def open_validation(self, run: Path, like: Shards) -> Shards | None:
        return self._open(self.validation_shards, run, like) if self.validation_shards else None


@dataclass
class RankingConfig:
    loss: Literal["circle", "softmax"] = "circle"
    """ERNIE-ViL's circle loss, or ViLBERT's softmax, which adds a random caption and a neighbour's."""
    random_images: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How many other images each caption meets: by default 20 for `circle`, and 1 for `softmax`."""
    margin: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """Of the circle loss."""
    scale: PositiveFloat = 32.0
    """Of the circle loss."""
    neighbours: PositiveInt = 100
    """For `softmax`: how many of an image's nearest others may lend it a caption."""


@dataclass(kw_only=True)
class RetrievalRecipe(ModelRecipe):
    data: RetrievalData
    ranking: RankingConfig = field(default_factory=RankingConfig)
    head_dropout: Dropout = 0.1
    """Before the matching head."""

    free_keys = ModelRecipe.free_keys | {"data.validation_shards"}


RETRIEVAL = TaskSpec(
    "retrieval",
    "finetune.retrieval.recipes",
    RetrievalRecipe,
    "finetune.retrieval.task:retrieval_task",
    {name: f"finetune.retrieval.commands:{name}" for name in ("evaluate", "ask")},
)
