"""The official VQA accuracy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from finetune.vqa.normalise import normalise, trim
from finetune.vqa.questions.files import Annotation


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


def commonest_answer(answers: Sequence[str]) -> str:
    return next(iter(answer_scores(answers)))


def accuracy(prediction: str, answers: Sequence[str]) -> float:
    form = trim(prediction) if is_unanimous(answers) else normalise(trim(prediction))
    return answer_scores(answers).get(form, 0.0)


def score(results: Sequence[tuple[str, Annotation]]) -> dict[str, Any]:
    """Percentages, overall and by the annotated types."""
    accuracies = [accuracy(prediction, annotation.answers) for prediction, annotation in results]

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
        "scored_by_exact_match": sum(len(annotation.answers) == 1 for _, annotation in results),
        "per_answer_type": by("answer_type"),
        "per_question_type": by("question_type"),
    }
