"""`vil-finetune evaluate`, `predict` and `ask`, for a grounding model."""

import argparse
import logging
from contextlib import suppress
from pathlib import Path

from jsonargparse import Namespace

from finetune.examples import ImageFinder
from finetune.grounding.batches import GroundingBatches, best_candidates
from finetune.grounding.examples import Example, join, phrases_of, scores_of
from finetune.grounding.files import of_split, read_expressions, splits_in
from finetune.grounding.model import GroundingModel
from finetune.running import (
    asked_model,
    asking_parser,
    model_and_shards,
    report_figures,
    running,
    save_picture,
)
from pretrain.commandline import Parser, print_result
from pretrain.commands.shared import add_model_and_shards
from pretrain.corpora.columns import TableOptions, add_table_flags
from pretrain.engine.run.evaluations import run_of
from pretrain.errors import CommandError, InputError
from pretrain.inference.outputs import TABLE_SUFFIXES, prepare_destination, write_table
from pretrain.regions.drawing import Outline, draw_outlines
from pretrain.regions.images import load_image
from pretrain.report.phrases import write_phrases

log = logging.getLogger(__name__)


def evaluate(program: str, arguments: list[str]) -> None:
    """The percent of expressions whose chosen box overlaps the true one by half, and the most it could be."""
    parser = _parser(program, evaluate.__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    model, shards = model_and_shards(GroundingModel, options)
    examples = _examples(options, finder := ImageFinder(shards), labelled=True)
    with running(model) as ranks:
        batches = GroundingBatches(shards, model.packer, examples)
        chosen, _ = best_candidates(model, batches, ranks, options.batch_size)
        if ranks.is_main and (run := run_of(options.model)):
            with suppress(CommandError, OSError):  # a run that may only be read is scored all the same
                write_phrases(run, phrases_of(examples, chosen, finder))
        report_figures(scores_of(examples, chosen) | {"expressions": len(examples)}, options, ranks)


def predict(program: str, arguments: list[str]) -> None:
    """Write the chosen box for each expression of a file. A table needs no boxes of its own."""
    parser = _parser(program, predict.__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv, .tsv or .jsonl")
    options = parser.parse_args(arguments)
    prepare_destination(options.out, TABLE_SUFFIXES, [options.refs, options.instances])
    model, shards = model_and_shards(GroundingModel, options)
    examples = _examples(options, ImageFinder(shards), labelled=False)
    with running(model) as ranks:
        batches = GroundingBatches(shards, model.packer, examples)
        chosen, shares = best_candidates(model, batches, ranks, options.batch_size)
        rows = (
            [each.expression.id, each.expression.image, each.expression.phrase, *each.box(n), round(share, 4)]
            for each, n, share in zip(examples, chosen, shares, strict=True)
        )
        header = ["id", "image", "phrase", "x1", "y1", "x2", "y2", "probability"]
        ranks.on_main(lambda: write_table(options.out, header, rows))
    log.info("wrote %d boxes to %s", len(examples), options.out)


def ask(program: str, arguments: list[str]) -> None:
    """Find the box that a phrase refers to: x1, y1, x2, y2 in the photograph's pixels."""
    parser = asking_parser(program, ask.__doc__, "phrase", draws="the box")
    parser.add_argument(
        "--boxes", type=_box, nargs="+", metavar="X1,Y1,X2,Y2", help="candidates, in place of the extractor's"
    )
    options = parser.parse_args(arguments)
    model = asked_model(GroundingModel, options)
    box, probability = model.locate(options.photograph, options.phrase, boxes=options.boxes)
    if options.picture:
        picture = load_image(options.photograph)
        draw_outlines(picture, [Outline(list(box), options.phrase, "lime")])
        save_picture(picture, options.picture)
    print_result({"box": list(box), "probability": round(probability, 4)}, options.json)


def _box(text: str | list[float]) -> list[float]:
    with suppress(ValueError):
        if len(box := list(map(float, text.split(",") if isinstance(text, str) else text))) == 4:
            return box
    raise argparse.ArgumentTypeError(f"{text!r} is not four numbers with commas between them")


def _parser(program: str, about: str | None) -> Parser:
    parser = Parser(program, about)
    add_model_and_shards(parser)
    parser.add_argument("--refs", type=Path, required=True, metavar="FILE", help="a refs file, or a table")
    parser.add_argument("--instances", type=Path, metavar="FILE", help="if not the one beside a refs file")
    parser.add_argument("--split", metavar="NAME", help="such as val or testA, if the file has several")
    add_table_flags(parser, "image", "phrase")
    return parser


def _examples(options: Namespace, finder: ImageFinder, *, labelled: bool) -> list[Example]:
    expressions = read_expressions(options.refs, options.instances, TableOptions.of(options))
    if options.split and not splits_in(expressions):
        raise InputError(f"{options.refs}: has no column of splits; leave out --split")
    return join(of_split(expressions, options.split, options.refs), finder, options.refs, labelled=labelled)
