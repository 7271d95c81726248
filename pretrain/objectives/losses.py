"""Pretraining's losses, each as a sum over its targets. The engine divides by the global counts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.engine.task import Forward, Term
from pretrain.model.filler import real_targets
from pretrain.model.pretraining import Predictions
from pretrain.objectives.batches import PretrainingBatch
from pretrain.objectives.config import TEXT_OBJECTIVES
from pretrain.objectives.contrastive import contrastive_term

REGION_LOSSES = {
    "distribution": "KL divergence to the detector's class distribution",
    "label": "cross-entropy to the detector's label",
    "none": "regression of the feature",
}


def pretraining_losses(model: Forward, batch: PretrainingBatch) -> dict[str, Term]:
    """Run the model on a batch, and return each objective's summed loss and its count of right guesses."""
    predictions: Predictions = model(
        batch.text, batch.regions, batch.extra_targets, batch.pairing, batch.stored
    )
    token_losses, token_hits = _classify(predictions.tokens, batch.token_labels)
    # One head predicts all masked tokens. The one-hot columns divide them among the four text objectives.
    loss_sums = (token_losses[:, None] * batch.token_objectives).sum(0)
    hit_sums = (token_hits[:, None] * batch.token_objectives).sum(0)
    matching_losses, matching_hits = _classify(predictions.matching, batch.matches)
    terms = {
        **dict(zip(TEXT_OBJECTIVES, map(Term, loss_sums, hit_sums), strict=True)),
        "region": _region_term(predictions.regions.float(), batch),
        "matching": Term(matching_losses.sum(), matching_hits.sum()),
        **(predictions.extra or {}),
    }
    if predictions.vectors and batch.negatives is not None:
        terms["contrastive"] = contrastive_term(predictions.vectors, batch.negatives)
    return terms


def _classify(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy of each row, and whether its best guess is right."""
    return F.cross_entropy(logits.float(), labels, reduction="none"), (logits.argmax(1) == labels).float()


def _region_term(outputs: Tensor, batch: PretrainingBatch) -> Term:
    classes, values = batch.region_classes, batch.region_values.float()
    if classes is None:
        # With no class to guess, a hit is getting the strongest feature right.
        losses, truth = (outputs - values).square().mean(1), values.argmax(1)
    else:
        # To a lone label with probability 1, the divergence is the cross-entropy.
        losses = F.kl_div(outputs.log_softmax(1).gather(1, classes), values, reduction="none").sum(1)
        truth = classes[:, 0]
    real = real_targets(batch.pair_layouts()[1])
    return Term((losses * real).sum(), ((outputs.argmax(1) == truth) & real).sum(dtype=torch.float32))
