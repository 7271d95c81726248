"""Retrieval as a task: its training run, its ranking losses, and its `Predictor`."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.model import ABSENT, is_hit
from finetune.predictor import Predictor
from finetune.retrieval.data import RetrievalBatch, RetrievalBatches, check_captioned
from finetune.retrieval.model import RetrievalModel
from finetune.retrieval.spec import RankingConfig, RetrievalRecipe
from finetune.training import fine_tuning_task
from pretrain.common.accuracy import Metrics
from pretrain.common.errors import InputError
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Forward, Task, Term
from pretrain.evaluation.retrieval import (
    add_recalls_to_validation,
    choose_pools,
    retrieval_settings,
    retrieve,
)
from pretrain.model.metadata import read_metadata
from pretrain.objectives.contrastive import contrastive_term, fitting_group_size
from pretrain.objectives.survey import check_pairs
from pretrain.recipes.start import attach_validation, open_captions, record_training_images, start_model
from pretrain.regions.types import ExtractorInfo
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

_NEGATIVES_PER_GROUP = 10


def retrieval_task(recipe: RetrievalRecipe, run: Run) -> Task:
    train, ranking, captions = recipe.train, recipe.ranking, open_captions(recipe, run)
    shards, validation_shards = captions.shards, captions.validation
    for checked in filter(None, (shards, validation_shards)):
        check_captioned(checked)
    weight = _contrastive_weight(recipe, run, shards.extractor)
    group_size = fitting_group_size(ranking.group_size, train, "ranking.group_size") if weight else None
    model = start_model(
        RetrievalModel, recipe, run, shards.extractor, head_dropout=recipe.head_dropout, vectors=bool(weight)
    )

    batches = RetrievalBatches(shards, captions.excluded, model.packer, ranking, train.seed, group_size)
    losses = partial(ranking_losses, config=ranking)
    check_pairs(model, run, shards, batches.negatives_at, "data.shards")
    record_training_images(model, run, captions.resolver, captions.trained_images)
    task = fine_tuning_task(recipe, model, shards, batches, losses, ["ranking"], fixed_shapes=True)
    if model.vector_head and group_size:
        model.vector_head.corpus_size = len(captions.trained_images)
        task.weights, task.group_size = {**task.weights, "contrastive": weight}, group_size
    task.fingerprints |= captions.fingerprints
    task.fingerprints["data.validation_shards"] = validation_shards.fingerprint if validation_shards else ""
    if validation_shards:
        validation = RetrievalBatches(validation_shards, (), model.packer, ranking, train.seed, group_size)
        check_pairs(model, run, validation_shards, validation.negatives_at, "data.validation_shards")
        attach_validation(task, recipe, validation)
        task.maximised = "ranking_accuracy"
        if model.vector_head:  # by which it is then searched and evaluated
            task.maximised = "image_retrieval_r1"
            add_recalls_to_validation(task, model, validation_shards, train.micro_batch_size)
    return task


def _contrastive_weight(recipe: RetrievalRecipe, run: Run, extractor: ExtractorInfo) -> float:
    """The contrastive weight. Vectors that exist are trained, or they would drift with the backbone."""
    if recipe.ranking.contrastive is not None:
        return recipe.ranking.contrastive
    start = run.checkpoint or run.branch_point or recipe.init
    return float(bool(read_metadata(start).head.get("vectors") if start else extractor.vector_width))


def circle_losses(similarities: Tensor, margin: float, scale: float) -> Tensor:
    """The official loss of each row of [B, 1 + N], whose first is the true pair: a mean over groups."""
    positive, negatives = similarities[:, 0], similarities[:, 1:]
    pull = scale * (1 + margin - positive.detach()).relu() * (positive - 1 + margin)
    push = scale * (negatives.detach() + margin).relu() * (negatives - margin)
    groups = push.split(_NEGATIVES_PER_GROUP, 1)
    return torch.stack([F.softplus(group.logsumexp(1) - pull) for group in groups]).mean(0)


def ranking_losses(model: Forward, batch: RetrievalBatch, *, config: RankingConfig) -> dict[str, Term]:
    odds, vectors = model(batch.pairs, batch.stored)
    scores = odds.view_as(batch.present).masked_fill(~batch.present, ABSENT)
    if config.loss == "circle":
        losses = circle_losses(scores.sigmoid(), config.margin, config.scale)
    else:
        losses = -scores.log_softmax(1)[:, 0]
    is_true_pair = (torch.arange(scores.shape[1], device=scores.device) == 0).expand_as(scores)
    terms = {"ranking": Term(losses.sum(), is_hit(scores.detach(), is_true_pair).sum(dtype=torch.float32))}
    if batch.negatives is not None:
        terms["contrastive"] = contrastive_term(vectors, batch.negatives)
    return terms


class RetrievalPredictor(Predictor):
    """Retrieval's part in the commands that run a model."""

    model_class = RetrievalModel

    def evaluate(self, shards: Shards, ranks: Ranks) -> Metrics:
        check_captioned(shards)
        model, options = self.model, self.options
        pools = choose_pools(shards, options.retrieval_images, options.seed, options.retrieval_pools or 1)
        if pools[0].relevant.all():
            raise InputError(f"{shards}: there is nothing to choose among, as every caption fits every image")
        with torch.no_grad():
            recalls = retrieve(model, shards, ranks, **retrieval_settings(model, options))
        images = np.concatenate([pool.images for pool in pools])
        cut = ranks.on_main(lambda: model.report_cut(text for pool in pools for text in pool.texts))
        return recalls | model.training_images.overlap(ImageResolver(shards), images) | {"cut_texts": cut}

    def ask(self) -> Metrics:
        return {"match": self.model.match(self.options.photograph, self.options.caption)}
