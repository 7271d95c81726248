"""Retrieval, as a task for the engine."""

import logging
from functools import partial

import numpy as np

from finetune.retrieval.batches import RetrievalBatches
from finetune.retrieval.losses import ranking_losses
from finetune.retrieval.model import RetrievalModel
from finetune.retrieval.neighbours import mean_features, nearest
from finetune.retrieval.spec import RankingConfig, RetrievalRecipe
from finetune.training import fine_tuning_task
from pretrain.common.devices import own_device
from pretrain.common.errors import InputError
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.engine.totals import evaluate
from pretrain.model.packing import Packer
from pretrain.objectives.checks import warn_of_misleading_pairs
from pretrain.recipes.start import start_model
from pretrain.shards.exclusion import exclusion_fingerprints
from pretrain.shards.mixture import Mixture
from pretrain.shards.order import Indices
from pretrain.shards.reader import Numbers, Shards

log = logging.getLogger(__name__)

_RANDOM_IMAGES = {"circle": 20, "softmax": 1}


def retrieval_task(recipe: RetrievalRecipe, run: Run) -> Task:
    data, train = recipe.data, recipe.train
    shards = data.open(run.folder)
    validation_shards = data.open_validation(run.folder, like=shards)
    for checked in filter(None, (shards, validation_shards)):
        check_captioned(checked)
    excluded = data.excluded(shards)
    model = start_model(RetrievalModel, recipe, run, shards.extractor, head_dropout=recipe.head_dropout)

    batches_of = partial(retrieval_batches, packer=model.packer, config=recipe.ranking, seed=train.seed)
    losses = partial(ranking_losses, config=recipe.ranking)
    batches = batches_of(shards, excluded)
    warn = partial(warn_of_misleading_pairs, model.tokenizer, model.config.max_tokens)
    warn(shards, batches.negatives_at, "data.shards")
    task = fine_tuning_task(recipe, model, shards, batches, losses, ["ranking"], fixed_shapes=True)
    task.fingerprints |= exclusion_fingerprints(excluded)
    task.fingerprints["data.validation_shards"] = validation_shards.fingerprint if validation_shards else ""
    if validation_shards:
        validation = batches_of(validation_shards, ())
        warn(validation_shards, validation.negatives_at, "data.validation_shards")
        task.maximised = "ranking_accuracy"
        task.validate = partial(
            evaluate,
            source=validation,
            losses=losses,
            weights=task.weights,
            micro_batch_size=train.micro_batch_size,
            workers=train.workers,
        )
    return task


def check_captioned(shards: Shards) -> None:
    for folder, captions in zip(shards.folders, shards.captions_per_set, strict=True):
        if not captions:
            raise InputError(f"{folder}: holds no captions; retrieval needs shards made with --captions")


def retrieval_batches(
    shards: Shards, excluded: Numbers, *, packer: Packer, config: RankingConfig, seed: int
) -> RetrievalBatches:
    captioned = np.flatnonzero(list(map(len, shards.captions_of(range(shards.image_count)))))
    images = np.setdiff1d(captioned, np.asarray(excluded, np.int64))
    if len(images) < 2:
        raise InputError(f"{shards}: retrieval needs at least two images with captions")
    mixture = Mixture(shards, seed, excluded_images=excluded)
    log.info(f"{shards}: {len(mixture):,} captions of {len(images):,} images")
    neighbours = _neighbours(shards, images, config.neighbours) if config.loss == "softmax" else None
    random_images = config.random_images or _RANDOM_IMAGES[config.loss]
    return RetrievalBatches(shards, packer, mixture, seed, random_images, neighbours)


def _neighbours(shards: Shards, images: Indices, count: int) -> Indices:
    """Among `images` alone, with a row for every image of the shards."""
    rows = nearest(mean_features(shards, images), count, own_device())
    neighbours = np.zeros((shards.image_count, rows.shape[1]), np.int64)
    neighbours[images] = images[rows]
    return neighbours
