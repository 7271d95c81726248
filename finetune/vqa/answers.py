"""The answers that a model chooses from, and each question's soft targets among them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finetune.vqa.metric import answer_scores, commonest_answer, is_unanimous
from finetune.vqa.normalise import normalise
from finetune.vqa.questions.files import Annotation


def frequent_answers(annotations: Sequence[Annotation], min_count: int) -> list[str]:
    """Those that are the commonest answer to at least `min_count` questions."""
    counts = Counter(commonest_answer(annotation.answers) for annotation in annotations)
    frequent = [answer for answer, count in counts.items() if count >= min_count]
    return sorted(frequent, key=lambda answer: (-counts[answer], answer))


@dataclass
class Targets:
    """A sparse [questions, answers] matrix: question q owns the entries from starts[q] to starts[q + 1]."""

    starts: NDArray[np.int64]
    answers: NDArray[np.int64]
    scores: NDArray[np.float32]

    @property
    def coverage(self) -> float:
        """The share of questions with an answer in the list."""
        return float(np.mean(np.diff(self.starts) > 0))


def soft_targets(annotations: Sequence[Annotation], answer_list: Sequence[str]) -> Targets:
    """Each listed answer's target is what the metric would give it."""
    exact = {answer: [number] for number, answer in enumerate(answer_list)}
    by_form = defaultdict(list)
    for number, answer in enumerate(answer_list):
        by_form[normalise(answer)].append(number)

    starts = [0]
    answers: list[int] = []
    scores: list[float] = []
    for annotation in annotations:
        unanimous = is_unanimous(annotation.answers)
        for form, score in answer_scores(annotation.answers).items():
            if unanimous:
                # The standard list has only normalised forms. One of those is better than no target.
                numbers = exact.get(form) or by_form.get(normalise(form), [])
            else:
                numbers = by_form.get(form, [])
            answers += numbers
            scores += [score] * len(numbers)
        starts.append(len(answers))
    return Targets(np.array(starts), np.array(answers, np.int64), np.array(scores, np.float32))
