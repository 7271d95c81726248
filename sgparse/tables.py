"""Finding a table's header and delimiter, and the columns that the header names."""

import csv
from collections.abc import Callable, Sequence

MAX_LINE_CHARACTERS = 1_000_000
MAX_LINES_ABOVE_HEADER = 100
DELIMITERS = "\t|;,"  # the rarest in text first, which wins a tie
# Few programs that write these quote their cells, so a quote there may be just text.
UNQUOTED_DELIMITERS = "\t|"
CAPTION_COLUMNS = ("caption", "captions", "text", "sentence", "description", "alt_text")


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


def cells_of(line: str, delimiter: str) -> list[str]:
    """A first look at one line, which never fails."""
    if delimiter in UNQUOTED_DELIMITERS:
        return [cell.strip().strip('"') for cell in line.split(delimiter)]
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def as_header(line: str, fits: Callable[[list[str]], object]) -> tuple[str, list[str]] | None:
    """The delimiter that splits `line` into a header which `fits`, and its cells."""
    for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
        if fits(cells := cells_of(line, delimiter)):
            # A single column shows no delimiter, and a cell below it may be quoted as in any CSV.
            return delimiter if delimiter in line else ",", cells
    return None
