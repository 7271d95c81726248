"""The images that a file names: one a line, a table, or the JSON of VQA, COCO or Karpathy's splits."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.corpora.records import without_image_suffix
from pretrain.corpora.tables import MissingColumns, read_table
from pretrain.errors import InputError
from pretrain.files import parse_json, read_plain_or_gzipped

_LISTS = ("questions", "images", "annotations")
# The best first. A plain `id` is left out, as it may be a question's or a renumbering.
IMAGE_COLUMNS = (
    "file_name",
    "filename",
    "image",
    "image_name",
    "image_path",
    "file",
    "photo",
    "image_id",
    "img_id",
)
_TRAINING_SPLITS = ("train", "restval")

_JSON_LINE = re.compile(r"^[ \t]*[{\[]", re.MULTILINE)
_NUMBER = re.compile(r"(\d+)(?:\.00?)?", re.ASCII)  # as a spreadsheet may have saved it
_LIKE_NUMBERS = re.compile(r"\d[\d\s.,']*(?:[eE]\+\d+)?")
_WORD_END = re.compile(r"[\s#]|$")


def read_image_list(path: Path) -> set[str]:
    if "\0" in (text := read_plain_or_gzipped(path)):
        raise InputError(f"{path}: is not UTF-8 text; save the file as UTF-8")
    if _JSON_LINE.search(text) and path.suffix != ".jsonl":
        names = set(_names_in_json(path, text))
    else:
        names = set(
            filter(None, (_name_in(cells, f"{path}: line {line}") for line, cells in _rows(path, text)))
        )
    if not names:
        raise InputError(f"{path}: names no image")
    return names


def _names_in_json(path: Path, text: str) -> Iterator[str]:
    entries = parse_json(path, text)
    if isinstance(entries, dict):
        entries = next((entries[key] for key in _LISTS if key in entries), None)
    if not isinstance(entries, list):
        raise InputError(f"{path}: holds no list of {', '.join(_LISTS)}")
    for number, entry in enumerate(entries):
        if not (isinstance(entry, dict) and "sentences" in entry and entry.get("split") in _TRAINING_SPLITS):
            yield _name_of_entry(entry, f"{path}: entry {number}")


def _name_of_entry(entry: Any, place: str) -> str:
    name = (
        next((entry[key] for key in IMAGE_COLUMNS if entry.get(key) is not None), None)
        if isinstance(entry, dict)
        else entry
    )
    if type(name) is float and name.is_integer():
        name = int(name)
    if type(name) not in (int, str) or not str(name).strip():
        raise InputError(
            f"{place}: names no image; expected a number or a text in {', '.join(IMAGE_COLUMNS)}"
        )
    return str(name).strip()


def _rows(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """Each line's number, and the cells that may name its image: one column, where a header tells which."""
    if path.suffix.lower() != ".gz":
        try:
            return [(row.line, [row.values["image"]]) for row in read_table(path, {"image": IMAGE_COLUMNS})]
        except MissingColumns:
            if path.suffix == ".jsonl":
                raise
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        reader = csv.reader([line], delimiter=max("\t;,", key=line.count), skipinitialspace=True)
        try:
            rows.append((number, next(reader, [])))
        except csv.Error as error:
            raise InputError(f"{path}: line {number}: {error}") from error
    return rows


def _name_in(row: list[str], place: str) -> str | None:
    """A title needs no special care: it passes for a name that no image has."""
    cells = [cell.strip() for cell in row if cell.strip()]
    if file := next(filter(None, map(_file_name_in, cells)), None):
        return file
    if len(cells) == 1 and (number := _NUMBER.fullmatch(cells[0])):
        return number[1]
    if any(map(_LIKE_NUMBERS.fullmatch, cells)):
        raise InputError(
            f"{place}: cannot tell the image from {' | '.join(cells)[:80]!r};"
            " give a file name or one plain id a line, or a header with image_id"
        )
    return cells[0] if cells else None


def _file_name_in(cell: str) -> str | None:
    """Karpathy's lists put the id after it, and Flickr's a caption's number."""
    starts = (cell[: end.start()] for end in _WORD_END.finditer(cell))
    return next((start for start in starts if without_image_suffix(start) != start), None)
