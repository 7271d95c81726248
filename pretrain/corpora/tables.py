"""The one reader of users' tables: delimited text, JSON in its usual shapes, and Parquet."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import ijson  # type: ignore[import-untyped]

from pretrain.common.errors import InputError
from pretrain.corpora import parquet
from pretrain.corpora.columns import KEY, Columns, TableOptions
from pretrain.corpora.delimited import delimited_rows
from pretrain.corpora.rows import MissingColumns, Roles, Row
from pretrain.corpora.text import head_of, json_events, opened, read_lines, read_list
from sgparse.tables import MAX_LINE_CHARACTERS

__all__ = ["MissingColumns", "Row", "is_json", "is_json_lines", "read_table", "rows_with"]

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')


def is_json(head: str) -> bool:
    """Whether a file that begins with `head` holds JSON objects. A caption may begin with a bracket too."""
    return bool(_JSON_START.match(head))


def read_table(
    path: Path,
    columns: Columns,
    options: TableOptions | str = "utf-8",
    optional: Collection[str] = (),
    lists: Collection[str] = (),
) -> Iterator[Row]:
    """The rows that are not empty. The format is told from the content, and text may be gzipped.

    `columns` gives each role's names, and `options` the user's choices or just an encoding. The table may
    lack the roles in `optional`, and have several columns for those in `lists`: see `Row.texts`.
    """
    options = TableOptions(options) if isinstance(options, str) else options
    return rows_with(path, Roles(columns, options, optional, lists))


def rows_with(path: Path, roles: Roles) -> Iterator[Row]:
    encoding = roles.options.encoding
    if parquet.is_parquet(path):
        return (row for row, _ in parquet.rows_and_images(path, roles))
    if not is_json(head := head_of(path, encoding)):
        return delimited_rows(path, roles)
    if head.lstrip().startswith("["):
        entries: Iterator[tuple[str, Any]] = read_list(path, encoding, "", object)
    else:
        entries = _lines(path, encoding) if is_json_lines(path, roles) else _entries_of_object(path, roles)
    return (roles.row(place, entry) for place, entry in entries)


def is_json_lines(path: Path, roles: Roles) -> bool:
    """Its first line is a whole object. One such line alone may also be a document that holds the rows."""
    with opened(path, roles.options.encoding) as file:
        lines = filter(str.strip, iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""))
        first, *others = islice(lines, 2)
    try:
        entry = _parse(first, "")
    except InputError:
        return bool({".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes})
    return bool(others) or roles.fit(list(entry))


def _lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield (place := f"{path}: line {number}"), _parse(line, place)


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line, parse_float=Decimal, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: is not one JSON object: {error.msg} at column {error.colno}") from error
    except (RecursionError, ValueError, ArithmeticError) as error:
        raise InputError(f"{place}: is nested too deeply, or has a number of absurd size") from error


def _entries_of_object(path: Path, roles: Roles) -> Iterator[tuple[str, Any]]:
    """The rows in `{"data": [row, ...]}` or `{key: row, ...}`, or the object itself as the only row."""
    encoding = roles.options.encoding
    if (home := _home_of_rows(path, roles)) not in (KEY, ""):
        yield from read_list(path, encoding, home, object)
        return
    with json_events(path, encoding) as events:
        if home:
            for key, entry in ijson.kvitems(events, ""):
                yield f"{path}: {key}", entry | {KEY: key} if isinstance(entry, dict) else entry
        else:
            yield from ((str(path), entry) for entry in ijson.items(events, ""))


def _home_of_rows(path: Path, roles: Roles) -> str:
    """The key of the one list whose rows fit; `KEY` if the values are rows; empty if the object is one."""
    keys: dict[str, list[str]] = defaultdict(list)
    home, fitting_values, closest = "", 0, list[str]()
    with json_events(path, roles.options.encoding) as events:
        for prefix, event, value in events:
            if event == "map_key":
                keys[prefix].append(value)
            elif event == "end_map" and prefix:
                header, top = keys.pop(prefix, []), keys[""][-1]
                if prefix == f"{top}.item" and top != home and roles.fit(header):
                    if home:
                        raise InputError(f"{path}: has rows under {home} and {top}; give each its own file")
                    home = top
                if home:
                    continue
                # One value that fits may be a header such as COCO's `info`, with the rows still to come.
                if prefix == top and (fitting_values := fitting_values + roles.fit([*header, KEY])) > 1:
                    return KEY
                if prefix in (top, f"{top}.item"):
                    closest = min(header, closest or header, key=lambda each: len(roles.missing_in(each)))
    if home or roles.fit(keys[""]):
        return home
    if fitting_values == len(keys[""]) == 1:
        return KEY
    closest = min(closest or keys[""], keys[""], key=lambda each: len(roles.missing_in(each)))
    raise roles.refusal(f"{path}: has no key for", closest if roles.missing_in(closest) else keys[""])
