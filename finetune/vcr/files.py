"""The reader of multiple-choice questions: VCR's files, A-OKVQA's, or a table.

Only the columns named here are read. So VCR's `*_orig`, `*_sources` and `*_match_iter`, and A-OKVQA's
`direct_answers` and `rationales`, which all give the answer away, never reach a model.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune.data import Example
from finetune.vqa.metric import answer_key
from pretrain.common.errors import InputError
from pretrain.common.migrations import is_legacy_run, refuse
from pretrain.corpora.records import whole_number
from pretrain.corpora.rows import COLUMNS, KEY, Row, TableOptions
from pretrain.corpora.tables import read_table
from sgparse.safe_text import without_surrogates

MAX_CHOICES = 26

_LabelParser = Callable[[str, Sequence[str]], int | None]
"""From a cell and the choices to the number of the right one."""

# Given to men and women alike, and each one word piece for BERT.
NAMES = """
    Alex Bailey Blair Cameron Casey Dakota Drew Frankie Harley Jackie Jamie Jesse Jordan Kelly Kendall Leslie
    Morgan Pat Payton Quinn Riley Robin Sam Shannon Sidney Taylor Terry Tracy
""".split()  # noqa: SIM905

_REQUIRED = {
    "image": COLUMNS["image"],
    "question": COLUMNS["question"],
    "choices": ("answer_choices", "choices", "choice", "options", "option"),
}
_OPTIONAL = {
    "id": ("annot_id", "question_id", "id", KEY),
    "split": COLUMNS["split"],
    "objects": ("objects",),
    "label": ("answer_label", "correct_choice_idx"),
    "answer": ("answer", "label"),
    "rationales": ("rationale_choices",),
    "rationale_label": ("rationale_label",),
}


@dataclass(slots=True, kw_only=True)
class Question(Example):
    """A question with its choices, and the numbers of the right ones."""

    id: int | str
    answers: list[str]
    rationales: list[str]
    has_tags: bool
    answer: int | None = None
    rationale: int | None = None


def read_questions(path: Path, options: TableOptions, *, labelled: bool) -> list[Question]:
    """Read a file's questions, and with `labelled` their right answers and rationales."""
    questions, cells, first_columns = list[Question](), [], set[int]()
    for row in read_table(path, _REQUIRED | _OPTIONAL, options, optional=_OPTIONAL.keys(), lists=["choices"]):
        questions.append(question := _question(row, len(questions)))
        if not options.chosen.get("choices"):
            _check_choice_columns(row, first_columns)
        if labelled and question.rationales:
            question.rationale = _label(question, row.get("rationale_label"), question.rationales, _by_number)
        if labelled and "label" in row and not options.chosen.get("answer"):
            question.answer = _label(question, row["label"], question.answers, _by_number)
        elif labelled:
            cells.append((question, row.get("answer") or ""))
    if not questions:
        raise InputError(f"{path}: holds no questions")

    parser = _best_parser([(question, cell) for question, cell in cells if cell])
    for question, cell in cells:
        question.answer = _label(question, cell, question.answers, parser)
    if parser is _by_number and first_columns == {1} and all(question.answer != 0 for question, _ in cells):
        refuse(
            f"{path}: its columns of choices count from 1, and no answer is 0, so the answers may count"
            " from 1 too; give letters or texts, or numbers from 0 in a column answer_label"
        )
    return questions


def _by_text(cell: str, choices: Sequence[str]) -> int | None:
    key, *keys = (answer_key(whole_number(text)) for text in (cell, *choices))
    return choices.index(cell) if cell in choices else keys.index(key) if key in keys else None


def _by_number(cell: str, choices: Sequence[str]) -> int | None:
    return int(number[1]) if (number := re.fullmatch(r"(-?\d{1,9})(\.0*)?", cell)) else None


def _by_letter(cell: str, choices: Sequence[str]) -> int | None:
    return ord(cell.upper()) - ord("A") if re.fullmatch("[A-Za-z]", cell) else None


def _best_parser(cells: Sequence[tuple[Question, str]]) -> _LabelParser:
    """Choose one parser for the file: "2" may be a choice's text in one row, and a number in the next."""
    fitting = {
        parser: sum(parser(cell, each.answers) in range(len(each.answers)) for each, cell in cells)
        for parser in (_by_text, _by_number, _by_letter)
    }
    # Or one mistyped answer among counts would turn all the others into numbers of choices.
    return _by_text if 2 * fitting[_by_text] > len(cells) else max(fitting, key=fitting.__getitem__)


