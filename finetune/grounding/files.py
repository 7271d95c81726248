"""Referring expressions from RefCOCO's files, or from a table of image, phrase and box."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pretrain.common.errors import InputError, first_few
from pretrain.common.files import validating
from pretrain.corpora.columns import KEY, TableOptions, columns_for
from pretrain.corpora.layouts.coco_boxes import Corners, corners_of, read_instances
from pretrain.corpora.tables import Row, read_table
from pretrain.corpora.text import PICKLE_SUFFIXES, read_refs
from sgparse.safe_text import without_surrogates

_CORNERS, _EXTENTS = ("x1", "y1", "x2", "y2"), ("x", "y", "width", "height")
_THOUSANDS = re.compile(r"[1-9][.,]\d{3}")
# `sentences` lets a refs file in JSON pass for a table, until its first entry shows what it is.
_REQUIRED = columns_for("image", phrase=("phrase", "expression", "sent", "sentence", "text", "sentences"))
_OPTIONAL = columns_for(
    "split",
    id=("sent_id", "id", KEY),
    box=("box", "bbox"),
    x1=("x1", "xmin", "left"),
    y1=("y1", "ymin", "top"),
    x2=("x2", "xmax", "right"),
    y2=("y2", "ymax", "bottom"),
    x=("x", "left"),
    y=("y", "top"),
    width=("w", "width"),
    height=("h", "height"),
)


@dataclass(slots=True)
class Expression:
    place: str
    id: int | str
    split: str | None
    image: int | str
    phrase: str
    box: Corners | None
    image_size: tuple[int, int] | None = None
    """The size that the box refers to. A table's refer to the photograph that was sharded."""


@dataclass
class _Sentence:
    sent_id: int | None = None
    sent: str = ""
    raw: str = ""


@dataclass
class _Ref:
    ann_id: int | str
    image_id: int | str
    split: str
    sentences: list[_Sentence]


def read_expressions(path: Path, instances: Path | None, options: TableOptions) -> list[Expression]:
    is_pickle, columns = path.suffix.lower() in PICKLE_SUFFIXES, {**_REQUIRED, **_OPTIONAL}
    rows = [] if is_pickle else list(read_table(path, columns, options, optional=_OPTIONAL.keys()))
    if is_pickle or (rows and rows[0].cells.keys() >= {"ann_id", "sentences"}):
        refs = read_refs(path) if is_pickle else [row.cells for row in rows]
        expressions = list(
            _of_refs(refs, path, instances or path.with_name("instances.json"), options.encoding)
        )
    else:
        expressions = [each for number, row in enumerate(rows) for each in _of_row(row, number)]
    if not expressions:
        raise InputError(f"{path}: holds no expressions")
    if empty := next((each for each in expressions if not each.phrase or each.image == ""), None):
        raise InputError(f"{empty.place}: has no {'image' if empty.phrase else 'phrase'}")
    return expressions


def splits_in(expressions: list[Expression]) -> list[str]:
    return sorted({each.split for each in expressions if each.split is not None})


def of_split(expressions: list[Expression], split: str | None, path: Path) -> list[Expression]:
    """All of them, if the file has no splits, or just one and none is asked for."""
    if len(splits := splits_in(expressions)) <= (0 if split else 1):
        return expressions
    if chosen := [each for each in expressions if split and each.split == split.lower()]:
        return chosen
    raise InputError(
        f"{path}: its splits are {first_few(splits, 10)}{f', not {split}' if split else ''};"
        " choose one with --split (in a recipe, data.split or data.validation_split)"
    )


def _of_refs(entries: list[Any], path: Path, instances_file: Path, encoding: str) -> Iterator[Expression]:
    """A ref's own `file_name` names no real file, so its image comes from the instances, like its box."""
    adapter = TypeAdapter(_Ref)
    if not instances_file.exists():
        raise InputError(
            f"{instances_file}: not found, and the boxes of {path.name} are in such a file;"
            " name it with --instances (in a recipe, data.instances)"
        )
    images, listed = read_instances(instances_file, encoding)
    image_ids, instances = {str(image.id) for _, image in images}, {str(each.id): each for each in listed}
    for number, entry in enumerate(entries):
        with validating(place := f"{path}: [{number}]"):
            ref = adapter.validate_python(entry)
        if str(ref.image_id) not in image_ids:
            raise InputError(f"{place}: image_id {ref.image_id} is not among the images of {instances_file}")
        if not (instance := instances.get(str(ref.ann_id))) or str(instance.image.id) != str(ref.image_id):
            raise InputError(
                f"{place}: ann_id {ref.ann_id} is no box of image {ref.image_id} in {instances_file}"
            )
        image = instance.image
        for position, sentence in enumerate(ref.sentences):
            yield Expression(
                f"{place} (ann_id {ref.ann_id})",
                f"{number}-{position}" if sentence.sent_id is None else sentence.sent_id,
                ref.split.lower(),
                image.file_name or image.id,
                without_surrogates(sentence.sent.strip() or sentence.raw.strip()),
                instance.corners,
                (image.width, image.height),
            )


def _of_row(row: Row, number: int) -> Iterator[Expression]:
    if (split := row["split"].lower() if "split" in row else None) == "":
        raise InputError(f"{row.place}: has no split")
    own_id = number if (given := row.identifier("id")) is None else given
    for position, phrase in enumerate(phrases := row.texts("phrase") or [""]):
        phrase_id = own_id if len(phrases) == 1 else f"{own_id}-{position}"
        yield Expression(row.place, phrase_id, split, row["image"], phrase, _box_of(row))


def _box_of(row: Row) -> Corners | None:
    roles = next((roles for roles in (_CORNERS, _EXTENTS) if all(role in row for role in roles)), ())
    cells = [row[role] for role in roles] or re.findall(r"[^\s,;\[\]()]+", " ".join(row.texts("box")))
    if not any(cells):
        return None
    numbers = _four_numbers(cells, row.place)
    return numbers if roles == _CORNERS else corners_of(numbers)


def _four_numbers(cells: list[str], place: str) -> Corners:
    if (marked := [cell for cell in cells if not cell.isdecimal()]) and all(
        map(_THOUSANDS.fullmatch, marked)
    ):
        raise InputError(
            f"{place}: {marked[0]} may be thousands or a fraction; write pixels without a separator"
        )
    try:
        first, second, third, fourth = (float(cell.replace(",", ".")) for cell in cells)
    except ValueError:
        first = second = third = fourth = math.nan
    if not math.isfinite(first + second + third + fourth):
        raise InputError(f"{place}: the box must be four numbers, not {' '.join(cells)[:80]!r}")
    return first, second, third, fourth
