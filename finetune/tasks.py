"""How a fine-tuning task is declared: its name, its recipe's keys and its flags. Imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pretrain.common import plugins
from pretrain.common.commandline import Parser
from pretrain.corpora.rows import add_table_flags
from pretrain.engine import spec
from pretrain.recipes.schema import ModelRecipe, ShardsConfig

__all__ = ["ExamplesData", "ModelRecipe", "ShardsConfig", "TaskSpec", "add_examples_flags"]  # for plug-ins

# The first is the task of a recipe that names none.
TASKS = {
    "vqa": "finetune.vqa.spec:VQA",
    "grounding": "finetune.grounding.spec:GROUNDING",
    "retrieval": "finetune.retrieval.spec:RETRIEVAL",
    "vcr": "finetune.vcr.spec:VCR",
}

AddFlags = Callable[[Parser], None]


@dataclass(frozen=True)
class TaskSpec(spec.TaskSpec):
    """A fine-tuning task: how it is trained, and which commands its models have."""

    predictor: str = ""
    """`module:name` of the subclass of `Predictor` that `evaluate`, `predict` and `ask` run."""
    flags: Mapping[str, AddFlags] = field(default_factory=dict)
    """For each of those that the task has, a function that adds its flags. Its docstring is the help."""


@dataclass(kw_only=True)
class ExamplesData(ShardsConfig):
    """The `data` section of a task that reads files of labelled examples."""

    split: str = "train"
    """What to train on, where the files have several splits, or `all`. `train` also takes `restval`."""
    validation_split: str | None = "val"
    """Scored after each epoch, and the best model is kept. `val` is passed over if the shards lack it."""
    hold_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Without a file to validate on: the share of the training images, such as 0.05, to validate on."""
    image_column: list[str] = field(default_factory=list)
    """The column or key that names the image, if it has none of the usual names."""


@dataclass(kw_only=True)
class QuestionsData(ExamplesData):
    """The `data` keys that VQA and multiple choice share."""

    validation_questions: list[Path] = field(default_factory=list)
    """Scored after each epoch, and the best model is kept. Their images must be among the shards too."""
    question_column: list[str] = field(default_factory=list)
    answer_column: list[str] = field(default_factory=list)
    """For VQA, several hold the answers of several people."""


def installed_tasks() -> plugins.Table:
    return plugins.with_plugins("tasks", TASKS)


def add_examples_flags(parser: Parser, flag: str, about: str, *columns: str) -> None:
    """Add `flag` for a file of examples, with --split, --encoding and a flag to name each of `columns`."""
    parser.add_argument(flag, type=Path, required=True, metavar="FILE", help=about)
    parser.add_argument("--split", metavar="NAME", help="such as val or all, if the file has several")
    add_table_flags(parser, *columns)


def add_shuffle_flag(parser: Parser) -> None:
    parser.add_argument(
        "--shuffle_images", action="store_true", help="show each question another's image, as a control"
    )
