"""Captions from text, JSON Lines or a table: read in one pass, and one for each line or row."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import TextIO

from sgparse.files import BadInput
from sgparse.stream import MAX_CHARACTERS
from sgparse.tables import CAPTION_COLUMNS as COLUMNS
from sgparse.tables import (
    DELIMITERS,
    MAX_LINE_CHARACTERS,
    MAX_LINES_ABOVE_HEADER,
    UNQUOTED_DELIMITERS,
    as_header,
    cells_of,
    find_column,
    plain,
)

INPUT_FORMATS = ("text", "jsonl", "csv", "tsv")
ID_COLUMNS = ("id", "image_id", "caption_id", "key")

_SYNONYMS = {"json": "jsonl", "ndjson": "jsonl"}
# An undecodable byte is read as a lone surrogate, so that its line can be named.
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')

Id = str | int | float | None
Numbered = Iterator[tuple[int, str]]
_Rows = Iterator[tuple[int, Id, str]]


class _BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


def format_of(name: str) -> str:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix.removeprefix(".")
    return suffix if suffix in INPUT_FORMATS else _SYNONYMS.get(suffix, "text")


def check(caption: str, place: str) -> None:
    if fault := _encoding_fault(caption) or _length_fault(caption):
        raise BadInput(f"{place}: {fault}")


def read_captions(
    file: TextIO, label: str, input_format: str, column: str | None, id_column: str | None = None
) -> Iterator[tuple[Id, str]]:
    """Each caption, after its id: None where the input has none."""
    if input_format == "text":
        rows: _Rows = ((number, None, line) for number, line in _lines(file, MAX_CHARACTERS))
    elif input_format == "jsonl":
        rows = _of_json(_lines(file, MAX_LINE_CHARACTERS), column, id_column)
    else:
        rows = _of_table(_lines(file, MAX_LINE_CHARACTERS), input_format, column, id_column)
    try:
        for number, identifier, caption in rows:
            if fault := _length_fault(caption):
                raise _BadLine(number, fault)
            yield identifier, caption
    except _BadLine as error:
        raise BadInput(f"{label}, {error}") from error


def _encoding_fault(text: str) -> str | None:
    if _UNDECODED.search(text):
        return "not UTF-8 text; convert it to UTF-8"
    return "a NUL character, as in UTF-16 or binary data; give UTF-8 text" if "\0" in text else None


def _length_fault(caption: str) -> str | None:
    limit = MAX_CHARACTERS
    return f"the caption is longer than the limit of {limit:,} characters" if len(caption) > limit else None


def _lines(file: TextIO, limit: int) -> Numbered:
    # A line is read only far enough to know that it is too long.
    for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
        if len(line := line.removesuffix("\n")) > limit:
            raise _BadLine(number, f"longer than the limit of {limit:,} characters")
        if fault := _encoding_fault(line):
            raise _BadLine(number, fault)
        yield number, line.removeprefix("\ufeff")  # each of several joined files may bring one


def _wanted(column: str | None) -> Sequence[str]:
    return [column] if column else COLUMNS


def _id_position(header: Sequence[str], id_column: str | None, number: int) -> int | None:
    if (position := find_column(header, [id_column] if id_column else ID_COLUMNS)) is None and id_column:
        raise _BadLine(number, f"nothing is named {id_column}, which --id_column asks for")
    return position


def _numbered(column: str | None) -> int | None:
    return int(column) - 1 if column and re.fullmatch(r"[1-9]\d{0,5}", column) else None


def _of_json(lines: Numbered, column: str | None, id_column: str | None) -> _Rows:
    for number, line in lines:
        try:
            value = json.loads(line, parse_float=str, parse_constant=lambda _: None) if line.strip() else None
        except json.JSONDecodeError as error:
            raise _BadLine(
                number, f"expected a whole JSON value on each line: {error.msg} at column {error.colno}"
            ) from error
        except (RecursionError, ValueError) as error:
            raise _BadLine(number, "nested too deeply, or a number of absurd size") from error
        identifier = None
        if isinstance(value, dict):
            keys, values = list(value), list(value.values())
            if (position := find_column(keys, _wanted(column))) is None:
                raise _BadLine(number, f"no key {' or '.join(_wanted(column))}; name one with --column")
            if (id_position := _id_position(keys, id_column, number)) is not None:
                identifier = values[id_position]
            value = values[position]
        if not (value is None or type(value) in (str, int)):
            raise _BadLine(number, "the caption must be one string")
        yield number, identifier, "" if value is None else str(value)


def _of_table(lines: Numbered, input_format: str, column: str | None, id_column: str | None) -> _Rows:
    header: list[str] = []
    if (position := _numbered(column)) is not None:
        delimiter = "\t" if input_format == "tsv" else ","
    else:
        delimiter, header, position = _header(lines, column)
        lines = _below_the_only_header(lines, header, position, column)
    if (id_position := _numbered(id_column)) is None:
        id_position = _id_position(header, id_column, 1)
    width, last = len(header), max(position, id_position or 0) if id_column else position
    is_quoted, names = delimiter not in UNQUOTED_DELIMITERS, list(map(plain, header))
    for number, cells in (_csv_rows if is_quoted else _unquoted_rows)(lines, delimiter):
        if not any(map(str.strip, cells)):
            yield number, None, ""
        elif not is_quoted and len(cells) < width and cells[-1].startswith('"'):
            raise _BadLine(number, "a quoted cell goes on in the next line, which only a CSV file allows")
        elif len(cells) <= last or any(map(str.strip, cells[(width := width or len(cells)) :])):
            advice = f"; put quotes around a cell that holds {delimiter!r}" if is_quoted else ""
            raise _BadLine(number, f"expected {width or last + 1} cells, not {len(cells)}{advice}")
        elif len(names) > 1 and len(cells[position]) < 100 and sorted(map(plain, cells)) == sorted(names):
            # Joined files repeat their header, perhaps in another order.
            before, names = names, list(map(plain, cells))
            position = names.index(before[position])
            id_position = None if id_position is None else names.index(before[id_position])
        else:
            has_id = id_position is not None and id_position < len(cells)
            yield number, cells[id_position or 0].strip() if has_id else None, cells[position]


def _header(lines: Numbered, column: str | None) -> tuple[str, list[str], int]:
    """The delimiter, the columns and the wanted one's place, from the first line that names it."""
    advice = "give --column a name, or a number from 1 if there is no header"
    above: list[str] = []
    for number, line in islice(lines, MAX_LINES_ABOVE_HEADER + 1):
        if found := as_header(line, lambda cells: find_column(cells, _wanted(column)) is not None):
            delimiter, cells = found
            position = find_column(cells, _wanted(column)) or 0
            if cells.count(cells[position]) > 1:
                raise _BadLine(number, f"two columns are named {cells[position]}")
            if any(sum(map(bool, cells_of(other, delimiter))) == len(cells) > 1 for other in above):
                raise _BadLine(
                    number,
                    "looks like a header, but has whole rows above it; remove them, or number --column",
                )
            if line.count('"') % 2 and delimiter not in UNQUOTED_DELIMITERS:
                raise _BadLine(number, "a quoted cell of the header goes on in the next line; join them")
            return delimiter, cells, position
        above.append(line)
    raise _BadLine(1, f"no header names {' or '.join(_wanted(column))}; {advice}")


