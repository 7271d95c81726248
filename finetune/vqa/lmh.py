"""The learned mixin with its entropy term (Clark et al., EMNLP 2019)."""

import re
from collections import Counter

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from finetune.vqa.answers import Targets
from finetune.vqa.examples import Examples
from finetune.vqa.models.base import Output
from pretrain.model.packing import Indices

# A rarer opening would hand its few questions their own answers as a bias.
_MIN_QUESTIONS_PER_OPENING = 20


def question_types(examples: Examples) -> Indices:
    """Numbered. Where the annotation gives no type, the question's first two words are its type."""
    openings = [
        None if annotation.question_type else " ".join(re.findall(r"\w+", question.question.lower())[:2])
        for question, annotation in zip(examples.questions, examples.annotations, strict=True)
    ]
    counts = Counter(openings)
    numbers: dict[str | None, int] = {}
    names = (
        annotation.question_type or (opening if counts[opening] >= _MIN_QUESTIONS_PER_OPENING else None)
        for annotation, opening in zip(examples.annotations, openings, strict=True)
    )
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def answer_priors(types: Indices, targets: Targets, answer_count: int) -> NDArray[np.float32]:
    """The bias, [types, A]: the mean soft target of each answer over the questions of each type."""
    sums = np.zeros((types.max() + 1, answer_count))
    np.add.at(sums, (np.repeat(types, np.diff(targets.starts)), targets.answers), targets.scores)
    return (sums / np.bincount(types)[:, None]).astype(np.float32)


def lmh_losses(output: Output, targets: Tensor, priors: Tensor, entropy_weight: float) -> Tensor:
    """One for each question. `priors` [B, A] are the rows of the questions' types."""
    assert output.mixing
    gate, smoothing = output.mixing
    bias = gate * ((priors + smoothing).log() - (1 - priors + smoothing).log())
    ensemble = F.binary_cross_entropy_with_logits(output.logits + bias, targets, reduction="none")
    entropy = F.softplus(bias) - bias * bias.sigmoid()
    return ensemble.sum(1) + entropy_weight * entropy.mean(1)
