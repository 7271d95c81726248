"""The rows of a file of questions, annotations or results: a table's, or the entries of a JSON document."""

import sys
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError
from pretrain.corpora.columns import KEY
from pretrain.corpora.rows import MissingColumns, Roles, Row
from pretrain.corpora.tables import is_json, is_json_lines, is_parquet, rows_with
from pretrain.corpora.text import head_of, read_document

_LAYOUTS = (
    "The layouts that are read: VQA v1 and v2, VQA-CP, OK-VQA, VizWiz, GQA, TextVQA, LXMERT, ALBEF, a JSON"
    " list of rows, and tables in CSV, TSV, JSON Lines or Parquet"
)
_ANSWER_KEYS = frozenset({"answer", "answer_confidence", "answer_id", "raw_answer"})
_GQA_PROGRAM_KEYS = ("semantic", "annotations", "entailed", "equivalent", "groups")


def is_document(path: Path, roles: Roles) -> bool:
    """Whether the file is one JSON value that holds all the rows."""
    if is_parquet(path) or not is_json(head := head_of(path, roles.options.encoding)):
        return False
    return head.lstrip().startswith("[") or not is_json_lines(path, roles)


def rows_of(path: Path, roles: Roles) -> Iterator[Row]:
    try:
        if is_document(path, roles) and (entries := _entries(path, roles)) is not None:
            for place, entry in entries:
                if isinstance(entry, dict) and "qas" in entry:
                    raise InputError(
                        f"{path}: holds Visual Genome's questions; give it as --data.visual_genome"
                    )
                yield roles.row(f"{path}: {place}", entry)
        else:
            yield from rows_with(path, roles)
    except MissingColumns as error:
        raise MissingColumns(f"{error}. {_LAYOUTS}") from error


def _entries(path: Path, roles: Roles) -> Iterator[tuple[str, Any]] | None:
    """Parsed at once, as streaming takes several times as long, and a run's GPUs wait for it."""
    content = read_document(path, roles.options.encoding, object_hook=_slimmed, parse_float=Decimal)
    values = content if isinstance(content, dict) else {"": content}
    lists = {name: value for name, value in values.items() if isinstance(value, list)}
    homes = [name for name, rows in lists.items() if not name or (rows and _fits(rows[0], roles))]
    if len(homes) == 1:
        return ((f"{homes[0]}[{number}]", entry) for number, entry in enumerate(lists[homes[0]]))
    if values and all(_fits(value, roles, KEY) for value in values.values()):
        return ((name, entry | {KEY: name}) for name, entry in values.items())
    return None


def _fits(entry: object, roles: Roles, *further_keys: str) -> bool:
    return isinstance(entry, dict) and roles.fit([*entry, *further_keys])


def _slimmed(entry: dict[str, Any]) -> Any:
    """VQA v2's 4.4 million answers take a tenth of the memory as shared strings. GQA's programs go."""
    if isinstance(answer := entry.get("answer"), str) and entry.keys() <= _ANSWER_KEYS:
        return sys.intern(answer)
    if "imageId" in entry:
        return {key: value for key, value in entry.items() if key not in _GQA_PROGRAM_KEYS}
    return entry
