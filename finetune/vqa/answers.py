"""The answers that a model chooses from, and each question's soft targets among them."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from finetune.vqa.metric import (
    Annotation,
    answer_key,
    answer_scores,
    commonest_answer,
    is_unanimous,
    normalise,
)
from finetune.vqa.spec import DEFAULT_MIN_ANSWER_COUNT, VqaData
from pretrain.common.errors import InputError, first_few
from pretrain.common.migrations import refuse
from pretrain.corpora.lists import read_answers

log = logging.getLogger(__name__)

_composed = partial(unicodedata.normalize, "NFC")


def answer_list(data: VqaData, annotations: Sequence[Annotation], earlier: list[str] | None) -> list[str]:
    """Choose a run's answers: those of `data.answers`, or the `earlier` model's, or the frequent ones."""
    min_count = data.min_answer_count or DEFAULT_MIN_ANSWER_COUNT
    if data.answers:
        listed = _one_spelling_each(read_answers(data.answers))
        answers = earlier if earlier and _one_spelling_each(earlier) == listed else listed
    else:
        answers = earlier or frequent_answers(annotations, min_count)
    source = data.answers or (data.annotations or data.questions)[0]
    advice = "lower --data.min_answer_count, or give --data.answers"
    if not answers:
        raise InputError(f"{source}: no answer occurs {min_count} times; {advice}")
    if len(answers) == 1:
        advice = "list more" if data.answers else advice
        refuse(
            f"{source}: gives only the answer {answers[0]!r}, so there is nothing to choose among; {advice}"
        )
    _warn_of_other_forms(annotations, answers)
    return answers


def frequent_answers(annotations: Sequence[Annotation], min_count: int) -> list[str]:
    """List what is the commonest answer to at least `min_count` questions, in their commonest spelling."""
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
    """Give each listed answer, as its target for each question, what the metric would give it."""

    def numbers_by(form_of: Callable[[str], str]) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, answer in enumerate(answer_list):
            numbers[form_of(_composed(answer))].append(number)
        return numbers

    exact, by_key, by_form = numbers_by(str), numbers_by(answer_key), numbers_by(normalise)

    def nearest(answer: str) -> list[int]:
        # The standard list has only normalised forms. One of those is better than no target.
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

    starts, answers, scores = [0], list[int](), list[float]()
    for targets in map(targets_of, annotations):
        answers += targets
        scores += targets.values()
        starts.append(len(answers))
    return Targets(np.array(starts), np.array(answers, np.int64), np.array(scores, np.float32))


def _one_spelling_each(answers: list[str]) -> list[str]:
    first: dict[str, str] = {}
    return [answer for answer in answers if first.setdefault(answer_key(answer), answer) == answer]


def _warn_of_other_forms(annotations: Sequence[Annotation], answers: list[str]) -> None:
    keys, forms = set(map(answer_key, answers)), {normalise(answer): answer for answer in answers}
    lone = dict.fromkeys(entry.answers[0] for entry in annotations if len(entry.answers) == 1)
    if respelt := [each for each in lone if answer_key(each) not in keys and normalise(each) in forms]:
        log.warning(
            "the answer list has some answers only in another form, which is taught, but is wrong in an"
            f" exact match: {first_few([f'{each!r} as {forms[normalise(each)]!r}' for each in respelt])}"
        )
