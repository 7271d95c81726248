"""Pretraining, as a task for the engine."""

import logging
from dataclasses import asdict
from functools import partial

from pretrain.common.migrations import refuse
from pretrain.engine.config import TrainConfig
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.evaluation.retrieval import add_recalls_to_validation
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.contrastive import fitting_group_size
from pretrain.objectives.losses import REGION_LOSSES, pretraining_losses
from pretrain.objectives.survey import check_pairs
from pretrain.recipes.schema import EXTRA_OBJECTIVES, PretrainingRecipe
from pretrain.recipes.start import attach_validation, open_captions, record_training_images, start_model

log = logging.getLogger(__name__)


def pretraining_task(recipe: PretrainingRecipe, run: Run) -> Task:
    data, train, objectives = recipe.data, recipe.train, recipe.objectives
    group_size = None
    if objectives.weights.contrastive:
        group_size = fitting_group_size(objectives.group_size, train, "objectives.group_size")
    if objectives.weights.matching and not objectives.negative_rate:
        refuse("objectives.negative_rate is 0, so matching has no negatives; set its weight to 0 too")
    captions = open_captions(recipe, run)
    shards, validation_shards = captions.shards, captions.validation
    for checked in filter(None, (shards, validation_shards)):
        checked.check_fit_for_pretraining()

    extra = {name: dict(section) for name, section in run.settings.get(EXTRA_OBJECTIVES, {}).items()}
    extra_weights = {name: section.pop("weight") for name, section in extra.items()}
    model = start_model(
        PretrainingModel, recipe, run, shards.extractor, objectives=extra, vectors=bool(group_size)
    )
    if model.vector_head:
        model.vector_head.corpus_size = len(captions.trained_images)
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
    batches = batches_of(shards, weights=data.weights, excluded_images=captions.excluded, order=data.order)
    _log_mix(batches, train)
    check_pairs(model, run, shards, batches.negatives_at, "data.shards")
    record_training_images(model, run, captions.resolver, captions.trained_images)
    task = Task(
        module=model,
        batches=batches,
        losses=pretraining_losses,
        weights=asdict(objectives.weights) | extra_weights,
        optimizer=build_optimizer(model, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, len(batches) / train.batch_size),
        fingerprints=captions.fingerprints,
        save_config=model.save_config,
        counters=batches.counters,
        group_size=group_size or 1,
        fixed_shapes=not extra,
    )
    if validation_shards:
        validation = batches_of(validation_shards)
        check_pairs(model, run, validation_shards, validation.negatives_at, "data.validation_shards")
        attach_validation(task, recipe, validation)
        if model.vector_head:
            add_recalls_to_validation(task, model, validation_shards, train.micro_batch_size)
    return task


def _log_mix(batches: PretrainingBatches, train: TrainConfig) -> None:
    """Log how often each set is repeated, which a heavy weight raises far above the run's epochs."""
    mixture, folders = batches.mixture, batches.shards.folders
    if mixture.lanes.count > 1:
        log.info(f"the order has {mixture.lanes.count} lanes, of blocks of {mixture.lanes.block_pairs} pairs")
    if len(folders) > 1:
        drawn = train.steps * train.batch_size if train.steps else (train.epochs or 0) * len(mixture)
        for folder, pairs, share in zip(folders, mixture.pairs_per_set, mixture.shares, strict=True):
            log.info(f"{folder}: {pairs:,} pairs, {share:.1%} of the mix, {drawn * share / pairs:.1f} epochs")
