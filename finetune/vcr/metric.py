"""The scores of every choice, and from them VCR's three accuracies and its leaderboard's table."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from finetune.inference import map_examples
from finetune.scoring import ABSENT
from finetune.vcr.batches import VcrBatch, VcrBatches
from pretrain.common.tensors import require_finite
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward


def choice_scores(model: Forward, batch: VcrBatch) -> Tensor:
    """[B, G, K], the first group by the head for answers, and the others by that for rationales."""
    both = model(batch.pairs).view(*batch.present.shape, 2)
    return torch.cat([both[:, :1, :, 0], both[:, 1:, :, 1]], 1).masked_fill(~batch.present, ABSENT)


@torch.no_grad()
def all_scores(
    model: Forward, batches: VcrBatches, ranks: Ranks, batch_size: int, workers: int | None = None
) -> Tensor:
    """[examples, G, K], on every rank."""
    rows = map_examples(
        lambda batch: choice_scores(model, batch).flatten(1), batches, ranks, batch_size, workers
    )
    return require_finite(rows).unflatten(1, batches.shape)


def accuracies(scores: Tensor, batches: VcrBatches) -> dict[str, float]:
    """In percent. Q→AR is the share of questions with both right, the rationale given the true answer."""
    questions, chosen = [example.question for example in batches.examples], scores.argmax(2).tolist()
    hits = [
        (best[0] == each.answer, best[-1] == each.rationale)
        for each, best in zip(questions, chosen, strict=True)
    ]
    explained = [hit for hit, question in zip(hits, questions, strict=True) if question.rationales]
    outcomes = {
        "q_a": [answer for answer, _ in hits],
        "qa_r": [rationale for _, rationale in explained],
        "q_ar": list(map(all, explained)),
    }
    return {name: round(100 * sum(each) / len(each), 2) for name, each in outcomes.items() if each}


def leaderboard(scores: Tensor, batches: VcrBatches) -> tuple[list[str], Iterator[Sequence[object]]]:
    """The header and the rows, from rationales after every answer. A choice that is not there is empty."""
    answers, rationales = range(batches.answers), range(batches.rationales)
    cells = {f"answer_{i}": (0, i) for i in answers}
    cells |= {f"rationale_conditioned_on_a{i}_{j}": (1 + i, j) for i in answers for j in rationales}
    shares = scores.softmax(2).masked_fill(scores == ABSENT, -1).tolist()
    rows = (
        [
            example.question.id,
            *(None if own[g][k] < 0 else float(f"{own[g][k]:.8g}") for g, k in cells.values()),
        ]
        for example, own in zip(batches.examples, shares, strict=True)
    )
    return ["annot_id", *cells], rows