def _below_the_only_header(lines: Numbered, header: list[str], position: int, column: str | None) -> Numbered:
    """A title such as "Description" passes for a header, until the real one follows."""
    name = header[position]
    for number, line in lines:
        cells = re.split(f"[{DELIMITERS}]", line)
        if len(cells) > 1 and cells != header and find_column([*cells, name], _wanted(column)) != len(cells):
            advice = f"if {name!r} above is a title, remove it; otherwise give --column a number"
            raise _BadLine(number, f"looks like a second header; {advice}")
        yield number, line
        if any(map(str.strip, cells)):
            break
    yield from lines


def _csv_rows(lines: Numbered, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of its first line."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line + "\n"

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield numbers[0], cells
            numbers.clear()
    except csv.Error as error:
        advice = "a cell that opens with a quote must end with one, and double any inside"
        raise _BadLine(numbers[0], f"{error}; {advice}") from error


def _unquoted_rows(lines: Numbered, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """A row is a line. Quotes are text, unless a cell is quoted whole, as a spreadsheet does it."""

    def unquoted(cell: str) -> str:
        return match[1].replace('""', '"') if (match := _QUOTED_CELL.fullmatch(cell)) else cell

    return ((number, list(map(unquoted, line.split(delimiter)))) for number, line in lines)