def _label(question: Question, cell: str | None, choices: list[str], parser: _LabelParser) -> int | None:
    """Return the number of the right choice, or else note in `question` why there is none."""
    if not cell:
        error = "has no label; without labels, only `vil-finetune predict` takes it"
    elif (label := parser(cell, choices)) is None:
        hint = "; numbers of choices go in a column answer_label" if cell.isdigit() else ""
        error = f"the answer {cell[:80]!r} is none of its choices{hint}"
    elif 0 <= label < len(choices):
        return label
    else:
        error = f"the label {cell} is past its {len(choices)} choices, which count from 0"
    question.label_error = f"{question.place}: {error}"
    return None


def _question(row: Row, number: int) -> Question:
    question_id = str(number) if (own_id := row.identifier("id")) is None else own_id
    if isinstance(row.raw("question"), list):
        namer = _TagNamer(row, str(question_id))
        text, has_tags = namer.sentence(row.raw("question")), bool(namer.objects)
        answers, rationales = (namer.sentences(row.raw(role) or []) for role in ("choices", "rationales"))
    else:
        text, answers, rationales, has_tags = row["question"], _choices(row), row.texts("rationales"), False
    if not row["image"] or not text:
        raise InputError(f"{row.place}: has no {'image' if text else 'question'}")
    for choices in (answers, *filter(None, [rationales])):
        if not 2 <= len(choices) <= MAX_CHOICES or not all(choices):
            raise InputError(
                f"{row.place}: needs from 2 to {MAX_CHOICES} choices, none of them empty:"
                " as a list, with | between them, or in the columns choice_1, choice_2 and so on"
            )
        if len(set(choices)) < 2:
            refuse(f"{row.place}: its choices are all the same, so there is nothing to choose among")
    return Question(
        image=row["image"],
        text=text,
        split=row.split,
        place=row.place,
        id=question_id,
        answers=answers,
        rationales=rationales,
        has_tags=has_tags,
    )


def _check_choice_columns(row: Row, first_columns: set[int]) -> None:
    """Refuse a gap among choice_1, choice_2 and so on, which would shift the label to another choice."""
    numbers = [int(re.findall(r"\d+", f"0 {name}")[-1]) for name in row.names["choices"]]  # `choice` is 0
    if len(numbers) < 2:
        return
    first_columns.add(min(numbers[0], 1))
    start = min(first_columns)
    if len(first_columns) > 1 or numbers != list(range(start, start + len(numbers))):
        refuse(
            f"{row.place}: has the choices {', '.join(row.names['choices'])[:200]}; their numbers must start"
            " at 0 or at 1, alike in every row, and have no gap"
        )


def _choices(row: Row) -> list[str]:
    """The row's choices. An empty one before the last stays, to be refused, or the label would shift."""
    names, choices = row.names["choices"], row.texts("choices", keep_empty=True)
    if len(names) > 1 and not is_legacy_run():  # a cell such as "[1, 2]" is then one choice, and no list
        choices = [Row(row.place, row.cells, {"choice": [name]})["choice"] for name in names]
    elif len(names) == len(choices) == 1:
        choices = [choice.strip() for choice in choices[0].split("|" if "|" in choices[0] else ";")]
    while choices and not choices[-1]:
        choices.pop()
    return choices


class _TagNamer:
    """Turns VCR's lists of words and tags into text. People get names, which hold within one question."""

    def __init__(self, row: Row, question_id: str) -> None:
        self.place, self.objects = row.place, row.texts("objects")
        first = zlib.crc32(question_id.encode())
        for turn, number in enumerate(n for n, name in enumerate(self.objects) if name == "person"):
            self.objects[number] = NAMES[(first + turn) % len(NAMES)]

    def sentences(self, sentences: object) -> list[str]:
        return list(map(self.sentence, self._list(sentences)))

    def sentence(self, items: object) -> str:
        words = (
            " and ".join(map(self._name, item)) if isinstance(item, list) else str(item)
            for item in self._list(items)
        )
        return without_surrogates(" ".join(words).strip())

    def _list(self, value: object) -> list[object]:
        if not isinstance(value, list):
            raise InputError(f"{self.place}: its question is a list of words, so each choice must be one too")
        return value

    def _name(self, tag: object) -> str:
        if type(tag) is not int or not 0 <= tag < len(self.objects):
            raise InputError(
                f"{self.place}: the tag {str(tag)[:20]} is past its {len(self.objects)} objects,"
                " which count from 0"
            )
        return self.objects[tag]
