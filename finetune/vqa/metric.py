"""The official VQA accuracy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from finetune.vqa.normalise import answer_key, normalise, trim
from finetune.vqa.questions.records import Annotation


def is_unanimous(answers: Sequence[str]) -> bool:
    return len(set(map(trim, set(answers)))) == 1


def answer_scores(answers: Sequence[str]) -> dict[str, float]:
    """What each given answer is worth, commonest first, in the form in which it is compared.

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
    """Empty for a question that has no answer."""
    return next(
        iter(answer_scores(annotation.answers) if annotation.scores is None else annotation.answers), ""
    )


def exact_scores(annotation: Annotation) -> dict[str, float] | None:
    """The worth of each `answer_key`, for a question that is scored by exact match and not by votes."""
    if annotation.scores is None:
        return {answer_key(annotation.answers[0]): 1.0} if len(annotation.answers) == 1 else None
    worst_first = sorted(zip(annotation.scores, annotation.answers, strict=True))
    return {answer_key(answer): worth for worth, answer in worst_first}


def accuracy(prediction: str, annotation: Annotation) -> float:
    if (scores := exact_scores(annotation)) is not None:
        return scores.get(answer_key(prediction), 0.0)
    answers = annotation.answers
    form = trim(prediction) if is_unanimous(answers) else normalise(trim(prediction))
    return answer_scores(answers).get(form, 0.0)


def score(results: Sequence[tuple[str, Annotation]]) -> dict[str, Any]:
    """Percentages, overall and by the annotated types."""
    accuracies = [accuracy(prediction, annotation) for prediction, annotation in results]

    def percent(values: list[float]) -> float:
        return round(100 * fmean(values), 2)

    def by(kind: str) -> dict[str, float]:
        groups = defaultdict(list)
        for value, (_, annotation) in zip(accuracies, results, strict=True):
            if name := getattr(annotation, kind):
                groups[name].append(value)
        return {name: percent(groups[name]) for name in sorted(groups)}

    return {
        "overall": percent(accuracies),
        "questions": len(results),
        "scored_by_exact_match": sum(exact_scores(annotation) is not None for _, annotation in results),
        "per_answer_type": by("answer_type"),
        "per_question_type": by("question_type"),
    }
