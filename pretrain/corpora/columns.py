"""The names that a table's columns go by in every command, and the flags that choose others."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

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


def columns_for(*roles: str, **others: Sequence[str]) -> Columns:
    """The usual names of `roles`, and those given for other roles."""
    return {role: COLUMNS[role] for role in roles} | others


@dataclass(frozen=True)
class TableOptions:
    """What the user said about a table."""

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


def positions_of(header: Sequence[str], names: Sequence[str], *, numbered: bool) -> list[int]:
    """The column that has the best of `names`. With `numbered`, also `name_1`, `name_2`..., in order."""
    if not numbered:
        return [] if (position := find_column(header, names)) is None else [position]
    plain_header = list(map(plain, header))
    for name in names:
        matches = enumerate(map(re.compile(rf"{plain(name)}(\d{{0,9}})").fullmatch, plain_header))
        if numbers := {position: int(match[1] or 0) for position, match in matches if match}:
            return sorted(numbers, key=numbers.__getitem__)
    return []
