"""The bottom-up detector's TSV layouts: one image a line, with its arrays in base64."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pybase64

from pretrain.common.errors import InputError
from pretrain.common.files import reading
from pretrain.regions.importers import FeatureRow

MAX_LINE_BYTES = 2**26
_MAX_NAME_BYTES = 1000

# The column count tells the layouts apart. Note that width and height swap places.
_ORIGINAL = ("id", "width", "height", "count", "boxes", "features")
_LXMERT = (
    *("id", "height", "width", "labels", "label_confidences", "attributes", "attribute_confidences"),
    *("count", "boxes", "features"),
)
_LAYOUTS = {
    len(columns): columns
    for columns in (
        _ORIGINAL,
        (*_ORIGINAL, "distributions"),
        _LXMERT,
        (*_LXMERT, "distributions", "attribute_distributions", "class_scores"),
    )
}
# The type of each array that is used, and its width per region; -1 is any.
_ARRAYS = {
    "boxes": ("<f4", 4),
    "features": ("<f4", -1),
    "distributions": ("<f4", -1),
    "labels": ("<i8", 1),
    "label_confidences": ("<f4", 1),
    "attributes": ("<i8", 1),
    "attribute_confidences": ("<f4", 1),
}


class Line(NamedTuple):
    """Where a row lies in its file."""

    name: str | None
    """None if the line is empty."""
    offset: int
    length: int


def name_in(line: bytes) -> str:
    name = line[:_MAX_NAME_BYTES].removeprefix(codecs.BOM_UTF8).partition(b"\t")[0]
    return name.strip().decode(errors="replace")


def scan_lines(path: Path, start: int, end: int) -> Iterator[Line]:
    """The lines that begin in bytes [start, end), so that chunks of a file can be scanned apart."""
    with reading(path), path.open("rb", buffering=2**20) as file:
        if start:
            file.seek(start - 1)
            file.readline(MAX_LINE_BYTES)
        offset = file.tell()
        while offset < end and (line := file.readline(MAX_LINE_BYTES)):
            if len(line) == MAX_LINE_BYTES:
                raise InputError(
                    f"{path}: the line at byte {offset:,} is longer than {MAX_LINE_BYTES:,} bytes"
                )
            yield Line(None if line.isspace() else name_in(line), offset, len(line))
            offset += len(line)


def _cells(line: bytes) -> Iterator[bytes]:
    """The line's cells. `split` looks at one byte at a time, which is slow on cells this long."""
    start = 0
    while (end := line.find(b"\t", start)) >= 0:
        yield line[start:end]
        start = end + 1
    yield line[start:]


def read_row(line: bytes, place: str) -> FeatureRow:
    cells = list(_cells(line.rstrip()))
    if len(cells) not in _LAYOUTS:
        raise InputError(f"{place}: {len(cells)} tab-separated columns; a feature TSV has 6, 7, 10 or 13")
    fields = dict(zip(_LAYOUTS[len(cells)], cells, strict=True))

    if not name_in(line):
        raise InputError(f"{place}: names no image")

    def number(column: str) -> int:
        text = fields[column].strip()[:20]
        if not text.isdigit() or not 0 < int(text) < 2**31:
            shown = text.decode(errors="replace")
            raise InputError(f"{place}: {column} is {shown!r}, not a positive whole number")
        return int(text)

    def array(column: str, dtype: str, width: int) -> np.ndarray:
        try:
            values = np.frombuffer(pybase64.b64decode(fields[column], validate=True), dtype).reshape(
                count, width
            )
        except ValueError:
            values = np.empty((0, 0))
        if not values.size:
            raise InputError(f"{place}: {column} is cut short, or is not base64 of {count} regions")
        return values

    count = number("count")
    arrays = {column: array(column, *form) for column, form in _ARRAYS.items() if column in fields}
    return FeatureRow(place, number("width"), number("height"), **arrays)
