"""`vil-finetune evaluate`, `predict` and `ask`, for a grounding model."""

import logging
from contextlib import suppress

from jsonargparse import Namespace

from finetune.examples import ImageFinder
from finetune.grounding.batches import GroundingBatches, best_candidates
from finetune.grounding.examples import Example, join, phrases_of, scores_of
from finetune.grounding.files import of_split, read_expressions, splits_in
from finetune.grounding.model import GroundingModel
from finetune.running import asked_model, model_and_shards, report_figures, running, save_picture
from pretrain.common.commandline import print_result
from pretrain.common.errors import CommandError, InputError
from pretrain.corpora.columns import TableOptions
from pretrain.engine.run.evaluations import run_of
from pretrain.inference.outputs import TABLE_SUFFIXES, prepare_destination, write_table
from pretrain.regions.drawing import Outline, draw_outlines
from pretrain.regions.images import load_image
from pretrain.report.phrases import write_phrases

log = logging.getLogger(__name__)


def evaluate(options: Namespace) -> None:
    model, shards = model_and_shards(GroundingModel, options)
    examples = _examples(options, finder := ImageFinder(shards), labelled=True)
    with running(model) as ranks:
        batches = GroundingBatches(shards, model.packer, examples)
        chosen, _ = best_candidates(model, batches, ranks, options.batch_size)
        if ranks.is_main and (run := run_of(options.model)):
            with suppress(CommandError, OSError):  # a run that may only be read is scored all the same
                write_phrases(run, phrases_of(examples, chosen, finder))
        report_figures(scores_of(examples, chosen) | {"expressions": len(examples)}, options, ranks)


def predict(options: Namespace) -> None:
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


def ask(options: Namespace) -> None:
    model = asked_model(GroundingModel, options)
    box, probability = model.locate(options.photograph, options.phrase, boxes=options.boxes)
    if options.picture:
        picture = load_image(options.photograph)
        draw_outlines(picture, [Outline(list(box), options.phrase, "lime")])
        save_picture(picture, options.picture)
    print_result({"box": list(box), "probability": round(probability, 4)}, options.json)


def _examples(options: Namespace, finder: ImageFinder, *, labelled: bool) -> list[Example]:
    expressions = read_expressions(options.refs, options.instances, TableOptions.of(options))
    if options.split and not splits_in(expressions):
        raise InputError(f"{options.refs}: has no column of splits; leave out --split")
    return join(of_split(expressions, options.split, options.refs), finder, options.refs, labelled=labelled)
