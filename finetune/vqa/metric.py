"""VQA accuracy, overall and by type: the official score by votes, oddities included, or exact match.

Its rules and word tables are those of the VQA evaluation tools by Aishwarya Agrawal (GT-Vision-Lab/VQA at
a013f00, BSD-2-Clause).
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from pretrain.common.accuracy import Metrics, percent

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBER_WITH_COMMA = re.compile(r"\d,\d")
_PERIOD = re.compile(r"\.(?!\d)")
_MOST_PERIODS = 32  # the evaluator passes a flag where a count belongs

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_ARTICLES = frozenset({"a", "an", "the"})

# The evaluator restores each of these where one apostrophe is missing. Its entries for "I" have a
# capital, so they can never match, and are left out.
_RESTORED = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't
    he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't
    must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've
    somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd
    something'd've something'll that's there'd there'd've there're there's they'd they'd've they'll they're
    they've 'twas wasn't we'd've we've weren't what'll what're what's what've when's where'd where's where've
    who'd who'd've who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll
    y'all'd've you'd you'd've you'll you're you've
"""
_CONTRACTIONS = {
    word[:place] + word[place + 1 :]: word
    for word in _RESTORED.split()
    for place, character in enumerate(word)
    if character == "'"
} | {"somebody'd": "somebodyd"}  # the wrong way round there too


@dataclass(slots=True)
class Annotation:
    """The true answers to a question."""

    answers: list[str]
    """One for each person who was asked."""
    question_type: str | None = None
    answer_type: str | None = None
    scores: list[float] | None = None
    """What each of `answers` is worth, where the file has that in place of the people's votes."""


def trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def answer_key(answer: str) -> str:
    """A key that an answer has in any letter case or Unicode form, with a final full stop or without."""
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFD", " ".join(answer.split())).casefold())
    return text.removesuffix(".").rstrip() or text


@lru_cache(maxsize=2**16)
def normalise(answer: str) -> str:
    """Drop punctuation and articles, and respell numbers and contractions, as the evaluator does."""
    has_number_with_comma = _NUMBER_WITH_COMMA.search(answer)
    text = answer
    for mark in _PUNCTUATION:
        deleted = has_number_with_comma or f"{mark} " in answer or f" {mark}" in answer
        text = text.replace(mark, "" if deleted else " ")
    words = (_NUMBERS.get(word, word) for word in _PERIOD.sub("", text, _MOST_PERIODS).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in _ARTICLES)


def is_unanimous(answers: Sequence[str]) -> bool:
    return len(set(map(trim, set(answers)))) == 1


def answer_scores(answers: Sequence[str]) -> dict[str, float]:
    """Score each given answer, commonest first, under the form in which it is compared.

    Where everyone agrees, the evaluator normalises nothing. Of ten answers, 1, 2, 3 and 4 or more
    votes give 0.3, 0.6, 0.9 and 1. A lone answer gives 1, where the formula would give 0.
    """
    people = len(answers)
    if people == 1:
        return {trim(answers[0]): 1.0}
    unanimous = is_unanimous(answers)
    forms: Counter[str] = Counter()
    for answer, votes in Counter(answers).items():
        forms[trim(answer) if unanimous else normalise(trim(answer))] += votes
    # Each person in turn is left out, and three votes among the rest earn the full score.
    return {
        form: (votes * min(1, (votes - 1) / 3) + (people - votes) * min(1, votes / 3)) / people
        for form, votes in forms.most_common()
    }


def commonest_answer(annotation: Annotation) -> str:
    """The answer that most people gave, or "" if the question has none."""
    return next(
        iter(answer_scores(annotation.answers) if annotation.scores is None else annotation.answers), ""
    )


def exact_scores(annotation: Annotation) -> dict[str, float] | None:
    """Score each `answer_key` of a question that is scored by exact match. None if it is by votes."""
    if annotation.scores is None:
        return {answer_key(annotation.answers[0]): 1.0} if len(annotation.answers) == 1 else None
    worst_first = sorted(zip(annotation.scores, annotation.answers, strict=True))
    return {answer_key(answer): worth for worth, answer in worst_first}


def accuracy(prediction: str | None, annotation: Annotation) -> float:
    """Score `prediction` from 0 to 1. None, which stands for a tie, scores 0."""
    if prediction is None:
        return 0.0
    if (scores := exact_scores(annotation)) is not None:
        return scores.get(answer_key(prediction), 0.0)
    answers = annotation.answers
    form = trim(prediction) if is_unanimous(answers) else normalise(trim(prediction))
    return answer_scores(answers).get(form, 0.0)


def rows_by_type(annotations: Sequence[Annotation], kind: str) -> dict[str, list[int]]:
    """Group the questions by their `answer_type` or their `question_type`, in the order of those."""
    groups = defaultdict(list)
    for row, annotation in enumerate(annotations):
        if name := getattr(annotation, kind):
            groups[name].append(row)
    return dict(sorted(groups.items()))


def score(
    predictions: Sequence[str | None], annotations: Sequence[Annotation], images: ArrayLike | None = None
) -> Metrics:
    """Compute the accuracy in percent, overall and by the annotated types.

    Its chance level is the accuracy of giving every one of those questions their commonest answer.
    """
    hits = np.array([accuracy(*pair) for pair in zip(predictions, annotations, strict=True)])
    commonest = list(map(commonest_answer, annotations))
    images = np.arange(len(hits)) if images is None else np.asarray(images)

    def metrics_of(name: str, rows: list[int]) -> Metrics:
        [(guess, _)] = Counter(answer_key(commonest[row]) for row in rows).most_common(1)
        return percent(name, hits[rows], [accuracy(guess, annotations[row]) for row in rows], images[rows])

    metrics = metrics_of("overall", list(range(len(hits))))
    metrics["questions"] = len(hits)
    metrics["scored_by_exact_match"] = sum(exact_scores(annotation) is not None for annotation in annotations)
    for kind in ("answer_type", "question_type"):
        by_type = {name: metrics_of("", rows) for name, rows in rows_by_type(annotations, kind).items()}
        for suffix in ("", "_chance", "_interval"):
            metrics[f"per_{kind}{suffix}"] = {name: own[suffix] for name, own in by_type.items()}
    return metrics
