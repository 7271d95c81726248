"""The layouts of question and annotation files: VQA v1 and v2, VQA-CP's bare lists, and users' tables."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from pretrain.corpora.columns import COLUMNS
from pretrain.corpora.tables import read_table
from pretrain.errors import InputError
from pretrain.files import parse_json, read_plain_or_gzipped, validating
from sgparse.safe_text import without_surrogates

T = TypeVar("T")
QuestionId = int | str

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
_COLUMNS = {
    "image": COLUMNS["image"],
    "question": ("question",),
    "answer": ("answer",),
    "question_id": ("question_id",),
    "question_type": ("question_type",),
    "answer_type": ("answer_type",),
}


def _whole_number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


@dataclass(slots=True)
class Question:
    question_id: QuestionId
    image_id: int | str
    question: Annotated[str, AfterValidator(without_surrogates)]


@dataclass(slots=True)
class Annotation:
    question_id: QuestionId
    answers: Annotated[list[str], Field(min_length=1)]
    question_type: str | None = None
    answer_type: str | None = None
    image_id: int | str | None = None


@dataclass(slots=True)
class Result:
    question_id: QuestionId
    answer: Annotated[str, BeforeValidator(_whole_number_as_text)]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def questions_in(path: Path, encoding: str) -> list[Question]:
    if not is_table(path):
        return _entries(path, "questions", Question)
    rows = _rows(path, encoding, required=("image", "question"))
    return [Question(question_id, row["image"], row["question"]) for question_id, row in rows]


def annotations_in(path: Path, encoding: str) -> list[Annotation]:
    if not is_table(path):
        return _entries(path, "annotations", Annotation)
    return [
        Annotation(question_id, [row["answer"]], row.get("question_type"), row.get("answer_type"))
        for question_id, row in _rows(path, encoding, required=("answer",))
    ]


def _rows(
    path: Path, encoding: str, required: tuple[str, ...]
) -> Iterator[tuple[QuestionId, dict[str, str]]]:
    """Without a `question_id` column, the questions are numbered from 1."""
    rows = read_table(path, _COLUMNS, encoding, optional=_COLUMNS.keys() - required)
    for number, cells in enumerate(rows, 1):
        row = {column: cells[column] for column in cells.names}
        for column in (*required, "question_id"):
            if row.get(column) == "":
                raise InputError(f"{cells.place}: the {column} is empty")
        yield row.get("question_id", number), row


def _answer_as_text(entry: dict[str, Any]) -> Any:
    """VQA v2 has 4.4 million answer records. As shared strings they take a tenth of the memory."""
    answer = entry.get("answer")
    if type(answer) in (str, int) and "question" not in entry and "question_id" not in entry:
        return sys.intern(str(answer))
    return entry


def load_json(path: Path) -> Any:
    return parse_json(path, read_plain_or_gzipped(path), _answer_as_text)


def _entries(path: Path, key: str, entry_type: type[T]) -> list[T]:
    content = load_json(path)
    entries = content.get(key) if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise InputError(f"{path}: holds no list of {key}")
    if entries and isinstance(entries[0], dict) and "qas" in entries[0]:
        raise InputError(f"{path}: holds Visual Genome's questions; give it as --data.visual_genome")
    with validating(f"{path}: {key}"):
        return TypeAdapter(list[entry_type]).validate_python(entries)  # type: ignore[valid-type]
