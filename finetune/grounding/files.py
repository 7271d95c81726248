"""Readers of referring expressions: RefCOCO's refs, MDETR's files, or a table of image, phrase and box."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from finetune.data import Example
from pretrain.common.errors import InputError
from pretrain.common.files import validating
from pretrain.common.migrations import is_legacy_run
from pretrain.corpora.layouts.coco_boxes import Corners, corners_of, read_instances
from pretrain.corpora.rows import KEY, MissingColumns, Row, TableOptions, columns_for
from pretrain.corpora.tables import read_table
from pretrain.corpora.text import PICKLE_SUFFIXES, read_refs
from sgparse.safe_text import without_surrogates

CORNERS, _EXTENTS = ("x1", "y1", "x2", "y2"), ("x", "y", "width", "height")
IMAGE_SIZE = ("image_width", "image_height")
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
    **{role: (role,) for role in IMAGE_SIZE},
)
_MDETR = {name: (name,) for name in ("id", "file_name", "caption", "width", "height")}


@dataclass(slots=True, kw_only=True)
class Expression(Example):
    """A phrase, and the box in the image that it refers to."""

    id: int | str
    box: Corners | None
    image_size: tuple[int, int] | None = None
    """The size that the box refers to. By default that of the image in the shards."""
    from_instances: bool = False
    """Whether the box comes from a file in COCO's layout, and not from a table."""

    def repeat_keys(self) -> list[Hashable]:
        """Its phrase and its box: another phrase for the same box gives the answer away too."""
        return Example.repeat_keys(self) + ([tuple(map(round, self.box))] if self.box else [])


@dataclass
class _Sentence:
    sent_id: int | None = None
    sent: str = ""
    raw: str = ""


@dataclass
class _Ref:
    ann_id: int | str | list[int | str]  # a list in gRefCOCO
    image_id: int | str
    split: str
    sentences: list[_Sentence]


def read_expressions(path: Path, instances: Path | None, options: TableOptions) -> list[Expression]:
    expressions = list(_expressions_in(path, instances or path.with_name("instances.json"), options))
    if not expressions:
        raise InputError(f"{path}: holds no expressions")
    if empty := next((each for each in expressions if not each.text or each.image == ""), None):
        raise InputError(f"{empty.place}: has no {'image' if empty.text else 'phrase'}")
    return expressions


def _expressions_in(path: Path, instances: Path, options: TableOptions) -> Iterator[Expression]:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return _from_refs(read_refs(path), path, instances, options.encoding)
    try:
        rows = list(read_table(path, {**_REQUIRED, **_OPTIONAL}, options, optional=_OPTIONAL.keys()))
    except MissingColumns as error:
        try:
            return _from_mdetr(list(read_table(path, _MDETR, options.encoding)), path, options.encoding)
        except MissingColumns:
            raise error from None
    if rows and rows[0].cells.keys() >= {"ann_id", "sentences"}:
        return _from_refs([row.cells for row in rows], path, instances, options.encoding)
    return (expression for number, row in enumerate(rows) for expression in _from_row(row, number))


def _from_refs(entries: list[Any], path: Path, instances_file: Path, encoding: str) -> Iterator[Expression]:
    """Join each ref to its box and its image in the instances. Its own `file_name` names no real file."""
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
        targets = ref.ann_id if isinstance(ref.ann_id, list) else [ref.ann_id]
        ann_id = _only_target([target for target in targets if target != -1], place, "gRefCOCO")
        if str(ref.image_id) not in image_ids:
            raise InputError(f"{place}: image_id {ref.image_id} is not among the images of {instances_file}")
        if not (instance := instances.get(str(ann_id))) or str(instance.image.id) != str(ref.image_id):
            raise InputError(
                f"{place}: ann_id {ann_id} is no box of image {ref.image_id} in {instances_file}"
            )
        for position, sentence in enumerate(ref.sentences):
            yield Expression(
                image=instance.image.file_name or instance.image.id,
                text=without_surrogates(sentence.sent.strip() or sentence.raw.strip()),
                split=ref.split.lower(),
                place=f"{place} (ann_id {ann_id})",
                id=f"{number}-{position}" if sentence.sent_id is None else sentence.sent_id,
                box=instance.corners,
                image_size=(instance.image.width, instance.image.height),
                from_instances=True,
            )


def _from_mdetr(rows: list[Row], path: Path, encoding: str) -> Iterator[Expression]:
    """Read a COCO file that has an entry in `images` for each expression, which is its `caption`."""
    images, instances = read_instances(path, encoding)
    boxes = defaultdict(list)
    for instance in instances:
        boxes[instance.image.id].append(instance.corners)
    for row, (place, image) in zip(rows, images, strict=True):
        yield Expression(
            image=row["file_name"],
            text=row["caption"],
            place=place,
            id=image.id,
            box=_only_target(boxes[image.id], place, "MDETR's files for other tasks"),
            image_size=(image.width, image.height),
            from_instances=True,
        )


def _only_target(targets: list[Any], place: str, data_set: str) -> Any:
    if len(targets) != 1:
        raise InputError(
            f"{place}: has {'several targets' if targets else 'no target'}, as in {data_set};"
            " a grounding model chooses exactly one box"
        )
    return targets[0]


def _from_row(row: Row, number: int) -> Iterator[Expression]:
    row_id, box = number if (given := row.identifier("id")) is None else given, _box_in(row)
    no_box = "has no box; give the columns x1, y1, x2, y2, or x, y, width, height, or those in one column box"
    for position, phrase in enumerate(phrases := row.texts("phrase") or [""]):
        yield Expression(
            image=row["image"],
            text=phrase,
            split=row.split,
            place=row.place,
            label_error="" if box else f"{row.place}: {no_box}",
            id=row_id if len(phrases) == 1 else f"{row_id}-{position}",
            box=box,
            image_size=_image_size_in(row),
        )


def _image_size_in(row: Row) -> tuple[int, int] | None:
    if is_legacy_run() or not all(cells := [row.get(role) or "" for role in IMAGE_SIZE]):
        return None
    width, height = map(round, _pixels(cells, 2, "the image's size", row.place))
    if min(width, height) < 1:
        raise InputError(f"{row.place}: an image cannot have {width} x {height} pixels")
    return width, height


def _box_in(row: Row) -> Corners | None:
    roles = next((roles for roles in (CORNERS, _EXTENTS) if all(role in row for role in roles)), ())
    cells = [row[role] for role in roles] or re.findall(r"[^\s,;\[\]()]+", " ".join(row.texts("box")))
    if not any(cells):
        return None
    left, top, right, bottom = numbers = _pixels(cells, 4, "the box", row.place)
    return (left, top, right, bottom) if roles == CORNERS else corners_of(numbers)


def _pixels(cells: list[str], count: int, what: str, place: str) -> list[float]:
    marked = [cell for cell in cells if not cell.isdecimal()]
    if marked and all(map(_THOUSANDS.fullmatch, marked)):
        raise InputError(
            f"{place}: {marked[0]} may be thousands or a fraction; write pixels without a separator"
        )
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        numbers = []
    if len(numbers) != count or not math.isfinite(sum(numbers)):
        raise InputError(f"{place}: {what} must be {count} numbers, not {' '.join(cells)[:80]!r}")
    return numbers
