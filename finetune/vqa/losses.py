"""The losses of any VQA model: cross-entropy or LMH on the answers, and AttReg on top of either."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from finetune.vqa.answers import Targets
from finetune.vqa.data import VqaBatch
from finetune.vqa.key_objects import TIE
from finetune.vqa.models.base import TIED, Output, best_answers, cross_entropies
from finetune.vqa.models.inputs import Packer
from finetune.vqa.questions import Question
from finetune.vqa.spec import AttRegConfig, LmhConfig
from pretrain.common.rng import Indices
from pretrain.engine.task import Forward, Term

IGNORED_KEY_OBJECTS = "ignored_key_objects"

# A rarer opening would hand its few questions their own answers as a bias.
_MIN_QUESTIONS_PER_OPENING = 20


def question_types(questions: Sequence[Question]) -> Indices:
    """Number each question's type for LMH: the annotated one, or else its first two words."""
    annotated = [question.annotation and question.annotation.question_type for question in questions]
    openings = [
        None if name else " ".join(re.findall(r"\w+", question.text.lower())[:2])
        for question, name in zip(questions, annotated, strict=True)
    ]
    counts, numbers = Counter(openings), dict[object, int]()
    names = (
        name or (opening if counts[opening] >= _MIN_QUESTIONS_PER_OPENING else None)
        for name, opening in zip(annotated, openings, strict=True)
    )
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def answer_priors(types: Indices, targets: Targets, answer_count: int) -> NDArray[np.float32]:
    """LMH's bias, [types, A]: the mean soft target of each answer over the questions of each type."""
    sums = np.zeros((types.max() + 1, answer_count))
    np.add.at(sums, (np.repeat(types, np.diff(targets.starts)), targets.answers), targets.scores)
    return (sums / np.bincount(types)[:, None]).astype(np.float32)


def lmh_losses(output: Output, targets: Tensor, priors: Tensor, entropy_weight: float) -> Tensor:
    """Each question's loss under LMH (Clark et al., EMNLP 2019), given its type's `priors` [B, A]."""
    assert output.mixing
    gate, smoothing = output.mixing
    bias = gate * ((priors + smoothing).log() - (1 - priors + smoothing).log())
    ensemble = F.binary_cross_entropy_with_logits(output.logits + bias, targets, reduction="none")
    entropy = F.softplus(bias) - bias * bias.sigmoid()
    return ensemble.sum(1) + entropy_weight * entropy.mean(1)


def regions_in_share(present: Tensor, percent: float) -> Tensor:
    """How many regions make `percent` of each image's, [B, 1]; never none."""
    return (present.sum(1, keepdim=True) * (percent / 100)).round().long().clamp(min=1)


def ignored_regions(attention: Tensor, present: Tensor, attended_percent: float) -> Tensor:
    """Mark the regions outside the top share by attention, [B, K]. Ties with the last inside are inside."""
    last_attended = attention.sort(descending=True).values.gather(
        1, regions_in_share(present, attended_percent) - 1
    )
    return present & (attention < last_attended - TIE)


@dataclass
class VqaLosses:
    """The `Losses` of a VQA run."""

    packer: Packer
    lmh: LmhConfig
    attreg: AttRegConfig

    @property
    def weights(self) -> dict[str, float]:
        regularises = self.attreg.enabled and self.attreg.weight
        return {"answer": 1.0, "attreg": self.attreg.weight} if regularises else {"answer": 1.0}

    @property
    def counters(self) -> list[str]:
        return [IGNORED_KEY_OBJECTS] if self.attreg.enabled else []

    def __call__(self, model: Forward, batch: VqaBatch) -> dict[str, Term | Tensor]:
        output: Output = model(batch.text, batch.regions)
        targets = batch.dense_targets(output.logits)
        best = best_answers(output.logits.detach())[:, None]
        correct = (targets.gather(1, best.clamp(min=0)) * (best != TIED)).sum()
        terms: dict[str, Term | Tensor] = {
            "answer": Term(self._per_question(output, targets, batch).sum(), correct)
        }
        if not self.attreg.enabled:
            return terms

        assert output.attention is not None and batch.key_objects is not None
        present = self.packer.present(batch.regions)
        hidden = batch.key_objects & ignored_regions(
            output.attention.detach(), present, self.attreg.attended_percent
        )
        terms[IGNORED_KEY_OBJECTS] = hidden.sum()
        if self.attreg.weight:
            # All run again: picking questions out would wait for the device, and could leave a rank none.
            curated = model(batch.text, self.packer.zeroed(batch.regions, hidden))
            counted = hidden.any(1)
            losses = self._per_question(curated, torch.zeros_like(targets), batch)
            terms["attreg"] = Term((losses * counted).sum(), count=counted.sum())
        return terms

    def _per_question(self, output: Output, targets: Tensor, batch: VqaBatch) -> Tensor:
        if batch.priors is None:
            return cross_entropies(output.logits, targets)
        return lmh_losses(output, targets, batch.priors, self.lmh.entropy_weight)
