"""VCR's three accuracies and its leaderboard's table, from the scores [questions, G, K] of every choice."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune.commands import Figures, percent
from finetune.model import ABSENT, is_hit
from finetune.vcr.data import VcrBatches
from pretrain.inference.outputs import write_table


def accuracies(batches: VcrBatches, scores: Tensor) -> Figures:
    """Compute Q→A, QA→R given the true answer, and Q→AR, which needs both right, in percent."""
    questions, images = batches.items, batches.examples.originals
    labels = torch.tensor([(each.answer, each.rationale or 0) for each in questions])
    answered, explained = (
        is_hit(scores[:, group], labels[:, group, None] == torch.arange(scores.shape[2])).numpy()
        for group in (0, -1)
    )
    answers, rationales = np.array([(len(each.answers), len(each.rationales)) for each in questions]).T
    figures = percent("q_a", answered, 1 / answers, images)
    if (rows := np.flatnonzero(rationales)).size:
        chances = 1 / rationales[rows]
        figures |= percent("qa_r", explained[rows], chances, images[rows])
        figures |= percent("q_ar", (answered & explained)[rows], chances / answers[rows], images[rows])
    return figures | {"questions": len(questions)}


def write_leaderboard(batches: VcrBatches, scores: Tensor, path: Path) -> None:
    """Write each choice's probability, the rationales' after every answer. An absent choice is empty."""
    answers, rationales = range(batches.answers), range(batches.rationales)
    cells = {f"answer_{i}": (0, i) for i in answers}
    cells |= {f"rationale_conditioned_on_a{i}_{j}": (1 + i, j) for i in answers for j in rationales}
    shares = scores.softmax(2).masked_fill(scores == ABSENT, -1).tolist()
    rows = (
        [question.id, *(None if own[g][k] < 0 else float(f"{own[g][k]:.8g}") for g, k in cells.values())]
        for question, own in zip(batches.items, shares, strict=True)
    )
    write_table(path, ["annot_id", *cells], rows)
