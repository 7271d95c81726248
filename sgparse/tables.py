"""The one reader of delimited text: CSV, TSV and their kin as people save them, in a single pass.

Every cell stays text. None is taken for a number or a missing value.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TextIO

MAX_LINE_CHARACTERS = 1_000_000
MAX_LINES_ABOVE_HEADER = 100
DELIMITERS = "\t|;,"  # the rarest in text first, which wins a tie
# Few programs that write these quote their cells, so a quote there may be just text.
UNQUOTED_DELIMITERS = "\t|"
CAPTION_COLUMNS = ("caption", "captions", "text", "sentence", "description", "alt_text")

_LINES_OF_EVIDENCE = 1000

Lines = Iterator[tuple[int, str]]
"""Each line with its end, after its number."""
Cells = Iterator[tuple[int, list[str]]]
"""Each row's cells, after the number of its first line."""


class BadLine(ValueError):
    """A fault in a text file. The caller adds the file's name."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


class Header(NamedTuple):
    """A table's header row: its line's number, its delimiter and its cells."""

    number: int
    delimiter: str
    cells: list[str]


def plain(name: str) -> str:
    """A column's name without what does not matter: letter case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def find_column(header: Sequence[str], names: Sequence[str]) -> int | None:
    """The position of the first of `names` that `header` has."""
    plain_header = list(map(plain, header))
    for name in names:
        if name in header:
            return header.index(name)
        if plain(name) and plain(name) in plain_header:
            return plain_header.index(plain(name))
    return None


def numbered_lines(file: TextIO, limit: int = MAX_LINE_CHARACTERS) -> Lines:
    """The file's lines. One is read only far enough to know that it is too long."""
    for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
        if len(line.removesuffix("\n")) > limit:
            raise BadLine(number, f"longer than the limit of {limit:,} characters")
        yield number, line.removeprefix("\ufeff")  # each of several joined files may bring one


def cells_of(line: str, delimiter: str) -> list[str]:
    """A first look at one line's cells, which never fails."""
    if delimiter in UNQUOTED_DELIMITERS:
        return [cell.strip().strip('"') for cell in line.split(delimiter)]
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def find_header(lines: Lines, fits: Callable[[list[str]], object]) -> Header | None:
    """Read up to the first line that some delimiter splits into a header which `fits`."""
    for number, line in islice(lines, MAX_LINES_ABOVE_HEADER + 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            if fits(cells := cells_of(line, delimiter)):
                if line.count('"') % 2 and delimiter not in UNQUOTED_DELIMITERS:
                    raise BadLine(number, "a quoted cell of the header goes on in the next line; join them")
                # A single column shows no delimiter, and a cell below it may be quoted as in any CSV.
                return Header(number, delimiter if delimiter in line else ",", _trimmed(cells))
    return None


def read_rows(
    lines: Lines, header: Header, columns_in: Callable[[list[str]], Sequence[str]]
) -> Iterator[tuple[int, Header, list[str]]]:
    """Each row below `header`, empty ones too, after its line's number and the header that is in force.

    Joined files repeat their header, perhaps in another order or with other columns. `columns_in` gives
    the wanted columns among a header's cells, or none if one is missing.
    """
    wanted = {name.lower() for name in columns_in(header.cells)}
    for number, cells in read_cells(lines, header.delimiter):
        if not wanted.isdisjoint(cell.strip().lower() for cell in cells):
            names = _trimmed(cells)
            if len(columns_in(names)) > 1 or sorted(map(plain, names)) == sorted(map(plain, header.cells)):
                header = Header(number, header.delimiter, names)
                continue
        check_width(number, cells, len(header.cells), header.delimiter)
        yield number, header, cells


def check_width(number: int, cells: list[str], width: int, delimiter: str) -> None:
    if any(map(str.strip, cells[width:])):
        advice = f"put quotes around a cell that holds {delimiter!r}"
        raise BadLine(number, f"expected {width} cells, not {len(cells)}; {advice}")


def read_cells(lines: Lines, delimiter: str) -> Cells:
    """The rows of these lines, whether or not they have a header."""
    return (_tsv_rows if delimiter in UNQUOTED_DELIMITERS else _csv_rows)(lines, delimiter)


def _trimmed(cells: list[str]) -> list[str]:
    """A header's names, without the empty cells that a spreadsheet leaves after them."""
    names = [cell.strip() for cell in cells]
    return names[: max((count for count, name in enumerate(names, 1) if name), default=0)]


def _csv_rows(lines: Lines, delimiter: str) -> Cells:
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield numbers[0], cells
            numbers.clear()
    except csv.Error as error:
        advice = "a cell that opens with a quote must end with one, and double any inside"
        raise BadLine(numbers[0], f"{error}; {advice}") from error


def _tsv_rows(lines: Lines, delimiter: str) -> Cells:
    """Spreadsheets quote a TSV's cells as a CSV's. Once a quote proves to be text, all later ones are."""
    for number, line in lines:
        if '"' not in line:
            yield number, line.removesuffix("\n").split(delimiter)
            continue
        block = [(number, line), *islice(lines, _LINES_OF_EVIDENCE)]
        quotes = sum(text.count('"') for _, text in block)
        while quotes % 2 and len(block) < 2 * _LINES_OF_EVIDENCE and (more := next(lines, None)):
            block.append(more)  # the rest of a quoted cell
            quotes += more[1].count('"')
        if rows := _as_spreadsheet_rows(block, delimiter):
            yield from rows
        else:
            yield from ((n, text.removesuffix("\n").split(delimiter)) for n, text in chain(block, lines))


def _as_spreadsheet_rows(block: list[tuple[int, str]], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows of these lines with their quotes undone; none if a spreadsheet would not have written them."""
    lone_quote = re.compile(f'[^"{delimiter}]"[^"{delimiter}\n]')  # a program that quotes would double it
    if not any(lone_quote.search(line) for _, line in block):
        with suppress(BadLine):
            rows = list(_csv_rows(iter(block), delimiter))
            if not any("\n" in cell and delimiter in cell for _, cells in rows for cell in cells):
                return rows
    return []
