"""The retrieval task: every key of its recipes, and its commands' flags."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from finetune.tasks import TaskSpec
from pretrain.commands.flags import add_pool_flags
from pretrain.common.commandline import Parser
from pretrain.model.config import Dropout
from pretrain.objectives.config import GroupSize
from pretrain.recipes.schema import CaptionsConfig, ModelRecipe


@dataclass
class RankingConfig:
    """The loss that ranks a true pair, and the wrong pairs that it meets."""

    loss: Literal["circle", "softmax"] = "circle"
    """ERNIE-ViL's circle loss, or ViLBERT's softmax, which adds a random caption and a neighbour's."""
    random_images: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How many other images each caption meets: by default 20 for `circle`, and 1 for `softmax`."""
    margin: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """The margin of the circle loss."""
    scale: PositiveFloat = 32.0
    """The scale of the circle loss."""
    neighbours: PositiveInt = 100
    """For `softmax`: how many of an image's nearest others may lend it a caption."""
    contrastive: NonNegativeFloat | None = None
    """The weight of the contrastive loss, which trains the vectors. By default 1 if the start has vectors."""
    group_size: GroupSize = 64
    """The most captions that it compares. A micro-batch must hold such a group."""


@dataclass(kw_only=True)
class RetrievalRecipe(ModelRecipe):
    """The recipe of a retrieval run."""

    data: CaptionsConfig
    ranking: RankingConfig = field(default_factory=RankingConfig)
    head_dropout: Dropout = 0.1
    """The dropout before the matching head."""

    free_keys = ModelRecipe.free_keys | {"data.validation_shards"}


def _evaluate_flags(parser: Parser) -> None:
    """Recall at 1, 5 and 10, of images and of captions, in a pool."""
    add_pool_flags(parser, default=1000, fewest=1)


def _ask_flags(parser: Parser) -> None:
    """How well a caption fits an image, from 0 to 1."""
    parser.add_argument("caption")


RETRIEVAL = TaskSpec(
    name="retrieval",
    recipes="finetune.retrieval.recipes",
    schema=RetrievalRecipe,
    build="finetune.retrieval.task:retrieval_task",
    predictor="finetune.retrieval.task:RetrievalPredictor",
    flags={"evaluate": _evaluate_flags, "ask": _ask_flags},
)
