"""Building the engine's `Task` from a fine-tuning task's model, batches and losses."""

import logging
import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.batches import ExampleBatches
from finetune.model import is_hit
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import BatchSource, Forward, Losses, Task, Term
from pretrain.model.stored import StoredModel
from pretrain.objectives.survey import check_cut_texts
from pretrain.recipes.schema import ModelRecipe
from pretrain.recipes.start import record_training_images
from pretrain.shards.damage import DAMAGE_COUNTER
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

ChoiceLoss = Literal["sigmoid", "softmax"]


def fine_tuning_task(
    recipe: ModelRecipe,
    model: StoredModel,
    shards: Shards,
    batches: BatchSource,
    losses: Losses,
    names: Sequence[str],
    *,
    fixed_shapes: bool = False,
) -> Task:
    """Build a `Task` with the recipe's optimizer, and equal weights for the losses in `names`.

    Add the fingerprints of any further data. `fixed_shapes` needs a `FillableBatch`.
    """
    return Task(
        module=model,
        batches=batches,
        losses=losses,
        weights=dict.fromkeys(names, 1.0),
        counters=[DAMAGE_COUNTER] if recipe.data.max_damaged_images else [],
        optimizer=build_optimizer(model, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, len(batches) / recipe.train.batch_size),
        fingerprints={"data.shards": shards.fingerprint},
        save_config=model.save_config,
        fixed_shapes=fixed_shapes,
    )


def examples_task(
    recipe: ModelRecipe,
    run: Run,
    model: StoredModel,
    batches: ExampleBatches,
    validation: ExampleBatches,
    losses: Losses,
    names: Sequence[str],
    maximised: str = "accuracy",
) -> Task:
    """Build a `fine_tuning_task` that keeps the model with the highest `maximised` on `validation`."""
    check_cut_texts(batches.texts, model, run, "training texts")
    record_training_images(model, run, batches.examples.resolver, batches.images)
    task = fine_tuning_task(recipe, model, batches.shards, batches, losses, names)

    def validate(forward: Forward, ranks: Ranks) -> dict[str, float]:
        predictions = validation.predict(forward, ranks, recipe.train.micro_batch_size, recipe.train.workers)
        if not predictions.isfinite().all():  # the run may yet recover, but this model is never its best
            return {maximised: math.nan}
        return ranks.on_main(lambda: validation.validation_metrics(predictions))

    if len(validation):
        task.validate, task.maximised = validate, maximised
    else:
        log.info("nothing to validate on, and no data.hold_out: the last model is kept")
    return task


def choice_term(scores: Tensor, targets: Tensor, loss: ChoiceLoss) -> Term:
    """The loss of `scores` [B, K] against `targets` from 0 to 1. Any candidate with a target is right."""
    if loss == "sigmoid":
        total = F.binary_cross_entropy_with_logits(scores, targets, reduction="sum")
    else:
        total = -(scores.log_softmax(1) * F.normalize(targets, p=1, dim=1)).sum()
    return Term(total, is_hit(scores.detach(), targets > 0).sum(dtype=torch.float32))
