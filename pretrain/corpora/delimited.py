"""CSV, TSV and their kin as people save them. No cell is ever taken for a number or a missing value."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError
from pretrain.corpora.rows import Roles, Row
from pretrain.corpora.text import read_lines
from sgparse.tables import (
    DELIMITERS,
    MAX_LINES_ABOVE_HEADER,
    UNQUOTED_DELIMITERS,
    as_header,
    cells_of,
    plain,
)


def delimited_rows(path: Path, roles: Roles) -> Iterator[Row]:
    """The rows below the first line that names the columns; the delimiter is the one that makes it so."""
    encoding = roles.options.encoding
    top = list(islice(read_lines(path, encoding), MAX_LINES_ABOVE_HEADER + 1))
    if not any(map(str.strip, top)):
        raise InputError(f"{path}: is empty")
    headers = ((number, found) for number, line in enumerate(top, 1) if (found := as_header(line, roles.fit)))
    if not (first := next(headers, None)):
        tried = (cells_of(line, mark) for line in top for mark in sorted(DELIMITERS, key=line.count)[::-1])
        closest = min(tried, key=lambda cells: len(roles.missing_in(cells)), default=[])
        raise roles.refusal(f"{path}: no header names", closest)
    number, (delimiter, cells) = first
    header = _Header(f"{path}: line {number}", cells, roles)
    for line, cells in read_cells(path, encoding, delimiter, number):
        place = f"{path}: line {line}"
        if header.recurs_in(cells):
            header = _Header(place, cells, roles)
        elif any(cells[len(header.cells) :]):
            raise InputError(
                f"{place}: has more cells than the header's {len(header.cells)};"
                f" put quotes around a cell that holds {delimiter!r}"
            )
        else:
            named = dict(zip_longest(header.cells, cells[: len(header.cells)], fillvalue=""))
            yield Row(place, named, header.names, len(cells) < header.needed)


class _Header:
    def __init__(self, place: str, cells: list[str], roles: Roles) -> None:
        cells = cells[: 1 + max(position for position, name in enumerate(cells) if name)]
        counts = Counter(map(plain, cells))
        for role, (name, *_) in roles.names_in(cells).items():
            if counts[plain(name)] > 1 and role not in roles.lists:
                raise InputError(f"{place}: two columns are named {name}")
        self.cells, earlier = list[str](), Counter[str]()
        for name in cells:  # a name that is repeated gets a number, as in pandas
            self.cells.append(f"{name}.{earlier[name]}" if earlier[name] else name)
            earlier[name] += 1
        self.roles, self.names, self._counts = roles, roles.names_in(self.cells), counts
        self.needed = 1 + max((self.cells.index(self.names[role][0]) for role in roles.required), default=0)
        self._telling = {name.lower() for name in chain(*self.names.values())}

    def recurs_in(self, cells: list[str]) -> bool:
        """Joined files repeat their header, perhaps in another order or with other columns."""
        if self._telling.isdisjoint(map(str.lower, cells)):
            return False
        is_same = set(map(plain, cells)) - {""} == self._counts.keys() - {""}
        return (is_same or len(self.roles.required) > 1) and self.roles.fit(cells)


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
    for line, cells in read_cells(path, encoding, delimiter, skipped_lines=0):
        yield line, cells if fits(cells) and not any(cells[width:]) else None


def read_cells(
    path: Path, encoding: str, delimiter: str, skipped_lines: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, after the number of its first line."""

    def lines() -> Iterator[str]:
        return islice(read_lines(path, encoding), skipped_lines, None)

    quoted = delimiter not in UNQUOTED_DELIMITERS or _quotes_cells(lines, delimiter)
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


def _quotes_cells(lines: Callable[[], Iterator[str]], delimiter: str) -> bool:
    """Spreadsheets quote a TSV's cells as they do a CSV's. In most other TSVs a quote is just text."""
    lone_quote = re.compile(f'[^"{delimiter}]"[^"{delimiter}\n]')  # a program that quotes would double it
    if any('"' in line and lone_quote.search(line) for line in lines()):
        return False
    rows = csv.reader(lines(), delimiter=delimiter, strict=True)
    try:
        return not any("\n" in cell and delimiter in cell for cells in rows for cell in cells)
    except csv.Error:
        return False
