"""The faithfulness test: the accuracy with only the top or the bottom of a ranking of regions."""

import math
from itertools import product

import torch
from jsonargparse import Namespace
from torch import Tensor

from finetune.vqa.data import VqaBatch, VqaBatches
from finetune.vqa.joining import annotations_of
from finetune.vqa.losses import regions_in_share
from finetune.vqa.metric import score
from finetune.vqa.models.base import VqaModel, best_answers
from finetune.vqa.models.inputs import spread
from pretrain.common.errors import InputError
from pretrain.common.tensors import nan_unless_finite, require_finite
from pretrain.engine.ranks import Ranks
from pretrain.inference.loop import map_examples

ENDS = ("top", "bottom")
_EXPLAINED_ANSWERS = 5


@torch.enable_grad()
def grad_cam(model: VqaModel, batch: VqaBatch) -> Tensor:
    """Sum the gradient of the five highest logits over each region's features, [B, K], as AttReg does."""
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
def accuracies_by_ranking(
    model: VqaModel, batches: VqaBatches, options: Namespace, ranks: Ranks
) -> tuple[float, dict[str, dict[str, float]]]:
    """Compute the accuracy with all regions, and for each --ranking with only such parts as `top_10`."""
    if not model.exposes_attention:
        raise InputError(f"a {model.architecture} model does not attend to regions")
    model.packer.check_can_hide_regions("faithfulness")
    model.requires_grad_(False)
    packer, cases = model.packer, list(product(options.ranking, ENDS, options.keep))

    def answers(batch: VqaBatch) -> Tensor:
        logits, attention, _ = model(batch.text, batch.regions)
        scores = {
            name: grad_cam(model, batch) if name == "gradcam" else attention for name in options.ranking
        }
        outputs = [logits]
        for ranking, end, percent in cases:
            kept = kept_regions(scores[ranking], packer.present(batch.regions), end, percent)
            outputs.append(model(batch.text, packer.zeroed(batch.regions, ~kept)).logits)
        return nan_unless_finite(best_answers(torch.stack(outputs, 1)), *outputs, *scores.values())

    best = require_finite(map_examples(answers, batches, ranks, options.batch_size))
    annotations = annotations_of(batches.items)
    whole, *parts = (score(batches.spell(numbers), annotations)["overall"] for numbers in best.T)
    table: dict[str, dict[str, float]] = {}
    for (ranking, end, percent), accuracy in zip(cases, parts, strict=True):
        table.setdefault(ranking, {})[f"{end}_{percent:g}"] = accuracy
    return whole, table
