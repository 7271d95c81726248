"""Questions, annotations and results, and how their files are joined by question id."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

from finetune.vqa.questions.files import (
    Annotation,
    Question,
    QuestionId,
    Result,
    annotations_in,
    is_table,
    questions_in,
)
from pretrain.corpora.records import image_id
from pretrain.errors import InputError, first_few
from pretrain.files import read_json


class _AboutQuestion(Protocol):
    question_id: QuestionId


Entry = TypeVar("Entry", bound=_AboutQuestion)


def _by_id(path: Path, entries: Iterable[Entry]) -> dict[QuestionId, Entry]:
    by_id: dict[QuestionId, Entry] = {}
    for number, entry in enumerate(entries):
        if by_id.setdefault(entry.question_id, entry) is not entry:
            raise InputError(f"{path}: entry {number} repeats question_id {entry.question_id!r}")
    if not by_id:
        raise InputError(f"{path}: holds no entries")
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


def read_questions(path: Path, encoding: str = "utf-8") -> list[Question]:
    return list(_by_id(path, questions_in(path, encoding)).values())


def read_annotated_questions(
    path: Path, annotations_path: Path | None, encoding: str = "utf-8"
) -> tuple[list[Question], list[Annotation]]:
    """Two lists in step with each other. A table is its own annotation file."""
    questions = read_questions(path, encoding)
    if annotations_path is None and not is_table(path):
        raise InputError(f"{path}: its questions have no annotations; name their file too")
    annotations_path = annotations_path or path
    annotations = _by_id(annotations_path, annotations_in(annotations_path, encoding))
    _require(annotations_path, annotations, [question.question_id for question in questions], path)
    joined = [annotations[question.question_id] for question in questions]
    for question, annotation in zip(questions, joined, strict=True):
        theirs, ours = annotation.image_id, question.image_id
        if theirs is not None and theirs != ours and image_id(theirs) != image_id(ours):
            raise InputError(
                f"{annotations_path}: question_id {question.question_id!r} is about image {theirs},"
                f" but in {path} about {ours}; the two files do not belong together"
            )
    return questions, joined


def read_annotated_results(
    path: Path, annotations_path: Path, encoding: str = "utf-8"
) -> list[tuple[str, Annotation]]:
    """Each predicted answer with its annotation. As officially, both files must hold the same questions."""
    results = _by_id(path, read_json(path, list[Result]))
    annotations = _by_id(annotations_path, annotations_in(annotations_path, encoding))
    _require(path, results, annotations, annotations_path)
    _require(annotations_path, annotations, results, path)
    return [(result.answer, annotations[question_id]) for question_id, result in results.items()]
