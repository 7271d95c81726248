"""The multiple-choice task: every key of its recipes, and its commands' flags."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from finetune.tasks import QuestionsData, TaskSpec, add_examples_flags, add_shuffle_flag
from pretrain.common.commandline import Parser
from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe
from pretrain.shards.storage.location import RecipeLocation, location_argument


@dataclass(kw_only=True)
class VcrData(QuestionsData):
    """The `data` section of a multiple-choice recipe."""

    questions: list[Path]
    """VCR's JSON Lines, A-OKVQA's JSON, or tables with the columns image, question, choices and answer."""
    object_shards: list[RecipeLocation] = field(default_factory=list)
    """The same images at the boxes of VCR's metadata (`shard --boxes`). They follow the detected regions."""
    choices_column: list[str] = field(default_factory=list)
    """One column of lists, or a column for each choice."""
    allow_unsuitable_regions: bool = False
    """Accept questions that tag objects without the shards of those objects' boxes."""


@dataclass(kw_only=True)
class VcrRecipe(ModelRecipe):
    """The recipe of a multiple-choice run."""

    data: VcrData
    loss: Literal["sigmoid", "softmax"] = "sigmoid"
    """A sigmoid on each choice, as in the official code, or a softmax over a question's, as in ViLBERT."""
    head_dropout: Dropout = 0.1
    """The dropout before the layers that score a choice."""

    free_keys = ModelRecipe.free_keys | {
        f"data.{key}" for key in ("questions", "validation_questions", "object_shards", "*_column")
    }


def _evaluate_flags(parser: Parser) -> None:
    """The percent of questions with the right answer (q_a), the right rationale (qa_r), and both (q_ar)."""
    columns = "image", "question", "choices", "answer"
    add_examples_flags(parser, "--questions", "VCR's, A-OKVQA's, or a table", *columns)
    parser.add_argument(
        "--object_shards", type=location_argument, nargs="+", help="the images at the metadata's boxes"
    )
    parser.add_argument(
        "--allow_unsuitable_regions",
        action="store_true",
        help="accept object shards unlike those in training",
    )
    add_shuffle_flag(parser)


def _predict_flags(parser: Parser) -> None:
    """Write the probability of every choice in the layout of VCR's leaderboard, as .csv, .tsv or .jsonl."""
    _evaluate_flags(parser)


def _ask_flags(parser: Parser) -> None:
    """Choose among answers to a question about an image, or among rationales for one answer."""
    parser.add_argument("question")
    parser.add_argument("--choices", nargs="+", required=True, metavar="TEXT")
    parser.add_argument("--answer", metavar="TEXT", help="makes the choices rationales for this answer")


VCR = TaskSpec(
    name="vcr",
    recipes="finetune.vcr.recipes",
    schema=VcrRecipe,
    build="finetune.vcr.task:vcr_task",
    predictor="finetune.vcr.task:VcrPredictor",
    flags={"evaluate": _evaluate_flags, "predict": _predict_flags, "ask": _ask_flags},
)
