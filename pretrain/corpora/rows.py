"""The rows of a user's table: the names that its columns go by, and which cell plays which role."""

import argparse
import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from pretrain.common.errors import InputError, first_few
from pretrain.common.migrations import is_legacy_run
from pretrain.corpora.records import whole_number, without_secrets
from pretrain.corpora.splits import split_of_cell
from sgparse.safe_text import without_surrogates
from sgparse.tables import CAPTION_COLUMNS, find_column, plain

Columns = Mapping[str, Sequence[str]]
"""For each role, such as "image", the names that its column may have, the best first."""

KEY = "(object key)"
"""The column that holds each row's key, in a JSON object of rows."""

COLUMNS: Columns = {
    # A plain `id` is left out, as it may be a question's or a renumbering.
    "image": (
        *("file_name", "file", "file_path", "image_path", "image_file", "image_name", "image", "img", "path"),
        *("photo", "picture", "img_fn", "image_id", "img_id", "img_path", "img_name", "url", "image_url"),
    ),
    "caption": (*CAPTION_COLUMNS, "title", "sentences", "caption_str", "comment"),
    "question": ("question", "sent", "text"),  # LXMERT's, and LLaVA's
    "answer": ("answer", "answers"),
    "question_id": ("question_id",),
    "split": ("split", "data_split", "dataset_split", "split_name", "set", "subset", "partition", "phase"),
}

_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
# As pandas writes a list into a CSV's cell, or NumPy's array, which has no commas. `[1]` is a footnote.
_ITEM = re.compile(rf"{_STRING.pattern}|-?\d[\d.]*+(?=\s*+[,\]])|None|nan")
_LIST = re.compile(rf"(?!\[[^'\",]+\])\[\s*+(?:(?:{_ITEM.pattern})\s*+,?\s*+)*+\]")
_HEADERS_KEPT = 256


def columns_for(*roles: str, **others: Sequence[str]) -> Columns:
    """The usual names of `roles`, and those given for other roles."""
    return {role: COLUMNS[role] for role in roles} | others


@dataclass(frozen=True)
class TableOptions:
    """The user's settings for reading a table: its encoding and its columns."""

    encoding: str = "utf-8"
    chosen: Columns = field(default_factory=dict)
    """For each role that has a flag, the columns which it named, if any."""

    @classmethod
    def of(cls, settings: object) -> Self:
        """The options in parsed flags or a recipe's `data`: its `encoding`, and each `<role>_column`."""
        chosen = {
            key.removesuffix("_column"): [value] if value and isinstance(value, str) else list(value or [])
            for key, value in vars(settings).items()
            if key.endswith("_column")
        }
        return cls(getattr(settings, "encoding", cls.encoding), chosen)


def add_table_flags(parser: argparse._ActionsContainer, *roles: str) -> None:
    """Add `--encoding`, and `--<role>_column` for each role."""
    parser.add_argument("--encoding", default="utf-8", metavar="NAME", help="of the text files")
    for role in roles:
        # Gathered when repeated: the reader takes them all, or refuses more than one.
        gathered: dict[str, Any] = {"action": "append", "metavar": "NAME"}
        parser.add_argument(f"--{role}_column", **gathered, help=f"a table's column for the {role}")


