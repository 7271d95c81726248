"""The reader of VQA's questions, annotations and results. The layouts differ only in keys and answers."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from finetune.data import Example
from finetune.vqa.metric import Annotation
from pretrain.common.errors import InputError
from pretrain.corpora.rows import COLUMNS, KEY, MissingColumns, Roles, Row, TableOptions, columns_for
from pretrain.corpora.tables import is_json, is_json_lines, is_parquet, rows_with
from pretrain.corpora.text import head_of, read_document
from sgparse.safe_text import without_surrogates
from sgparse.tables import plain

ANSWER_ROLES = ("answer", "scores", "question_type", "answer_type")

_COLUMNS = columns_for(
    "image",
    "answer",
    "question",
    "split",
    question_id=(*COLUMNS["question_id"], KEY),
    scores=("label",),  # LXMERT's
    # `predict` puts one more `predicted_` before the name for as long as the table has it already.
    prediction=[f"{'predicted_' * count}answer" for count in reversed(range(8))],
    question_type=("question_type",),
    answer_type=("answer_type",),
)
_LAYOUTS = (
    "The layouts that are read: VQA v1 and v2, VQA-CP, OK-VQA, VizWiz, GQA, TextVQA, LXMERT, ALBEF, a JSON"
    " list of rows, and tables in CSV, TSV, JSON Lines or Parquet"
)
_ANSWER_KEYS = frozenset({"answer", "answer_confidence", "answer_id", "raw_answer"})
_GQA_PROGRAM_KEYS = ("semantic", "annotations", "entailed", "equivalent", "groups")


@dataclass(slots=True, kw_only=True)
class Question(Example):
    """An entry of any of the three kinds of file. Its image and text are empty where the file has none."""

    id: int | str
    """Of the type that the file gives it. Without ids, questions are numbered from 1."""
    annotation: Annotation | None = None
    prediction: str = ""


class QuestionFile:
    """A table or a JSON document, read for some roles. `question_id` and `split` are always optional."""

    def __init__(
        self, path: Path, options: TableOptions, required: tuple[str, ...], optional: tuple[str, ...] = ()
    ) -> None:
        columns = {role: _COLUMNS[role] for role in (*required, *optional, "question_id", "split")}
        # A column that was chosen for the questions need not be in their annotations or results.
        shared = {"image", "question", "question_id"} if "prediction" in required else {"image", "question"}
        for role in shared.intersection(columns).difference(required):
            columns[role] = (*options.chosen.get(role, ()), *columns[role])
            options = replace(options, chosen={**options.chosen, role: ()})
        self.path, self._required = path, required
        self._roles = Roles(columns, options, columns.keys() - required, ["answer"])
        self.is_document = _is_document(path, self._roles)
        if self.is_document and "answer" in columns:  # the people's answers, before a summary of them
            columns["answer"] = ("answers", *columns["answer"])
            self._roles = Roles(columns, options, columns.keys() - required, ["answer"])
        self.columns: dict[str, list[str]] = {}
        """For each role, the columns of the latest row that was read."""

    def __iter__(self) -> Iterator[Question]:
        for number, row in enumerate(self._rows(), 1):
            if number > 1 and ("question_id" in row) != ("question_id" in self.columns):
                raise InputError(f"{row.place}: give every question a question_id, or none")
            self.columns = row.names
            for role in ("image", "question", "question_id"):
                if role in (*self._required, "question_id") and role in row and row.identifier(role) is None:
                    raise InputError(f"{row.place}: the {role} is empty")
            image, question_id = row.identifier("image"), row.identifier("question_id")
            question = Question(
                image="" if image is None else image,
                text=self._text(row, "question") or "",
                split=row.split,
                id=number if question_id is None else question_id,
                annotation=self._annotation(row),
                prediction=row.get("prediction") or "",
            )
            if not question.annotation:
                lack = (
                    "the answer is empty" if "answer" in row else "has no answer, though other questions have"
                )
                question.label_error = f"{row.place}: {lack}"
            yield question

    def _rows(self) -> Iterator[Row]:
        try:
            if self.is_document and (entries := _entries(self.path, self._roles)) is not None:
                for place, entry in entries:
                    if isinstance(entry, dict) and "qas" in entry:
                        raise InputError(
                            f"{self.path}: holds Visual Genome's questions; give it as --data.visual_genome"
                        )
                    yield self._roles.row(f"{self.path}: {place}", entry)
            else:
                yield from rows_with(self.path, self._roles)
        except MissingColumns as error:
            raise MissingColumns(f"{error}. {_LAYOUTS}") from error

    def _text(self, row: Row, role: str) -> str | None:
        """A role's text. A document's keeps its outer spaces, which stored runs' fingerprints include."""
        if self.is_document and isinstance(raw := row.raw(role), str | None):
            return raw and without_surrogates(raw)
        return row.get(role)

    def _annotation(self, row: Row) -> Annotation | None:
        types = self._text(row, "question_type"), self._text(row, "answer_type")
        if "answer" in row:
            return Annotation(answers, *types) if (answers := self._answers(row)) else None
        if isinstance(row.raw("scores"), dict) or "scores" in self._required:
            answers, scores = _scored_answers(row)
            return Annotation(answers, *types, scores)
        return None

    def _answers(self, row: Row) -> list[str]:
        names = row.names["answer"]
        if len(names) > 1 and not self._roles.options.chosen.get("answer"):
            if repeated := [name for name in names if f"{name}.1" in names]:
                raise InputError(f"{self.path}: two columns are named {repeated[0]}")
            # Beside a plain `answer`, the numbered ones are the choices and not people's answers.
            names = [name for name in names if plain(name).isalpha()] or names
        cells = {name: row.cells[name] for name in names}
        for name, cell in cells.items():
            if isinstance(cell, list):
                # A quick way past the checks, for millions of answers.
                if len(names) == 1 and set(map(type, cell)) == {str} and "".join(cell).isascii():
                    return cell
                cells[name] = [item.get("answer", item) if isinstance(item, dict) else item for item in cell]
            elif isinstance(cell, str) and cell.startswith("[{"):
                raise InputError(f"{row.place}: {name} holds records as text; save the table as JSON Lines")
        answers = Row(row.place, cells, {"answer": names}).texts("answer")
        return answers if any(answers) else []


