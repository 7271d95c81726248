"""Captions from text, JSON Lines or a table: read in one pass, and one for each line or row."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice, tee, zip_longest
from pathlib import PurePath
from typing import Any, NamedTuple, TextIO

from sgparse import MAX_CHARACTERS, tables
from sgparse.files import BadInput
from sgparse.tables import CAPTION_COLUMNS, BadLine, Header, Lines, find_column

INPUT_FORMATS = ("text", "jsonl", "csv", "tsv")
ID_COLUMNS = ("id", "image_id", "caption_id", "key")

_SYNONYMS = {"json": "jsonl", "ndjson": "jsonl"}
# An undecodable byte is read as a lone surrogate, so that its line can be named.
_UNDECODED = re.compile(r"[\udc80-\udcff]")

Id = str | int | float | None


class Entry(NamedTuple):
    """A line or a row of the input."""

    number: int
    fields: dict[str, Any]
    """By their keys or columns, numbered from 1 in a table without a header. Empty if it is blank."""
    caption: str


def format_of(name: str) -> str:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix.removeprefix(".")
    return suffix if suffix in INPUT_FORMATS else _SYNONYMS.get(suffix, "text")


def check(caption: str, place: str) -> None:
    if fault := _encoding_fault(caption) or _length_fault(caption):
        raise BadInput(f"{place}: {fault}")


def field_of(fields: dict[str, Any], names: Sequence[str]) -> Any:
    """The value under the first of `names`, or None."""
    position = find_column(list(fields), names)
    return None if position is None else list(fields.values())[position]


def read_captions(
    file: TextIO, label: str, input_format: str, column: str | None, id_column: str | None = None
) -> Iterator[tuple[Id, str]]:
    """Each caption, after its id: None where the input has none."""
    for number, fields, caption in read_entries(file, label, input_format, column):
        if id_column and fields and _numbered(id_column) and input_format != "jsonl":
            fields = _by_number(list(fields.values()))
        if id_column and fields and find_column(list(fields), [id_column]) is None:
            raise BadInput(
                f"{label}, line {number}: nothing is named {id_column}, which --id_column asks for"
            )
        yield field_of(fields, [id_column] if id_column else ID_COLUMNS) if fields else None, caption


def read_entries(file: TextIO, label: str, input_format: str, column: str | None) -> Iterator[Entry]:
    """An entry for each line or row, blank ones too."""
    wanted = [column] if column else CAPTION_COLUMNS
    lines = _checked_lines(file, MAX_CHARACTERS if input_format == "text" else tables.MAX_LINE_CHARACTERS)
    if input_format == "text":
        entries: Iterator[Entry] = (Entry(number, {}, line.removesuffix("\n")) for number, line in lines)
    elif input_format == "jsonl":
        entries = _json_entries(lines, wanted)
    elif position := _numbered(column):
        entries = _headless_entries(lines, "\t" if input_format == "tsv" else ",", position - 1)
    else:
        entries = _table_entries(lines, wanted)
    try:
        for entry in entries:
            if fault := _length_fault(entry.caption):
                raise BadLine(entry.number, fault)
            yield entry
    except BadLine as error:
        raise BadInput(f"{label}, {error}") from error


def _encoding_fault(text: str) -> str | None:
    if _UNDECODED.search(text):
        return "not UTF-8 text; convert it to UTF-8"
    return "a NUL character, as in UTF-16 or binary data; give UTF-8 text" if "\0" in text else None


def _length_fault(caption: str) -> str | None:
    limit = MAX_CHARACTERS
    return f"the caption is longer than the limit of {limit:,} characters" if len(caption) > limit else None


def _checked_lines(file: TextIO, limit: int) -> Lines:
    for number, line in tables.numbered_lines(file, limit):
        if fault := _encoding_fault(line):
            raise BadLine(number, fault)
        yield number, line


def _numbered(column: str | None) -> int | None:
    return int(column) if column and re.fullmatch(r"[1-9]\d{0,5}", column) else None


def _by_number(cells: list[str]) -> dict[str, str]:
    return {str(number): cell.strip() for number, cell in enumerate(cells, 1)}


def _json_entries(lines: Lines, wanted: Sequence[str]) -> Iterator[Entry]:
    for number, line in lines:
        try:
            value = json.loads(line, parse_float=str, parse_constant=lambda _: None) if line.strip() else None
        except json.JSONDecodeError as error:
            cause = f"expected a whole JSON value on each line: {error.msg} at column {error.colno}"
            raise BadLine(number, cause) from error
        except (RecursionError, ValueError) as error:
            raise BadLine(number, "nested too deeply, or a number of absurd size") from error
        fields = {}
        if isinstance(value, dict):
            if find_column(list(value), wanted) is None:
                raise BadLine(number, f"no key {' or '.join(wanted)}; name one with --column")
            fields, value = value, field_of(value, wanted)
        if not (value is None or type(value) in (str, int)):
            raise BadLine(number, "the caption must be one string")
        yield Entry(number, fields, "" if value is None else str(value))


def _row_entry(number: int, cells: list[str], fields: dict[str, str], position: int) -> Entry:
    if not any(map(str.strip, cells)):
        return Entry(number, {}, "")
    if len(cells) <= position:
        raise BadLine(number, f"expected {max(len(fields), position + 1)} cells, not {len(cells)}")
    return Entry(number, fields, cells[position])


def _headless_entries(lines: Lines, delimiter: str, position: int) -> Iterator[Entry]:
    width = 0
    for number, cells in tables.read_cells(lines, delimiter):
        if any(map(str.strip, cells)):
            tables.check_width(number, cells, width := width or len(cells), delimiter)
        yield _row_entry(number, cells, _by_number(cells), position)


def _table_entries(lines: Lines, wanted: Sequence[str]) -> Iterator[Entry]:
    def columns_in(cells: list[str]) -> list[str]:
        return [] if (position := find_column(cells, wanted)) is None else [cells[position]]

    lines, above = tee(lines)
    if not (header := tables.find_header(lines, columns_in)):
        advice = "give --column a name, or a number from 1 if there is no header"
        raise BadLine(1, f"no header names {' or '.join(wanted)}; {advice}")
    [name] = columns_in(header.cells)
    _check_header(header, name, [line for _, line in islice(above, header.number - 1)])
    del above  # or it would keep every line
    for number, current, cells in tables.read_rows(
        _unless_title(lines, header, name, wanted), header, columns_in
    ):
        fields = dict(zip_longest(current.cells, map(str.strip, cells[: len(current.cells)]), fillvalue=""))
        yield _row_entry(number, cells, fields, find_column(current.cells, [name]) or 0)


def _check_header(header: Header, name: str, lines_above: list[str]) -> None:
    """Refuse a doubtful header: one column's name is weak evidence, as a caption may be just "text"."""
    if header.cells.count(name) > 1:
        raise BadLine(header.number, f"two columns are named {name}")
    widths = (sum(map(bool, tables.cells_of(line, header.delimiter))) for line in lines_above)
    if len(header.cells) > 1 and len(header.cells) in widths:
        advice = "remove them, or number --column"
        raise BadLine(header.number, f"looks like a header, but has whole rows above it; {advice}")


def _unless_title(lines: Lines, header: Header, name: str, wanted: Sequence[str]) -> Lines:
    """Pass the lines on, but refuse a title such as "Description" that the real header follows."""
    for number, line in lines:
        cells = [cell.strip() for cell in re.split(f"[{tables.DELIMITERS}]", line)]
        if len(cells) > 1 and cells != header.cells and find_column([*cells, name], wanted) != len(cells):
            advice = f"if {name!r} above is a title, remove it; otherwise give --column a number"
            raise BadLine(number, f"looks like a second header; {advice}")
        yield number, line
        if any(cells):
            break
    yield from lines