def _numbered_columns(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The positions of the best of `names` and of its numbered forms, `name_1`, `name_2`..., in order."""
    plain_header = list(map(plain, header))
    for name in names:
        matches = enumerate(map(re.compile(rf"{plain(name)}(\d{{0,9}})").fullmatch, plain_header))
        if numbers := {position: int(match[1] or 0) for position, match in matches if match}:
            return sorted(numbers, key=numbers.__getitem__)
    return []


class MissingColumns(InputError):
    """Raised for a file that lacks the wanted columns, though it may be something other than a table."""


@dataclass(slots=True)
class Row:
    """One row. `row["image"]` is the text in the column that has that role."""

    place: str
    """The file and the line or entry, for messages."""
    cells: dict[str, Any]
    """The whole row, by the header's names, with the types that the file gives it."""
    names: dict[str, list[str]]
    """For each role that the table has, its columns."""
    is_short: bool = False
    """Whether a delimited line ends before the cell of a required role."""

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def __getitem__(self, role: str) -> str:
        return self._text(self.names[role][0], self.raw(role))

    def get(self, role: str) -> str | None:
        return self[role] if role in self.names else None

    @property
    def split(self) -> str:
        """The row's split in lower case; empty if the table has no column with the role "split"."""
        if "split" not in self or (is_legacy_run() and plain(self.names["split"][0]) != "split"):
            return ""
        return split_of_cell(self.names["split"][0], self["split"])

    def raw(self, role: str) -> Any:
        """The cell as the file has it: `5` is a number in JSON, and text in a CSV."""
        return self.cells[self.names[role][0]] if role in self else None

    def identifier(self, role: str) -> int | str | None:
        """The cell as an id; None if it is empty. A number stays one, also as pandas' `7.0`."""
        if type(raw := self.raw(role)) is int:
            return raw
        text = self.get(role) or ""
        is_number = not isinstance(raw, str) and whole_number(text).isdecimal()
        return int(whole_number(text)) if is_number else text or None

    def is_list(self, role: str) -> bool:
        return _items(raw := self.raw(role)) != [raw]

    def texts(self, role: str, *, keep_empty: bool = False) -> list[str]:
        """List the role's texts: a list's items, and the cells of several columns that are not empty."""
        names = self.names.get(role, [])
        texts = [self._text(name, item) for name in names for item in _items(self.cells[name])]
        return list(filter(None, texts)) if len(names) > 1 and not keep_empty else texts

    def _text(self, name: str, value: object) -> str:
        if isinstance(value, str):
            return without_surrogates(value.strip())
        if isinstance(value, dict | list | bytes):
            raise InputError(f"{self.place}: {name} must be text or a number")
        if isinstance(value, bool):
            return json.dumps(value)
        return "" if value is None or value != value else str(value)  # NaN is pandas' empty cell


def _items(value: Any) -> list[Any]:
    if isinstance(value, str) and _LIST.fullmatch(value):
        with suppress(ValueError):
            return json.loads(value)
        with suppress(SyntaxError, ValueError):
            return [None if item == "nan" else ast.literal_eval(item) for item in _ITEM.findall(value)]
    return value if isinstance(value, list) else [value]


class Roles:
    """Matches the roles that a reader wants, such as "image", to a table's columns."""

    def __init__(
        self,
        columns: Columns,
        options: TableOptions,
        optional: Collection[str] = (),
        lists: Collection[str] = (),
    ) -> None:
        self.options, self.lists = options, lists
        self.columns = {role: options.chosen.get(role) or names for role, names in columns.items()}
        self.required = [role for role in columns if role not in optional or options.chosen.get(role)]
        self._known: dict[tuple[str, ...], dict[str, list[str]]] = {}
        for role in columns.keys() - lists:
            if len(chosen := dict.fromkeys(options.chosen.get(role, ()))) > 1:
                raise InputError(f"--{role}_column takes one column here, not {' and '.join(chosen)}")

    def names_in(self, header: Sequence[str]) -> dict[str, list[str]]:
        """The columns of each role that `header` has."""
        if (key := tuple(header)) not in self._known:
            if len(self._known) == _HEADERS_KEPT:
                self._known.clear()
            positions = {role: self._positions(header, role) for role in self.columns}
            self._known[key] = {role: [header[at] for at in some] for role, some in positions.items() if some}
        return self._known[key]

    def missing_in(self, header: Sequence[str]) -> list[str]:
        names = self.names_in(header)
        return [role for role in self.required if role not in names]

    def fit(self, header: Sequence[str]) -> bool:
        return bool(self.names_in(header)) and not self.missing_in(header)

    def columns_in(self, header: Sequence[str]) -> list[str]:
        """A column for each role that `header` has; none unless it has all that are required."""
        return [*{names[0] for names in self.names_in(header).values()}] if self.fit(header) else []

    def row(self, place: str, cells: object) -> Row:
        if not isinstance(cells, dict):
            raise InputError(f"{place}: is not a JSON object")
        if self.missing_in(header := tuple(cells)):
            raise self.refusal(f"{place}: has no key for", header)
        return Row(place, cells, self.names_in(header))

    def refusal(self, start: str, header: Sequence[str]) -> MissingColumns:
        missing = self.missing_in(header)
        wanted = (
            f"the {role} ({', '.join(name for name in self.columns[role] if name != KEY)})"
            for role in missing
        )
        message = f"{start} {' and '.join(wanted)}"
        if len(header) > 1:
            message += f"; it has {first_few([without_secrets(name)[:30] for name in header], 12)}"
        if flags := [f"{role}_column" for role in missing if role in self.options.chosen]:
            message += f"; name yours with --{' and --'.join(flags)} (in a recipe, data.{flags[0]})"
        return MissingColumns(message)

    def _positions(self, header: Sequence[str], role: str) -> list[int]:
        if chosen := self.options.chosen.get(role):
            found = [find_column(header, [name]) for name in chosen]
        elif role in self.lists:
            return _numbered_columns(header, self.columns[role])
        else:
            found = [find_column(header, self.columns[role])]
        return [] if None in found else [at for at in dict.fromkeys(found) if at is not None]