def _scored_answers(row: Row) -> tuple[list[str], list[float]]:
    """Read LXMERT's `label`, best first. It is empty where no answer was in LXMERT's list."""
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


def _is_document(path: Path, roles: Roles) -> bool:
    """Whether the file is one JSON value that holds all the rows."""
    if is_parquet(path) or not is_json(head := head_of(path, roles.options.encoding)):
        return False
    return head.lstrip().startswith("[") or not is_json_lines(path, roles)


def _entries(path: Path, roles: Roles) -> Iterator[tuple[str, Any]] | None:
    """Parse a document at once: streaming takes several times as long, and a run's GPUs wait for it."""

    def fits(entry: object, *further_keys: str) -> bool:
        return isinstance(entry, dict) and roles.fit([*entry, *further_keys])

    content = read_document(path, roles.options.encoding, object_hook=_compact, parse_float=Decimal)
    values = content if isinstance(content, dict) else {"": content}
    lists = {name: value for name, value in values.items() if isinstance(value, list)}
    names = [name for name, rows in lists.items() if not name or (rows and fits(rows[0]))]
    if len(names) == 1:
        return ((f"{names[0]}[{number}]", entry) for number, entry in enumerate(lists[names[0]]))
    if values and all(fits(value, KEY) for value in values.values()):
        return ((name, entry | {KEY: name}) for name, entry in values.items())
    return None


def _compact(entry: dict[str, Any]) -> Any:
    """Save memory: VQA v2's 4.4 million answers take a tenth as shared strings, and GQA's programs go."""
    if isinstance(answer := entry.get("answer"), str) and entry.keys() <= _ANSWER_KEYS:
        return sys.intern(answer)
    if "imageId" in entry:
        return {key: value for key, value in entry.items() if key not in _GQA_PROGRAM_KEYS}
    return entry
