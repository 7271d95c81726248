"""Each loss against a case worked out by hand."""

from math import exp, log

import numpy as np
import pytest
import torch

from finetune.vqa.answers import soft_targets
from finetune.vqa.data import VqaBatch
from finetune.vqa.losses import VqaLosses, answer_priors, ignored_regions, question_types
from finetune.vqa.metric import Annotation
from finetune.vqa.models.base import LearnedMixin, Mixing, Output
from finetune.vqa.questions import Question
from finetune.vqa.spec import AttRegConfig, LmhConfig
from tests.finetune.vqa.small import QUESTIONS, small_model
from tests.support import random_regions

LOGITS = torch.tensor([[0.0, 2.0], [1.0, -1.0]])
PACKER = small_model("updn").packer
TEXT, REGIONS = PACKER.pack(
    QUESTIONS[:2], [random_regions(np.random.default_rng(0), count=n) for n in (5, 3)]
)
# The first question's targets are 1 and 0.3; the second has no answer in the list.
BATCH = VqaBatch(TEXT, REGIONS, None, torch.tensor([[0, 0], [0, 1]]), torch.tensor([1.0, 0.3]), {})


def bce(logit, target):
    probability = 1 / (1 + exp(-logit))
    return -target * log(probability) - (1 - target) * log(1 - probability)


def test_cross_entropy_is_binary_and_summed_over_answers():
    term = VqaLosses(PACKER, LmhConfig(), AttRegConfig())(lambda *_: Output(LOGITS, None, None), BATCH)[
        "answer"
    ]
    # ln 2 + (0.3 x 0.12693 + 0.7 x 2.12693) + 1.31326 + 0.31326
    assert (term.loss.item(), term.correct.item()) == pytest.approx((3.84660, 0.3), abs=1e-5)


def test_lmh():
    output = Output(LOGITS, None, Mixing(torch.tensor([[2.0], [0.0]]), torch.tensor([0.25])))
    batch = BATCH._replace(priors=torch.tensor([[0.75, 0.0], [0.9, 0.1]]))
    term = VqaLosses(PACKER, LmhConfig(True, 0.36), AttRegConfig())(lambda *_: output, batch)["answer"]

    # The smoothed odds are 1 : 0.5 and 0.25 : 1.25. The gate squares them, to probabilities of 4/5 and 1/26.
    first = bce(log(4), 1) + bce(2 + log(1 / 25), 0.3)
    entropies = [-p * log(p) - (1 - p) * log(1 - p) for p in (4 / 5, 1 / 26)]
    second = bce(1, 0) + bce(-1, 0) + 0.36 * log(2)  # a closed gate: no bias, and the highest entropy
    assert term.loss.item() == pytest.approx(first + 0.36 * sum(entropies) / 2 + second)
    assert term.correct.item() == pytest.approx(0.3)  # by the model's own logits, not the ensemble's
    assert LearnedMixin(3)(torch.zeros(1, 3)).smoothing.item() == pytest.approx(0.269, abs=1e-3)


def test_the_bias_is_the_mean_target_of_each_question_type():
    rows = [("is it", ["yes"]), ("is it", ["yes"] * 8 + ["no"] * 2), ("what", ["rare"]), ("what", ["no"])]
    rows += [(None, ["no"])] * 22
    texts = ["?"] * 4 + ["Who's there?"] * 20 + ["Why not?", "Where to?"]
    annotations = [Annotation(answers, kind) for kind, answers in rows]
    types = question_types(
        [
            Question(image=0, text=text, id=0, annotation=own)
            for text, own in zip(texts, annotations, strict=True)
        ]
    )
    assert types.tolist() == [0, 0, 1, 1, *[2] * 20, 3, 3]
    priors = answer_priors(types, soft_targets(annotations, ["yes", "no"]), 2)
    assert priors[:2].flatten().tolist() == pytest.approx([1, 0.3, 0, 0.5])


def test_seven_of_36_regions_are_attended_and_ties_stay():
    attention, present = torch.arange(36.0, 0, -1)[None] / 666, torch.ones(1, 36, dtype=torch.bool)
    assert ignored_regions(attention, present, 20).tolist() == [[False] * 7 + [True] * 29]
    attention[0, 7] = attention[0, 6] - 5e-6
    assert ignored_regions(attention, present, 20).sum() == 28


@pytest.mark.parametrize("lmh", [False, True])
def test_attreg(lmh):
    attention = torch.tensor([[0.4, 0.3, 0.1, 0.15, 0.05], [0.2, 0.7, 0.1, 0, 0]])
    mixing = Mixing(torch.ones(2, 1), torch.tensor([0.25]))
    batch = BATCH._replace(
        key_objects=torch.tensor([[1, 0, 1, 1, 0], [0, 1, 0, 0, 0]], dtype=torch.bool),
        priors=torch.full((2, 2), 0.75) if lmh else None,
    )
    seen = []

    def model(text, regions):
        seen.append(regions.features)
        return Output(
            LOGITS if len(seen) == 1 else torch.tensor([[3.0, -2.0], [9.0, 9.0]]), attention, mixing
        )

    losses = VqaLosses(PACKER, LmhConfig(lmh), AttRegConfig(True, weight=5, attended_percent=40))
    terms = losses(model, batch)
    # The first image's top two regions are attended, which leaves key objects 2 and 3; the second's, none.
    assert (seen[1] != seen[0]).any(1).tolist() == [0, 0, 1, 1, 0, 0, 0, 0] and not seen[1][2:4].any()
    assert (terms["ignored_key_objects"], terms["attreg"].count, losses.weights["attreg"]) == (2, 1, 5)
    with_lmh = bce(3 + log(2), 0) + bce(-2 + log(2), 0) + 0.36 * (log(3) - 2 / 3 * log(2))
    assert terms["attreg"].loss.item() == pytest.approx(with_lmh if lmh else bce(3, 0) + bce(-2, 0))
