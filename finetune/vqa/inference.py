"""A model's answers to a set of questions, on any number of ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from finetune.inference import map_examples
from finetune.vqa.batches import VqaBatch, VqaBatches
from finetune.vqa.losses import cross_entropies
from finetune.vqa.metric import score
from finetune.vqa.models.base import VqaModel
from finetune.vqa.questions.records import Annotation
from pretrain.common.tensors import nan_unless_finite, require_finite
from pretrain.engine.precision import fast_inference
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward


@torch.no_grad()
def best_answers(model: VqaModel, batches: VqaBatches, ranks: Ranks, batch_size: int) -> list[str]:
    """One for each question, in order."""
    model.to(ranks.device)

    def best(batch: VqaBatch) -> Tensor:
        logits = model(batch.text, batch.regions).logits
        return nan_unless_finite(logits.argmax(1, keepdim=True), logits)

    with fast_inference(ranks.device):
        [numbers] = require_finite(map_examples(best, batches, ranks, batch_size)).T
    return [model.answers[number] for number in numbers.long().tolist()]


@torch.no_grad()
def validate(
    model: Forward,
    ranks: Ranks,
    *,
    batches: VqaBatches,
    annotations: Sequence[Annotation],
    answers: Sequence[str],
    batch_size: int,
    workers: int | None,
) -> dict[str, float]:
    """The plain cross-entropy, and the accuracies that `predict` and `score` would give, in percent."""

    def answer_and_loss(batch: VqaBatch) -> Tensor:
        logits = model(batch.text, batch.regions).logits
        return torch.stack([logits.argmax(1), cross_entropies(logits, batch.dense_targets(logits))], 1)

    numbers, losses = map_examples(answer_and_loss, batches, ranks, batch_size, workers).T
    if not losses.isfinite().all():  # the run may yet recover, but this model is never its best
        return {"loss": math.nan, "accuracy": math.nan}
    predictions = (answers[number] for number in numbers.long().tolist())
    scores = score(list(zip(predictions, annotations, strict=True)))
    by_type = {f"{name}_accuracy": value for name, value in scores["per_answer_type"].items()}
    return {"loss": losses.mean().item(), "accuracy": scores["overall"], **by_type}
