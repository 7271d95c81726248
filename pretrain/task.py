"""Pretraining, as a task for the engine."""

import logging
from dataclasses import asdict
from functools import partial

from pretrain.engine.config import TrainConfig
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Forward, Task
from pretrain.engine.totals import evaluate
from pretrain.evaluation.retrieval import validation_recalls
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.checks import warn_of_misleading_pairs
from pretrain.objectives.contrastive import fitting_group_size
from pretrain.objectives.losses import REGION_LOSSES, pretraining_losses
from pretrain.recipes.schema import EXTRA_OBJECTIVES, PretrainingRecipe
from pretrain.recipes.start import start_model
from pretrain.shards.exclusion import exclusion_fingerprints

log = logging.getLogger(__name__)


def pretraining_task(recipe: PretrainingRecipe, run: Run) -> Task:
    data, train, objectives = recipe.data, recipe.train, recipe.objectives
    group_size = None
    if objectives.weights.contrastive:
        group_size = fitting_group_size(objectives.group_size, train, "objectives.group_size")
    shards = data.open(run.folder)
    validation_shards = data.open_validation(run.folder, like=shards)
    for checked in filter(None, (shards, validation_shards)):
        checked.check_fit_for_pretraining()
    excluded = data.excluded(shards)

    extra = {name: dict(section) for name, section in run.settings.get(EXTRA_OBJECTIVES, {}).items()}
    extra_weights = {name: section.pop("weight") for name, section in extra.items()}
    model = start_model(
        PretrainingModel, recipe, run, shards.extractor, objectives=extra, vectors=bool(group_size)
    )
    heads = {name: model.objective(name) for name in extra}
    log.info(f"{shards.caption_count:,} captions of {shards.image_count:,} images, from {shards.extractor}")
    log.info("masked regions: %s", REGION_LOSSES[shards.extractor.class_scores])

    batches_of = partial(
        PretrainingBatches,
        tokenizer=model.tokenizer,
        model=model.config,
        objectives=objectives,
        seed=train.seed,
        extra={name: partial(head.targets, head.settings) for name, head in heads.items()},
        group_size=group_size,
    )
    batches = batches_of(shards, weights=data.weights, excluded_images=excluded)
    _log_mix(batches, train)
    warn = partial(warn_of_misleading_pairs, model.tokenizer, model.config.max_tokens)
    warn(shards, batches.negatives_at, "data.shards")
    task = Task(
        module=model,
        batches=batches,
        losses=pretraining_losses,
        weights=asdict(objectives.weights) | extra_weights,
        optimizer=build_optimizer(model, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, len(batches) / train.batch_size),
        fingerprints={"data.shards": shards.fingerprint, **exclusion_fingerprints(excluded)},
        save_config=model.save_config,
        tallies=batches.tallies,
        group_size=group_size or 1,
        fixed_shapes=not extra,
    )
    if validation_shards:
        validation = batches_of(validation_shards)
        warn(validation_shards, validation.negatives_at, "data.validation_shards")
        mean_losses = partial(
            evaluate,
            source=validation,
            losses=task.losses,
            weights=task.weights,
            micro_batch_size=train.micro_batch_size,
            workers=train.workers,
            group_size=task.group_size,
        )

        def validate(forward: Forward, ranks: Ranks) -> dict[str, float]:
            figures = mean_losses(forward, ranks)
            if model.vector_head:
                figures |= validation_recalls(model, validation_shards, ranks, train.micro_batch_size)
            return figures

        task.validate = validate
    return task


def _log_mix(batches: PretrainingBatches, train: TrainConfig) -> None:
    """A heavy weight on a small set repeats it far more often than the run's count of epochs suggests."""
    mixture, folders = batches.mixture, batches.shards.folders
    if len(folders) > 1:
        drawn = train.steps * train.batch_size if train.steps else (train.epochs or 0) * len(mixture)
        for folder, pairs, share in zip(folders, mixture.pairs_per_set, mixture.shares, strict=True):
            log.info(f"{folder}: {pairs:,} pairs, {share:.1%} of the mix, {drawn * share / pairs:.1f} epochs")
