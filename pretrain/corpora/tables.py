"""CSV, TSV and JSON Lines as people save them. No cell is ever taken for a number or a missing value."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.corpora.text import read_lines
from pretrain.errors import InputError

MAX_LINES_ABOVE_HEADER = 100
DELIMITERS = "\t;,"  # the rarest in text first, which wins a tie

Columns = Mapping[str, Sequence[str]]

# A program that quotes cells doubles any quote inside them.
_LONE_QUOTE = re.compile(r'[^"\t]"[^"\t\n]')


class Row(NamedTuple):
    line: int
    values: dict[str, str]


class MissingColumns(InputError):
    """The file is no table with the wanted columns, though it may be something else."""


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read_table(
    path: Path,
    columns: Columns,
    encoding: str = "utf-8",
    optional: Collection[str] = (),
    lists: Collection[str] = (),
) -> Iterator[Row]:
    """The rows that are not empty, with their cells stripped of surrounding space.

    `columns` gives the names that each wanted column may have in the header, the best first. An absent
    column of `optional` is left out. In JSON, a column of `lists` may hold a list: each item makes a row.
    """
    top = list(islice(read_lines(path, encoding), MAX_LINES_ABOVE_HEADER + 1))
    if "".join(top).lstrip().startswith("{"):
        for number, line in enumerate(read_lines(path, encoding), 1):
            if line.strip():
                place = f"{path}: line {number}"
                for values in values_of_object(_parse(line, place), place, columns, optional, lists):
                    yield Row(number, values)
    else:
        yield from _delimited_rows(path, columns, encoding, _find_header(path, top, columns, optional))


def has_header(head: str, columns: Columns, optional: Collection[str] = ()) -> bool:
    """Whether a file that begins with `head` is a CSV or TSV with these columns."""
    try:
        _find_header(Path(), head.split("\n")[: MAX_LINES_ABOVE_HEADER + 1], columns, optional)
    except InputError as error:
        return not isinstance(error, MissingColumns)
    return True


def cells_of(line: str, delimiter: str) -> list[str]:
    """A first look at one line, which never fails."""
    if delimiter == "\t":
        return [cell.strip().strip('"') for cell in line.split("\t")]
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def read_headless(
    path: Path, encoding: str, fits: Callable[[list[str]], object]
) -> Iterator[tuple[int, list[str] | None]]:
    """The line number and cells of each row of a table without a header; None for a row out of shape.

    The first rows that `fits` accepts give the delimiter and the number of columns.
    """
    top = list(islice(read_lines(path, encoding), MAX_LINES_ABOVE_HEADER))
    fitting = {mark: [*filter(fits, (cells_of(line, mark) for line in top))] for mark in DELIMITERS}
    delimiter = max(DELIMITERS, key=lambda mark: len(fitting[mark]))
    [(width, _)] = Counter(map(len, fitting[delimiter])).most_common(1) or [(2, 0)]
    for line, cells in _cells(path, encoding, delimiter, skipped_lines=0):
        yield line, cells if fits(cells) and not any(cells[width:]) else None


def values_of_object(
    entry: Any, place: str, columns: Columns, optional: Collection[str] = (), lists: Collection[str] = ()
) -> list[dict[str, str]]:
    """The row, or the rows, that one JSON object stands for."""
    if not isinstance(entry, dict):
        raise InputError(f"{place}: is not a JSON object")
    keys = list(entry)
    positions = _positions(keys, columns)
    if missing := [column for column in columns if column not in positions and column not in optional]:
        raise MissingColumns(f"{place}: has no key for {_wanted(missing, columns)}")
    rows: list[dict[str, str]] = [{}]
    for column, position in positions.items():
        value = entry[keys[position]]
        items = (value or [None]) if column in lists and isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items):
            raise InputError(f"{place}: {keys[position]} must be text or a number")
        rows = [{**row, column: _as_text(item)} for row in rows for item in items]
    return rows


def _as_text(value: object) -> str:
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value).strip()


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: is not one JSON object: {error.msg} at column {error.colno}") from error
    except RecursionError as error:
        raise InputError(f"{place}: is nested too deeply") from error


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _positions(header: Sequence[str], columns: Columns) -> dict[str, int]:
    names = [_plain(name) for name in header]
    positions = {}
    for column, accepted in columns.items():
        if found := [name for name in map(_plain, accepted) if name in names]:
            positions[column] = names.index(found[0])
    return positions


def _wanted(missing: Sequence[str], columns: Columns) -> str:
    return " and ".join(f"the {column} ({', '.join(columns[column])})" for column in missing)


def _find_header(path: Path, top: list[str], columns: Columns, optional: Collection[str]) -> _Header:
    """The first line that names the columns; the delimiter is the one that makes it so."""
    missing = required = [column for column in columns if column not in optional]
    for number, line in enumerate(top, 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            cells = cells_of(line, delimiter)
            positions = _positions(cells, columns)
            if not (lacking := [column for column in required if column not in positions]):
                names = [_plain(cell) for cell in cells]
                if twice := [cells[at] for at in positions.values() if names.count(names[at]) > 1]:
                    raise InputError(f"{path}: line {number}: two columns are named {twice[0]}")
                return _Header(number, delimiter, cells)
            missing = min(missing, lacking, key=len)
    raise MissingColumns(f"{path}: no header names {_wanted(missing, columns)}")


def _delimited_rows(path: Path, columns: Columns, encoding: str, header: _Header) -> Iterator[Row]:
    positions = _positions(header.cells, columns)
    width = 1 + max(position for position, name in enumerate(header.cells) if name)
    for line, cells in _cells(path, encoding, header.delimiter, header.line):
        cells += [""] * (width - len(cells))
        if any(cells[width:]):
            raise InputError(
                f"{path}: line {line}: has more cells than the header's {width};"
                f" put quotes around a cell that holds {header.delimiter!r}"
            )
        if cells[:width] != header.cells[:width]:  # joined files repeat their header
            yield Row(line, {column: cells[position] for column, position in positions.items()})


def _cells(path: Path, encoding: str, delimiter: str, skipped_lines: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, after the number of its first line."""

    def lines() -> Iterator[str]:
        return islice(read_lines(path, encoding), skipped_lines, None)

    quoted = delimiter != "\t" or _quotes_cells(lines)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = skipped_lines + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = skipped_lines + reader.line_num + 1
    except csv.Error as error:
        advice = "; a cell that opens with a quote must end with one, and double any inside" * quoted
        raise InputError(f"{path}: line {line}: {error}{advice}") from error


def _quotes_cells(lines: Callable[[], Iterator[str]]) -> bool:
    """Spreadsheets quote a TSV's cells as they do a CSV's. In most other TSVs a quote is just text."""
    if any('"' in line and _LONE_QUOTE.search(line) for line in lines()):
        return False
    rows = csv.reader(lines(), delimiter="\t", strict=True)
    try:
        return not any("\n" in cell and "\t" in cell for cells in rows for cell in cells)
    except csv.Error:
        return False
