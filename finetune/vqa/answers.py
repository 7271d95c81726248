"""The answers that a model chooses from, and each question's soft targets among them."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from finetune.vqa.metric import answer_scores, commonest_answer, is_unanimous
from finetune.vqa.normalise import answer_key, normalise
from finetune.vqa.questions.records import Annotation

_composed = partial(unicodedata.normalize, "NFC")


def frequent_answers(annotations: Sequence[Annotation], min_count: int) -> list[str]:
    """Those that are the commonest answer to at least `min_count` questions, in their commonest spelling."""
    spellings = Counter(commonest_answer(annotation) for annotation in annotations if annotation.answers)
    shown, counts = dict[str, str](), Counter[str]()
    # Of equally common spellings, the one in small letters and without a full stop is shown.
    for spelling in sorted(spellings, key=lambda each: (-spellings[each], each != answer_key(each), each)):
        counts[shown.setdefault(answer_key(spelling), spelling)] += spellings[spelling]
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

    def numbers_by(form_of: Callable[[str], str]) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, answer in enumerate(answer_list):
            numbers[form_of(_composed(answer))].append(number)
        return numbers

    exact, by_key, by_form = numbers_by(str), numbers_by(answer_key), numbers_by(normalise)

    def nearest(answer: str) -> list[int]:
        """The standard list has only normalised forms. One of those is better than no target."""
        return by_key.get(answer_key(answer)) or by_form.get(normalise(answer), [])

    def targets_of(annotation: Annotation) -> dict[int, float]:
        if annotation.scores is not None or len(annotation.answers) == 1:
            given = sorted(zip(annotation.scores or [1.0], annotation.answers, strict=False))
            return {
                number: score for score, answer in given if score for number in nearest(_composed(answer))
            }
        votes = list(map(_composed, annotation.answers))
        worth = answer_scores(votes)
        if is_unanimous(votes):
            return {number: worth[form] for form in worth for number in exact.get(form) or nearest(form)}
        return {number: worth[form] for form in worth for number in by_form.get(form, [])}

    starts = [0]
    answers: list[int] = []
    scores: list[float] = []
    for targets in map(targets_of, annotations):
        answers += targets
        scores += targets.values()
        starts.append(len(answers))
    return Targets(np.array(starts), np.array(answers, np.int64), np.array(scores, np.float32))
