"""Captions from text, JSON Lines or a table: read in one pass, and one for each line or row."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import TextIO

import sgparse
from sgparse.files import BadInput

INPUT_FORMATS = ("text", "jsonl", "csv", "tsv")
COLUMNS = ("caption", "text", "sentence", "description", "alt_text")
MAX_LINE_CHARACTERS = 1_000_000
MAX_LINES_ABOVE_HEADER = 100

_SYNONYMS = {"json": "jsonl", "ndjson": "jsonl"}
# An undecodable byte is read as a lone surrogate, so that its line can be named.
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')

Numbered = Iterator[tuple[int, str]]


class _BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


def format_of(name: str) -> str:
    suffix = PurePath(name).suffix.lower().removeprefix(".")
    return suffix if suffix in INPUT_FORMATS else _SYNONYMS.get(suffix, "text")


def check_arguments(captions: Sequence[str]) -> None:
    for number, caption in enumerate(captions, 1):
        if fault := _encoding_fault(caption) or _length_fault(caption):
            raise BadInput(f"caption {number}: {fault}")


def read_captions(file: TextIO, label: str, input_format: str, column: str | None) -> Iterator[str]:
    if input_format == "text":
        captions = _lines(file, sgparse.MAX_CHARACTERS)
    else:
        lines = _lines(file, MAX_LINE_CHARACTERS)
        captions = (
            _of_json(lines, column) if input_format == "jsonl" else _of_table(lines, input_format, column)
        )
    try:
        for number, caption in captions:
            if fault := _length_fault(caption):
                raise _BadLine(number, fault)
            yield caption
    except _BadLine as error:
        raise BadInput(f"{label}, {error}") from error


def _encoding_fault(text: str) -> str | None:
    if _UNDECODED.search(text):
        return "not UTF-8 text; convert it to UTF-8"
    return "a NUL character, as in UTF-16 or binary data; give UTF-8 text" if "\0" in text else None


def _length_fault(caption: str) -> str | None:
    limit = sgparse.MAX_CHARACTERS
    return f"the caption is longer than the limit of {limit:,} characters" if len(caption) > limit else None


def _lines(file: TextIO, limit: int) -> Numbered:
    # A line is read only far enough to know that it is too long.
    for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
        if len(line := line.removesuffix("\n")) > limit:
            raise _BadLine(number, f"longer than the limit of {limit:,} characters")
        if fault := _encoding_fault(line):
            raise _BadLine(number, fault)
        yield number, line


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _find(names: Sequence[str], column: str | None) -> int | None:
    if column in names:
        return names.index(column)
    plain = list(map(_plain, names))
    return next((plain.index(name) for name in map(_plain, _wanted(column)) if name in plain), None)


def _wanted(column: str | None) -> Sequence[str]:
    return [column] if column else COLUMNS


def _of_json(lines: Numbered, column: str | None) -> Numbered:
    for number, line in lines:
        try:
            value = json.loads(line, parse_int=str, parse_float=str) if line.strip() else None
        except json.JSONDecodeError as error:
            raise _BadLine(
                number, f"expected a whole JSON value on each line: {error.msg} at column {error.colno}"
            ) from error
        except RecursionError as error:
            raise _BadLine(number, "nested too deeply") from error
        if isinstance(value, dict):
            if (position := _find(list(value), column)) is None:
                raise _BadLine(number, f"no key {' or '.join(_wanted(column))}; name one with --column")
            value = list(value.values())[position]
        if not isinstance(value, str | None):
            raise _BadLine(number, "the caption must be one string")
        yield number, value or ""


def _of_table(lines: Numbered, input_format: str, column: str | None) -> Numbered:
    if column and re.fullmatch(r"[1-9]\d{0,5}", column):
        delimiter, width, position = "\t" if input_format == "tsv" else ",", 0, int(column) - 1
    else:
        delimiter, header, position = _header(lines, column)
        width, lines = len(header), _below_the_only_header(lines, header[position], column)
    for number, cells in _tsv_rows(lines) if delimiter == "\t" else _csv_rows(lines, delimiter):
        if not any(map(str.strip, cells)):
            yield number, ""
        elif delimiter == "\t" and len(cells) < width and cells[-1].startswith('"'):
            raise _BadLine(number, "a quoted cell goes on in the next line, which only a CSV file allows")
        elif len(cells) <= position or any(map(str.strip, cells[(width := width or len(cells)) :])):
            advice = "" if delimiter == "\t" else f"; put quotes around a cell that holds {delimiter!r}"
            raise _BadLine(number, f"expected {width or position + 1} cells, not {len(cells)}{advice}")
        else:
            yield number, cells[position]


def _header(lines: Numbered, column: str | None) -> tuple[str, list[str], int]:
    """The delimiter, the columns and the wanted one's place, from the first line that names it."""
    advice = "give --column a name, or a number from 1 if there is no header"
    above: list[str] = []
    for number, line in islice(lines, MAX_LINES_ABOVE_HEADER + 1):
        for delimiter in sorted(",;\t", key=line.count, reverse=True):
            cells = _cells(line, delimiter)
            if (position := _find(cells, column)) is not None:
                if cells.count(cells[position]) > 1:
                    raise _BadLine(number, f"two columns are named {cells[position]}")
                if any(sum(map(bool, _cells(other, delimiter))) == len(cells) > 1 for other in above):
                    raise _BadLine(
                        number,
                        "looks like a header, but has whole rows above it; remove them, or number --column",
                    )
                if cells[-1].endswith("\n"):
                    raise _BadLine(number, "a quoted cell of the header goes on in the next line; join them")
                return delimiter, cells, position
        above.append(line)
    raise _BadLine(1, f"no header names {' or '.join(_wanted(column))}; {advice}")


def _below_the_only_header(lines: Numbered, name: str, column: str | None) -> Numbered:
    """A title such as "Description" passes for a header, until the real one follows."""
    for number, line in lines:
        cells = re.split("[,;\t]", line)
        if len(cells) > 1 and _find([*cells, name], column) != len(cells):
            advice = f"if {name!r} above is a title, remove it; otherwise give --column a number"
            raise _BadLine(number, f"looks like a second header; {advice}")
        yield number, line
        if any(map(str.strip, cells)):
            break
    yield from lines


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit() - 1] + "\n"], delimiter=delimiter), [])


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


def _tsv_rows(lines: Numbered) -> Iterator[tuple[int, list[str]]]:
    """A row is a line. Quotes are text, unless a cell is quoted whole, as a spreadsheet does it."""

    def unquoted(cell: str) -> str:
        return match[1].replace('""', '"') if (match := _QUOTED_CELL.fullmatch(cell)) else cell

    return ((number, list(map(unquoted, line.split("\t")))) for number, line in lines)
