"""The images that a file names: a list with one a line, or the JSON of VQA, COCO or Karpathy's splits."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.corpora.records import without_image_suffix
from pretrain.errors import InputError
from pretrain.files import reading

_LISTS = ("questions", "annotations", "images")
# The best first: a COCO file's `id` may be a renumbering, and an entry's `id` may not be an image's.
_NAME_KEYS = ("file_name", "filename", "image_id", "img_id")
_TRAINING_SPLITS = ("train", "restval")

_NUMBER = re.compile(r"(\d+)(?:\.0+)?", re.ASCII)  # as a spreadsheet may have saved it
_WORD_END = re.compile(r"[\s#]|$")


def read_image_list(path: Path) -> set[str]:
    text = _text_of(path)
    is_json = text.lstrip().startswith(("{", "["))
    names = set(_names_in_json(path, text) if is_json else _names_in_lines(path, text))
    if not names:
        raise InputError(f"{path}: names no image")
    return names


def _text_of(path: Path) -> str:
    try:
        with (
            reading(path),
            (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file,
        ):
            text: str = file.read()
    except (EOFError, zlib.error) as error:
        raise InputError(f"{path}: {error}") from error
    if "\0" in text:
        raise InputError(f"{path}: is not UTF-8 text; save the file as UTF-8")
    return text


def _names_in_json(path: Path, text: str) -> Iterator[str]:
    try:
        entries = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno}, column {error.colno}: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: not readable as JSON: {error}") from error
    if isinstance(entries, dict):
        entries = next((entries[key] for key in reversed(_LISTS) if key in entries), None)
    if not isinstance(entries, list):
        raise InputError(f"{path}: holds no list of {', '.join(_LISTS)}")
    for number, entry in enumerate(entries):
        if not (isinstance(entry, dict) and "sentences" in entry and entry.get("split") in _TRAINING_SPLITS):
            yield _name_of_entry(entry, f"{path}: entry {number}")


def _name_of_entry(entry: Any, place: str) -> str:
    name = (
        next((entry[key] for key in _NAME_KEYS if key in entry), None) if isinstance(entry, dict) else entry
    )
    if type(name) is float and name.is_integer():
        name = int(name)
    if type(name) not in (int, str) or not str(name).strip():
        raise InputError(f"{place}: names no image; expected a number or a text in {', '.join(_NAME_KEYS)}")
    return str(name).strip()


def _names_in_lines(path: Path, text: str) -> Iterator[str]:
    """A title or a header needs no special care: it passes for a name that no image has."""
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = next(csv.reader([line], delimiter=max("\t;,", key=line.count), skipinitialspace=True), [])
        except csv.Error as error:
            raise InputError(f"{path}: line {number}: {error}") from error
        cells = [cell.strip() for cell in row if cell.strip()]
        if file := next(filter(None, map(_file_name_in, cells)), None):
            yield file
        elif len(cells) == 1 and not all(map(_NUMBER.fullmatch, cells[0].split())):
            yield cells[0]
        elif numbers := [
            match[1] for cell in cells for match in map(_NUMBER.fullmatch, cell.split()) if match
        ]:
            if len(cells) > 1 or len(numbers) > 1:
                raise InputError(
                    f"{path}: line {number}: cannot tell which part of {line.strip()[:80]!r} is the image;"
                    " give one id a line, or file names"
                )
            yield numbers[0]


def _file_name_in(cell: str) -> str | None:
    """Karpathy's lists put the id after it, and Flickr's a caption's number."""
    starts = (cell[: end.start()] for end in _WORD_END.finditer(cell))
    return next((start for start in starts if without_image_suffix(start) != start), None)
