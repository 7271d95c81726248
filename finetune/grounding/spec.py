"""The grounding task: every key of its recipes, and its commands' flags."""

import argparse
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from finetune.tasks import ExamplesData, TaskSpec, add_examples_flags
from pretrain.common.commandline import Parser
from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe


@dataclass(kw_only=True)
class GroundingData(ExamplesData):
    """The `data` section of a grounding recipe."""

    refs: Path
    """RefCOCO's refs(unc).p or its JSON form, MDETR's JSON, or a table of image, phrase and box."""
    instances: Path | None = None
    """The boxes of a refs file. By default the instances.json beside it."""
    validation_refs: Path | None = None
    """Another file to validate on."""
    phrase_column: list[str] = field(default_factory=list)
    allow_unsuitable_regions: bool = False
    """Accept candidates that miss many of the boxes, or that DETR found in the images it was trained on."""


@dataclass(kw_only=True)
class GroundingRecipe(ModelRecipe):
    """The recipe of a grounding run."""

    data: GroundingData
    loss: Literal["sigmoid", "softmax"] = "sigmoid"
    """A sigmoid on each candidate, as in the paper, or a softmax over all of an image's."""
    head_dropout: Dropout = 0.0
    """The dropout before the layer that scores a region."""

    free_keys = ModelRecipe.free_keys | {
        f"data.{key}" for key in ("refs", "instances", "validation_refs", "*_column")
    }


def _evaluate_flags(parser: Parser) -> None:
    """The percent of expressions whose chosen box overlaps the true one by half, and the most it could be."""
    _predict_flags(parser)
    parser.add_argument(
        "--allow_unsuitable_regions", action="store_true", help="accept DETR's detections in COCO's images"
    )


def _predict_flags(parser: Parser) -> None:
    """Write the chosen box for each expression, as .csv, .tsv or .jsonl. A table needs no boxes."""
    add_examples_flags(parser, "--refs", "a refs file, or a table", "image", "phrase")
    parser.add_argument("--instances", type=Path, metavar="FILE", help="if not the one beside a refs file")


def _ask_flags(parser: Parser) -> None:
    """Find the box that a phrase refers to: x1, y1, x2, y2 in the image's pixels."""
    parser.add_argument("phrase")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw the box into this file")
    parser.add_argument(
        "--boxes", type=_box, nargs="+", metavar="X1,Y1,X2,Y2", help="candidates, in place of the extractor's"
    )


def _box(text: str | list[float]) -> list[float]:
    with suppress(ValueError):
        if len(box := list(map(float, text.split(",") if isinstance(text, str) else text))) == 4:
            return box
    raise argparse.ArgumentTypeError(f"{text!r} is not four numbers with commas between them")


GROUNDING = TaskSpec(
    name="grounding",
    recipes="finetune.grounding.recipes",
    schema=GroundingRecipe,
    build="finetune.grounding.task:grounding_task",
    predictor="finetune.grounding.task:GroundingPredictor",
    flags={"evaluate": _evaluate_flags, "predict": _predict_flags, "ask": _ask_flags},
)
