"""Grounding as a task: its training run, and its `Predictor`."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from jsonargparse import Namespace
from torch import Tensor

from finetune.commands import Metrics, Predictor, percent, save_picture
from finetune.data import Examples, find_examples, fingerprint, split_examples
from finetune.grounding.data import GroundingBatch, GroundingBatches
from finetune.grounding.files import CORNERS, IMAGE_SIZE, Expression, read_expressions
from finetune.grounding.model import GroundingModel
from finetune.grounding.spec import GroundingRecipe
from finetune.model import is_hit
from finetune.training import ChoiceLoss, add_validation, choice_term, examples_task
from pretrain.common.errors import CommandError
from pretrain.common.migrations import refuse
from pretrain.common.tensors import nan_unless_finite
from pretrain.corpora.rows import TableOptions
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.run.results import run_of
from pretrain.engine.task import Forward, Task, Term
from pretrain.inference.loop import map_examples
from pretrain.inference.outputs import write_table
from pretrain.recipes.start import start_model
from pretrain.regions.images import Outline, draw_outlines, load_image
from pretrain.report.runs import Phrase, write_phrases
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

MIN_CEILING = 70.0  # MAttNet's detections, the fewest in use, reach 86
_COCO_TRAINING = re.compile("train201[47]")


def grounding_task(recipe: GroundingRecipe, run: Run) -> Task:
    data, options = recipe.data, TableOptions.of(recipe.data)
    shards = data.open(run.folder)
    paths = filter(None, [data.refs, data.validation_refs])
    files = [(path, read_expressions(path, data.instances, options)) for path in paths]
    training, validation, _ = split_examples(data, shards, files[:1], files[1:])
    model = start_model(GroundingModel, recipe, run, shards.extractor, head_dropout=recipe.head_dropout)

    batches = GroundingBatches(shards, model.packer, training, recipe.train.seed)
    held = GroundingBatches(shards, model.packer, validation, run=run.folder)
    log.info(f"{len(batches):,} expressions; the candidates set a ceiling of {_ceiling(batches):.1f}%")
    if not data.allow_unsuitable_regions:
        _check_detector(training + validation, shards, flag := "--data.allow_unsuitable_regions true")
        if (ceiling := _ceiling(batches)) < MIN_CEILING:
            refuse(
                f"{data.refs}: the ceiling is low: only {ceiling:.1f}% of its boxes are among the regions;"
                f" make shards with a detector or with `vil-pretrain shard --boxes`, or pass {flag}"
            )
    for part in filter(len, (batches, held)):
        _check_choice(part)

    losses = partial(grounding_losses, loss=recipe.loss)
    task = examples_task(recipe, run, model, batches, losses, ["grounding"], fixed_shapes=True)
    task.fingerprints["data.refs"] = _fingerprint(training)
    task.fingerprints["data.validation_refs"] = _fingerprint(validation)
    add_validation(task, recipe, PREDICTOR, held, "accuracy")
    return task


def grounding_losses(model: Forward, batch: GroundingBatch, *, loss: ChoiceLoss) -> dict[str, Term]:
    return {"grounding": choice_term(model(batch.text, batch.regions), batch.targets, loss)}


def read(model: GroundingModel, shards: Shards, options: Namespace, labelled: bool) -> GroundingBatches:
    expressions = read_expressions(options.refs, options.instances, TableOptions.of(options))
    examples = find_examples(expressions, shards, options.refs, options.split, labelled)
    if labelled and not options.allow_unsuitable_regions:
        _check_detector(examples, shards, "--allow_unsuitable_regions")
    batches = GroundingBatches(shards, model.packer, examples, labelled=labelled, run=run_of(options.model))
    if labelled:
        _check_choice(batches)
    return batches


def predict(
    model: Forward, batches: GroundingBatches, ranks: Ranks, batch_size: int, workers: int | None
) -> Tensor:
    """Choose a candidate for each expression. A row is its probability, its number, and whether it hits."""

    def choose(batch: GroundingBatch) -> Tensor:
        scores = model(batch.text, batch.regions)
        columns = [*scores.softmax(1).max(1), is_hit(scores, batch.targets > 0)]
        return nan_unless_finite(torch.stack(columns, 1), scores)

    return map_examples(choose, batches, ranks, batch_size, workers)


def score(batches: GroundingBatches, predictions: Tensor) -> Metrics:
    if batches.run:
        with suppress(CommandError, OSError):  # a run that may only be read is scored all the same
            write_phrases(batches.run, _phrases(batches, predictions))
    metrics = percent("accuracy", predictions[:, 2], batches.chances(), batches.examples.originals)
    metrics |= {"ceiling": _ceiling(batches), "expressions": len(batches)}
    if batches.left_out:
        metrics["expressions_left_out"] = batches.left_out
    if _detector_saw_boxes(batches.examples, batches.shards):
        metrics["detector_saw_the_boxes"] = True
    return metrics


def write(batches: GroundingBatches, predictions: Tensor, path: Path) -> None:
    """Write a table that `read_expressions` takes. A lone candidate has no probability."""
    rows = []
    for item, own, (share, chosen, _) in zip(batches.items, batches.candidates, predictions, strict=True):
        probability = round(float(share), 4) if len(own.boxes) > 1 else None
        rows.append([item.id, item.image, item.text, *own.box(int(chosen)), probability, *own.size])
    write_table(path, ["id", "image", "phrase", *CORNERS, "probability", *IMAGE_SIZE], rows)


def ask(model: GroundingModel, options: Namespace) -> Metrics:
    box, probability = model.locate(options.photograph, options.phrase, boxes=options.boxes)
    if options.picture:
        image = load_image(options.photograph)
        draw_outlines(image, [Outline(list(box), options.phrase, "lime")])
        save_picture(image, options.picture)
    return {"box": list(box), "probability": round(probability, 4)}


PREDICTOR = Predictor(GroundingModel, read, predict, score, write, ask)


def _ceiling(batches: GroundingBatches) -> float:
    """The accuracy of always choosing the best candidate, in percent."""
    return round(100 * float((batches.chances() > 0).mean()), 2)


def _check_choice(batches: GroundingBatches) -> None:
    chances = batches.chances()
    if not ((chances > 0) & (chances < 1)).any():
        refuse(
            f"{batches.shards}: there is nothing to choose among, as no expression has both a right and a"
            " wrong candidate; make shards with a detector, or with the boxes of all objects as --boxes"
        )


def _detector_saw_boxes(examples: Examples[Expression], shards: Shards) -> bool:
    """Whether DETR found the candidates, in RefCOCO's images or any others that it was trained on."""
    if not any(each.extractor.name == "detr" and not each.extractor.given_boxes for each in shards.manifests):
        return False
    names = (examples.resolver.lookup.records[image].name for image in set(examples.images.tolist()))
    return any(item.from_instances for item in examples.items) or any(map(_COCO_TRAINING.search, names))


def _check_detector(examples: Examples[Expression], shards: Shards, flag: str) -> None:
    if _detector_saw_boxes(examples, shards):
        refuse(
            f"{shards}: its candidates are DETR's detections, and DETR was trained on the boxes of COCO's"
            " training images, among them all that RefCOCO is tested on; make shards with"
            f" `vil-pretrain shard --boxes`, or pass {flag} for a figure that is marked so"
        )


def _phrases(batches: GroundingBatches, predictions: Tensor) -> Iterator[Phrase]:
    for row, (own, (_, chosen, _)) in enumerate(zip(batches.candidates, predictions, strict=True)):
        name = batches.examples.resolver.lookup.records[batches.images[row]].name
        yield Phrase(name, own.size, batches.items[row].text, own.truth, own.box(int(chosen)))


def _fingerprint(examples: Examples[Expression]) -> str:
    pairs = zip(examples.items, examples.images.tolist(), strict=True)
    return fingerprint([(item.text, image, item.box) for item, image in pairs])
