"""Multiple-choice questions from VCR's files, A-OKVQA's, or a table.

Only the columns named here are read. So VCR's `*_orig`, `*_sources` and `*_match_iter`, and A-OKVQA's
`direct_answers` and `rationales`, which all give the answer away, never reach a model.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune.vqa.normalise import answer_key
from pretrain.common.errors import InputError
from pretrain.corpora.columns import COLUMNS, KEY, TableOptions
from pretrain.corpora.records import whole_number
from pretrain.corpora.tables import Row, read_table
from sgparse.safe_text import without_surrogates

MAX_CHOICES = 26

_Reading = Callable[[str, Sequence[str]], int | None]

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
    "split": ("split",),
    "objects": ("objects",),
    "label": ("answer_label", "correct_choice_idx"),
    "answer": ("answer", "label"),
    "rationales": ("rationale_choices",),
    "rationale_label": ("rationale_label",),
}


@dataclass(slots=True)
class Question:
    place: str
    id: int | str
    image: str
    text: str
    answers: list[str]
    rationales: list[str]
    answer: int | None
    rationale: int | None
    has_tags: bool


def read_questions(path: Path, options: TableOptions, *, labelled: bool) -> list[Question]:
    """With `labelled`, each needs its right answer, and its right rationale if it has any."""
    questions, given, splits = list[Question](), [], set[str]()
    for row in read_table(path, _REQUIRED | _OPTIONAL, options, optional=_OPTIONAL.keys(), lists=["choices"]):
        questions.append(question := _question(row, len(questions)))
        splits.add((row.get("split") or "").lower())
        if labelled and len(splits) > 1:
            raise InputError(f"{row.place}: is of another split than the rows above; give each its own file")
        if labelled and question.rationales:
            question.rationale = _label(
                row.get("rationale_label"), question.rationales, _by_number, row.place
            )
        if labelled and "label" in row and not options.chosen.get("answer"):
            question.answer = _label(row["label"], question.answers, _by_number, row.place)
        elif labelled:
            given.append((question, row.get("answer") or ""))
    if not questions:
        raise InputError(f"{path}: holds no questions")
    reading = _reading_of(given)
    for question, cell in given:
        question.answer = _label(cell, question.answers, reading, question.place)
    return questions


def _by_text(cell: str, choices: Sequence[str]) -> int | None:
    key, *keys = (answer_key(whole_number(text)) for text in (cell, *choices))
    return choices.index(cell) if cell in choices else keys.index(key) if key in keys else None


def _by_number(cell: str, choices: Sequence[str]) -> int | None:
    return int(number[1]) if (number := re.fullmatch(r"(-?\d{1,9})(\.0*)?", cell)) else None


def _by_letter(cell: str, choices: Sequence[str]) -> int | None:
    return ord(cell.upper()) - ord("A") if re.fullmatch("[A-Za-z]", cell) else None


def _reading_of(given: Sequence[tuple[Question, str]]) -> _Reading:
    """One for the whole file: "2" may be a choice's text in one row, and only a number in the next."""
    fitting = {
        reading: sum(reading(cell, each.answers) in range(len(each.answers)) for each, cell in given)
        for reading in (_by_text, _by_number, _by_letter)
    }
    # Or one mistyped answer among counts would turn all the others into numbers of choices.
    return _by_text if 2 * fitting[_by_text] > len(given) else max(fitting, key=fitting.__getitem__)


def _label(cell: str | None, choices: list[str], reading: _Reading, place: str) -> int:
    if not cell:
        raise InputError(
            f"{place}: has no label; a file without labels can only go to `vil-finetune predict`"
        )
    if (label := reading(cell, choices)) is None:
        hint = "; numbers of choices go in a column answer_label" if cell.isdigit() else ""
        raise InputError(f"{place}: the answer {cell[:80]!r} is none of its choices{hint}")
    if not 0 <= label < len(choices):
        raise InputError(f"{place}: the label {cell} is past its {len(choices)} choices, which count from 0")
    return label


def _question(row: Row, number: int) -> Question:
    question_id = str(number) if (own_id := row.identifier("id")) is None else own_id
    if isinstance(row.raw("question"), list):
        speller = _Speller(row, str(question_id))
        text, has_tags = speller.sentence(row.raw("question")), bool(speller.objects)
        answers, rationales = (speller.sentences(row.raw(role) or []) for role in ("choices", "rationales"))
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
    return Question(row.place, question_id, row["image"], text, answers, rationales, None, None, has_tags)


def _choices(row: Row) -> list[str]:
    """An empty one before the last stays, to be refused: without it, the label would point at another."""
    choices = row.texts("choices", keep_empty=True)
    if len(row.names["choices"]) == len(choices) == 1:
        choices = [choice.strip() for choice in choices[0].split("|" if "|" in choices[0] else ";")]
    while choices and not choices[-1]:
        choices.pop()
    return choices


class _Speller:
    """VCR's lists of words and tags as text. People get names, which hold within one question."""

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
