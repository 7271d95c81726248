"""Grounding, as a task for the engine."""

import logging
from collections.abc import Sequence
from functools import partial

from finetune.examples import ImageFinder, fingerprint
from finetune.grounding.batches import GroundingBatch, GroundingBatches, best_candidates
from finetune.grounding.examples import Example, ceiling, images_of, join, phrases_of, scores_of
from finetune.grounding.files import Expression, of_split, read_expressions, splits_in
from finetune.grounding.model import GroundingModel
from finetune.grounding.spec import GroundingData, GroundingRecipe
from finetune.training import ChoiceLoss, choice_term, fine_tuning_task, training_and_held, warn_of_repeats
from pretrain.common.errors import InputError
from pretrain.corpora.columns import TableOptions
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Forward, Task, Term
from pretrain.objectives.checks import check_cut_texts
from pretrain.recipes.start import start_model
from pretrain.report.phrases import write_phrases

log = logging.getLogger(__name__)

LOW_CEILING = 70.0  # MAttNet's detections, the fewest in use, reach 86


def grounding_task(recipe: GroundingRecipe, run: Run) -> Task:
    data, train = recipe.data, recipe.train
    shards = data.open(run.folder)
    finder = ImageFinder(shards)
    training, validation = _splits(data, finder)
    _check_ceiling(training, data)
    model = start_model(GroundingModel, recipe, run, shards.extractor, head_dropout=recipe.head_dropout)

    batches = GroundingBatches(shards, model.packer, training, train.seed)
    check_cut_texts(batches.phrases, model, run, "phrases")
    losses = partial(grounding_losses, loss=recipe.loss)
    task = fine_tuning_task(recipe, model, shards, batches, losses, ["grounding"], fixed_shapes=True)
    task.fingerprints |= {"data.refs": _content(training), "data.validation_refs": _content(validation)}
    if validation:
        parts = ([(each.image, each.expression.phrase) for each in part] for part in (training, validation))
        warn_of_repeats(shards, "phrase", *parts)
        asked = GroundingBatches(shards, model.packer, validation)

        def validate(forward: Forward, ranks: Ranks) -> dict[str, float]:
            chosen, _ = best_candidates(forward, asked, ranks, train.micro_batch_size, train.workers)
            ranks.on_main(lambda: write_phrases(run.folder, phrases_of(validation, chosen, finder)))
            return scores_of(validation, chosen)

        task.validate, task.maximised = validate, "accuracy"
    else:
        log.info("nothing to validate on, and no --data.hold_out: the last model is kept")
    return task


def grounding_losses(model: Forward, batch: GroundingBatch, *, loss: ChoiceLoss) -> dict[str, Term]:
    return {"grounding": choice_term(model(batch.text, batch.regions), batch.targets, loss)}


def _splits(data: GroundingData, finder: ImageFinder) -> tuple[list[Example], list[Example]]:
    options = TableOptions.of(data)
    expressions = read_expressions(data.refs, data.instances, options)
    examples = join(of_split(expressions, data.split, data.refs), finder, data.refs)
    excluded = data.excluded(finder.shards)
    kept, held = training_and_held(images_of(examples), excluded, data.hold_out, "expressions", data.refs)
    training, validation = ([examples[number] for number in part] for part in (kept, held))
    if path := data.validation_refs:
        others = read_expressions(path, data.instances, options)
        split = data.validation_split if len(splits_in(others)) > 1 else None
        validation = join(of_split(others, split, path), finder, path)
    elif not data.hold_out and _has_validation(expressions, data, finder):
        validation = join(of_split(expressions, data.validation_split, data.refs), finder, data.refs)
    return training, validation


def _has_validation(expressions: list[Expression], data: GroundingData, finder: ImageFinder) -> bool:
    """A split that the user named must be there. The default one is taken if any of its images is."""
    if (split := data.validation_split) != GroundingData.validation_split:
        if split and not splits_in(expressions):
            raise InputError(f"{data.refs}: has no column of splits, for data.validation_split")
        return bool(split)
    names = [each.image for each in expressions if each.split == split != data.split.lower()]
    return any(number is not None for number in finder.lookup.find_all(names))


def _check_ceiling(examples: Sequence[Example], data: GroundingData) -> None:
    reach = ceiling(examples)
    log.info(f"{len(examples):,} expressions; the candidates set a ceiling of {reach:.1f}%")
    if reach < LOW_CEILING:
        log.warning(
            f"the ceiling is low: only {reach:.1f}% of the boxes of {data.refs} overlap any region by half;"
            " make shards with a detector, or with `vil-pretrain shard --boxes`"
        )


def _content(examples: Sequence[Example]) -> str:
    return fingerprint([(each.expression.phrase, each.image, each.expression.box) for each in examples])
