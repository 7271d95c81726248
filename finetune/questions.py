"""Questions, annotations and results in the layouts of VQA v2 and EvalAI."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Protocol, TypeVar

from pydantic import BeforeValidator, Field

from pretrain.errors import InputError, first_few
from pretrain.files import read_json

QuestionId = int | str


def _whole_number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


AnswerText = Annotated[str, BeforeValidator(_whole_number_as_text)]


@dataclass(slots=True)
class Question:
    question_id: QuestionId
    image_id: int | str
    question: str


@dataclass(slots=True)
class _Answer:
    answer: AnswerText


@dataclass(slots=True)
class Annotation:
    question_id: QuestionId
    answers: Annotated[list[_Answer], Field(min_length=1)]
    question_type: str | None = None
    answer_type: str | None = None

    @property
    def texts(self) -> list[str]:
        return [answer.answer for answer in self.answers]


@dataclass(slots=True)
class Result:
    question_id: QuestionId
    answer: AnswerText


@dataclass
class _QuestionFile:
    questions: Annotated[list[Question], Field(min_length=1)]


@dataclass
class _AnnotationFile:
    annotations: Annotated[list[Annotation], Field(min_length=1)]


class _AboutQuestion(Protocol):
    question_id: QuestionId


Entry = TypeVar("Entry", bound=_AboutQuestion)


def _by_id(path: Path, entries: Iterable[Entry]) -> dict[QuestionId, Entry]:
    by_id: dict[QuestionId, Entry] = {}
    for number, entry in enumerate(entries):
        if by_id.setdefault(entry.question_id, entry) is not entry:
            raise InputError(f"{path}: entry {number} repeats question_id {entry.question_id!r}")
    return by_id


def _require(
    path: Path, present: Collection[QuestionId], wanted: Collection[QuestionId], source: Path
) -> None:
    if missing := [repr(question_id) for question_id in wanted if question_id not in present]:
        mixed = set(map(type, present)) != set(map(type, wanted))
        hint = " (one file has its ids in quotes, and the other does not)" if mixed else ""
        raise InputError(
            f"{path}: lacks {len(missing)} of the questions in {source}: {first_few(missing)}{hint}"
        )


def read_questions(path: Path) -> list[Question]:
    return list(_by_id(path, read_json(path, _QuestionFile).questions).values())


def read_annotated_questions(path: Path, annotations_path: Path) -> tuple[list[Question], list[Annotation]]:
    """Two lists in step with each other, joined by question id."""
    questions = read_questions(path)
    annotations = _by_id(annotations_path, read_json(annotations_path, _AnnotationFile).annotations)
    _require(annotations_path, annotations, [question.question_id for question in questions], path)
    return questions, [annotations[question.question_id] for question in questions]


def read_annotated_results(path: Path, annotations_path: Path) -> list[tuple[str, Annotation]]:
    """Each predicted answer with its annotation. As officially, both files must hold the same questions."""
    results = _by_id(path, read_json(path, list[Result]))
    annotations = _by_id(annotations_path, read_json(annotations_path, _AnnotationFile).annotations)
    _require(path, results, annotations, annotations_path)
    _require(annotations_path, annotations, results, path)
    return [(result.answer, annotations[question_id]) for question_id, result in results.items()]
