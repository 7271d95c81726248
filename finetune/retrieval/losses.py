"""Ranking a true pair above its negatives: the official circle loss, or a softmax."""

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.retrieval.batches import RetrievalBatch
from finetune.retrieval.spec import RankingConfig
from finetune.scoring import ABSENT
from pretrain.engine.task import Forward, Term

_GROUP = 10


def circle_losses(similarities: Tensor, margin: float, scale: float) -> Tensor:
    """One for each row of [B, 1 + N], whose first is the true pair. The mean over groups of ten negatives."""
    positive, negatives = similarities[:, 0], similarities[:, 1:]
    pull = scale * (1 + margin - positive.detach()).relu() * (positive - 1 + margin)
    push = scale * (negatives.detach() + margin).relu() * (negatives - margin)
    return torch.stack([F.softplus(group.logsumexp(1) - pull) for group in push.split(_GROUP, 1)]).mean(0)


def ranking_losses(model: Forward, batch: RetrievalBatch, *, config: RankingConfig) -> dict[str, Term]:
    scores = model(batch.pairs).view_as(batch.present).masked_fill(~batch.present, ABSENT)
    if config.loss == "circle":
        losses = circle_losses(scores.sigmoid(), config.margin, config.scale)
    else:
        losses = -scores.log_softmax(1)[:, 0]
    # A tie counts against the true pair, as it does in the recalls.
    return {"ranking": Term(losses.sum(), (scores[:, 0] > scores[:, 1:].amax(1)).sum(dtype=torch.float32))}
