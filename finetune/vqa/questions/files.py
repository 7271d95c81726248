"""Questions, annotations and results from rows. The layouts differ only in their keys and their answers."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from finetune.vqa.questions.records import Annotation, Question, QuestionId, Result
from finetune.vqa.questions.rows import is_document, rows_of
from pretrain.common.errors import InputError, first_few
from pretrain.corpora.columns import COLUMNS, KEY, TableOptions, columns_for
from pretrain.corpora.rows import MissingColumns, Roles, Row
from sgparse.safe_text import without_surrogates
from sgparse.tables import plain

log = logging.getLogger(__name__)

_COLUMNS = columns_for(
    "image",
    "answer",
    "question",
    "split",
    question_id=(*COLUMNS["question_id"], KEY),
    scores=("label",),  # LXMERT's
    # Where `predict` has written the first, the second holds the true answer.
    prediction=("predicted_answer", "answer"),
    question_type=("question_type",),
    answer_type=("answer_type",),
)
_ABOUT_ANSWERS = ("answer", "scores", "question_type", "answer_type")


def is_table(path: Path, options: TableOptions) -> bool:
    return not is_document(path, Roles(columns_for("image", "question"), options))


def questions_in(
    path: Path, options: TableOptions, *, with_answers: bool
) -> tuple[list[Question], list[Annotation]]:
    """The questions, and their annotations if those are wanted and the file has any."""
    file = _File(path, options, ("image", "question"), (*_ABOUT_ANSWERS, "split") if with_answers else ())
    questions, annotations, unanswered, splits = [], [], None, set()
    for question_id, row in file:
        _filled(row, "question")
        splits.add(str(row.raw("split") or "").lower())
        questions.append(Question(question_id, _filled(row, "image"), file.text(row, "question") or ""))
        if "answer" in row or isinstance(row.raw("scores"), dict):
            annotations.append(file.annotation(question_id, row))
        else:
            unanswered = unanswered or row.place
    if annotations and unanswered:
        raise InputError(f"{unanswered}: has no answer, though other questions have")
    if len(splits := splits - {""}) > 1:
        log.warning(f"{path}: its splits {first_few(sorted(splits))} are used as one; give each its own file")
    return questions, annotations


def annotations_in(path: Path, options: TableOptions) -> list[Annotation]:
    def read(role: str) -> list[Annotation]:
        file = _File(path, options, (role,), ("image", *_ABOUT_ANSWERS))
        return [file.annotation(question_id, row) for question_id, row in file]

    try:
        return read("answer")
    except MissingColumns:
        with suppress(MissingColumns):
            return read("scores")
        raise


def results_in(path: Path) -> list[Result]:
    file = _File(path, TableOptions(), ("question_id", "prediction"), ())
    return [Result(question_id, row["prediction"]) for question_id, row in file]


class _File:
    """The rows of one file, each with its question's id. Without ids, they are numbered from 1."""

    def __init__(
        self, path: Path, options: TableOptions, required: tuple[str, ...], optional: tuple[str, ...]
    ) -> None:
        columns = {role: _COLUMNS[role] for role in (*required, *optional, "question_id")}
        if "image" in optional:  # the column that was chosen for the questions need not be here
            options = replace(options, chosen={**options.chosen, "image": ()})
        self._path, self._roles = path, Roles(columns, options, columns.keys() - required, ["answer"])
        self._is_document = is_document(path, self._roles)
        if self._is_document and "answer" in columns:  # the people's answers, before a summary of them
            columns["answer"] = ("answers", *columns["answer"])
            self._roles = Roles(columns, options, columns.keys() - required, ["answer"])

    def __iter__(self) -> Iterator[tuple[QuestionId, Row]]:
        has_ids = None
        for number, row in enumerate(rows_of(self._path, self._roles), 1):
            if has_ids not in (None, has_ids := "question_id" in row):
                raise InputError(f"{row.place}: give every question a question_id, or none")
            yield _filled(row, "question_id") if has_ids else number, row

    def text(self, row: Row, role: str) -> str | None:
        """A document's text keeps its outer spaces, which the fingerprints of stored runs include."""
        if self._is_document and isinstance(raw := row.raw(role), str | None):
            return raw and without_surrogates(raw)
        return row.get(role)

    def annotation(self, question_id: QuestionId, row: Row) -> Annotation:
        answers, scores = (self._answers(row), None) if "answer" in row else _scored_answers(row)
        types = self.text(row, "question_type"), self.text(row, "answer_type")
        return Annotation(question_id, answers, *types, row.identifier("image"), scores)

    def _answers(self, row: Row) -> list[str]:
        names = row.names["answer"]
        if len(names) > 1 and not self._roles.options.chosen.get("answer"):
            if repeated := [name for name in names if f"{name}.1" in names]:
                raise InputError(f"{self._path}: two columns are named {repeated[0]}")
            # Beside a plain `answer`, the numbered ones are the choices and not people's answers.
            names = [name for name in names if plain(name).isalpha()] or names
        cells = {name: row.cells[name] for name in names}
        for name, cell in cells.items():
            if isinstance(cell, list):
                if cell and len(names) == 1 and _is_plain_text(cell):
                    return cell
                cells[name] = [item.get("answer", item) if isinstance(item, dict) else item for item in cell]
            elif isinstance(cell, str) and cell.startswith("[{"):
                raise InputError(f"{row.place}: {name} holds records as text; save the table as JSON Lines")
        if not any(answers := Row(row.place, cells, {"answer": names}).texts("answer")):
            raise InputError(f"{row.place}: the answer is empty")
        return answers


def _is_plain_text(items: list[Any]) -> bool:
    """A quick way past the checks, for millions of answers."""
    return set(map(type, items)) == {str} and "".join(items).isascii()


def _scored_answers(row: Row) -> tuple[list[str], list[float]]:
    """LXMERT's `label`, best first. It is empty where no answer was in LXMERT's list."""
    label = row.raw("scores")
    if not isinstance(label, dict) or not all(
        isinstance(score, int | float | Decimal) and 0 <= score <= 1 for score in label.values()
    ):
        raise InputError(
            f"{row.place}: label must give each answer a score from 0 to 1;"
            " if it is the answer itself, say so with --answer_column (in a recipe, data.answer_column)"
        )
    answers = sorted(label, key=label.__getitem__, reverse=True)
    return list(map(without_surrogates, answers)), [float(label[answer]) for answer in answers]


def _filled(row: Row, role: str) -> int | str:
    if (value := row.identifier(role)) is None:
        raise InputError(f"{row.place}: the {role} is empty")
    return value
