"""What fine-tuning tasks have in common: splitting their examples, a loss, and the `Task` for the engine."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.rng import hold_out
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.task import BatchSource, Losses, Task, Term
from pretrain.model.stored import StoredModel
from pretrain.recipes.schema import ModelRecipe
from pretrain.shards.damage import DAMAGE_TALLY
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

ChoiceLoss = Literal["sigmoid", "softmax"]


def training_and_held(
    images: Indices, excluded: Indices, share: float, noun: str, source: Path
) -> tuple[Indices, Indices]:
    """Of the examples about `images`, the numbers of those to train on, and of those held out.

    A `share` of the images is held out, the same ones for every seed.
    """
    kept = np.flatnonzero(~np.isin(images, excluded))
    if len(kept) < len(images):
        log.info(f"data.exclude drops {len(images) - len(kept):,} of {len(images):,} {noun}")
    is_held = np.zeros(len(kept), bool)
    if share:
        distinct = np.unique(images[kept])
        held = distinct[hold_out(distinct, share)[1]]
        is_held = np.isin(images[kept], held)
        log.info(f"holding out {is_held.sum():,} {noun} about {len(held):,} images")
    if is_held.all():
        raise InputError(f"{source}: data.exclude and data.hold_out leave no {noun} to train on")
    return kept[~is_held], kept[is_held]


def warn_of_repeats(shards: Shards, noun: str, *parts: Iterable[tuple[int, str]]) -> None:
    """`parts` are the images and texts of the training examples, and those of the validation."""
    digests = shards.digests_of(range(shards.image_count))
    training, validation = (
        [(digests[image] or image, text.casefold().strip(" ?")) for image, text in part] for part in parts
    )
    if repeats := sum(map(set(training).__contains__, validation)):
        log.warning(
            f"{repeats:,} of the {len(validation):,} validation {noun}s repeat a training {noun} about"
            " the same image, so the validation accuracy will be too high"
        )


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
    """A `Task` with the recipe's optimizer, and equal weights for the losses in `names`.

    Add the fingerprints of any further data. `fixed_shapes` needs a `FillableBatch`.
    """
    return Task(
        module=model,
        batches=batches,
        losses=losses,
        weights=dict.fromkeys(names, 1.0),
        tallies=[DAMAGE_TALLY] if recipe.data.max_damaged_images else [],
        optimizer=build_optimizer(model, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, len(batches) / recipe.train.batch_size),
        fingerprints={"data.shards": shards.fingerprint},
        save_config=model.save_config,
        fixed_shapes=fixed_shapes,
    )


def choice_term(scores: Tensor, targets: Tensor, loss: ChoiceLoss) -> Term:
    """Of scores [B, K], against targets from 0 to 1. Choosing any candidate with a target is correct."""
    if loss == "sigmoid":
        total = F.binary_cross_entropy_with_logits(scores, targets, reduction="sum")
    else:
        total = -(scores.log_softmax(1) * F.normalize(targets, p=1, dim=1)).sum()
    return Term(total, (targets.gather(1, scores.argmax(1, keepdim=True)) > 0).sum(dtype=torch.float32))
