"""Does a ranking of regions point at what a model really uses? Keep its top or its bottom, and see."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from finetune.inference import map_examples
from finetune.vqa.batches import VqaBatch, VqaBatches
from finetune.vqa.losses import regions_in_share
from finetune.vqa.metric import score
from finetune.vqa.models.base import VqaModel
from finetune.vqa.models.inputs import spread
from finetune.vqa.questions.records import Annotation
from pretrain.common.tensors import nan_unless_finite, require_finite
from pretrain.engine.ranks import Ranks

ENDS = ("top", "bottom")
_EXPLAINED_ANSWERS = 5


@torch.enable_grad()
def grad_cam(model: VqaModel, batch: VqaBatch) -> Tensor:
    """AttReg's form, [B, K]: the gradient of the five highest logits, summed over a region's features."""
    packer, features = model.packer, batch.regions.features.float().requires_grad_()
    regions = batch.regions._replace(features=features)
    # Hiding nothing still works out [IMG] again, so that the gradient through it reaches the regions.
    logits = model(batch.text, packer.zeroed(regions, ~packer.present(regions))).logits
    explained = logits.topk(min(_EXPLAINED_ANSWERS, logits.shape[1])).values.sum()
    (gradient,) = torch.autograd.grad(explained, features)
    return packer.regions_in(spread(gradient.sum(1), regions.layout.grid))


def kept_regions(scores: Tensor, present: Tensor, end: str, percent: float) -> Tensor:
    keys = (-scores if end == "top" else scores).masked_fill(~present, math.inf)
    return keys.argsort(dim=1, stable=True).argsort(1) < regions_in_share(present, percent)


@torch.no_grad()
def faithfulness(
    model: VqaModel,
    batches: VqaBatches,
    annotations: Sequence[Annotation],
    *,
    rankings: Sequence[str],
    percents: Sequence[float],
    ranks: Ranks,
    batch_size: int,
) -> dict[str, Any]:
    """Accuracies: with `all` regions, and for each ranking with only such parts as `top_10`."""
    model.packer.warn_if_hiding_leaks()
    model.to(ranks.device).requires_grad_(False)
    packer, cases = model.packer, list(product(rankings, ENDS, percents))

    def answers(batch: VqaBatch) -> Tensor:
        logits, attention, _ = model(batch.text, batch.regions)
        scores = {
            ranking: attention if ranking == "attention" else grad_cam(model, batch) for ranking in rankings
        }
        outputs = [logits]
        for ranking, end, percent in cases:
            kept = kept_regions(scores[ranking], packer.present(batch.regions), end, percent)
            outputs.append(model(batch.text, packer.zeroed(batch.regions, ~kept)).logits)
        return nan_unless_finite(torch.stack(outputs, 1).argmax(2), *outputs, *scores.values())

    best = require_finite(map_examples(answers, batches, ranks, batch_size))
    whole, *parts = (
        score([(model.answers[number], truth) for number, truth in zip(numbers, annotations, strict=True)])
        for numbers in best.long().T.tolist()
    )
    table: dict[str, Any] = {"all": whole["overall"]}
    for (ranking, end, percent), scores in zip(cases, parts, strict=True):
        table.setdefault(ranking, {})[f"{end}_{percent:g}"] = scores["overall"]
    return table
