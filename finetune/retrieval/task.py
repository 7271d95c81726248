"""A training run of retrieval, which ranks a true pair above its negatives."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.retrieval.data import RetrievalBatch, check_captioned, retrieval_batches
from finetune.retrieval.model import RetrievalModel
from finetune.retrieval.spec import RankingConfig, RetrievalRecipe
from finetune.scoring import ABSENT
from finetune.training import fine_tuning_task
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Forward, Task, Term
from pretrain.engine.totals import evaluate
from pretrain.objectives.checks import warn_of_misleading_pairs
from pretrain.recipes.start import start_model
from pretrain.shards.exclusion import exclusion_fingerprints

_NEGATIVES_PER_GROUP = 10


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


def circle_losses(similarities: Tensor, margin: float, scale: float) -> Tensor:
    """The official loss of each row of [B, 1 + N], whose first is the true pair: a mean over groups."""
    positive, negatives = similarities[:, 0], similarities[:, 1:]
    pull = scale * (1 + margin - positive.detach()).relu() * (positive - 1 + margin)
    push = scale * (negatives.detach() + margin).relu() * (negatives - margin)
    return torch.stack(
        [F.softplus(group.logsumexp(1) - pull) for group in push.split(_NEGATIVES_PER_GROUP, 1)]
    ).mean(0)


def ranking_losses(model: Forward, batch: RetrievalBatch, *, config: RankingConfig) -> dict[str, Term]:
    scores = model(batch.pairs).view_as(batch.present).masked_fill(~batch.present, ABSENT)
    if config.loss == "circle":
        losses = circle_losses(scores.sigmoid(), config.margin, config.scale)
    else:
        losses = -scores.log_softmax(1)[:, 0]
    # A tie counts against the true pair, as it does in the recalls.
    return {"ranking": Term(losses.sum(), (scores[:, 0] > scores[:, 1:].amax(1)).sum(dtype=torch.float32))}
