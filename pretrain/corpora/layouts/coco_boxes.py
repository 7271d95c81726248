"""Boxes in the layout of COCO's instances.json."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, FiniteFloat, PositiveInt

from pretrain.corpora.json_stream import read_list
from pretrain.corpora.layouts.coco import CocoImage
from pretrain.corpora.records import Record, image_id
from pretrain.errors import InputError

MAX_BOXES = 1000

_Corners = tuple[float, float, float, float]
_Length = Annotated[FiniteFloat, Field(ge=0)]
WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)


class GivenBoxes(NamedTuple):
    width: int
    height: int
    corners: list[_Corners]
    """As shares of the width and the height, so that they fit a resized copy too."""


@dataclass(slots=True, kw_only=True)
class _Image(CocoImage):
    width: PositiveInt
    height: PositiveInt


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, _Length, _Length]


def read_boxes(path: Path, encoding: str) -> Iterator[tuple[Record, GivenBoxes]]:
    """Every image that the file lists. One without annotations has itself as its only box."""
    images: dict[str, tuple[Record, GivenBoxes]] = {}
    for place, image in read_list(path, encoding, "images", _Image):
        record = image.record(place)
        if record.id in images:
            raise InputError(f"{place}: id {image.id} is given twice")
        images[record.id] = record, GivenBoxes(image.width, image.height, [])
    for place, annotation in read_list(path, encoding, "annotations", _Annotation):
        if (owner := image_id(annotation.image_id)) not in images:
            raise InputError(f"{place}: image_id {annotation.image_id} is not among the images")
        _add(images[owner][1], annotation, place)
    if not any(boxes.corners for _, boxes in images.values()):
        raise InputError(f"{path}: holds no boxes; expected COCO's `images`, and `annotations` with a `bbox`")
    for record, boxes in images.values():
        yield record, boxes._replace(corners=boxes.corners or [WHOLE_IMAGE])


def _add(boxes: GivenBoxes, annotation: _Annotation, place: str) -> None:
    x, y, width, height = annotation.bbox
    if x > boxes.width or y > boxes.height or x + width < 0 or y + height < 0:
        raise InputError(f"{place}: the box lies outside its image of {boxes.width} x {boxes.height} pixels")
    if len(boxes.corners) == MAX_BOXES:
        raise InputError(
            f"{place}: image {annotation.image_id} has more than the limit of {MAX_BOXES:,} boxes"
        )
    left, top = max(0, x / boxes.width), max(0, y / boxes.height)
    boxes.corners.append((left, top, min(1, (x + width) / boxes.width), min(1, (y + height) / boxes.height)))
