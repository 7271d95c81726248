"""Given boxes: COCO's instances.json, a list of detections such as MAttNet's, or VCR's metadata."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AliasChoices, Field, FiniteFloat, PositiveInt

from pretrain.common.errors import InputError
from pretrain.common.files import read_json
from pretrain.corpora.layouts.published import CocoImage
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.corpora.text import json_events, read_list

MAX_BOXES = 1000

Corners = tuple[float, float, float, float]
_Length = Annotated[FiniteFloat, Field(ge=0)]
_Bbox = tuple[FiniteFloat, FiniteFloat, _Length, _Length]
WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)

_OVERHANG = 0.02  # of a side: annotations do stray a few pixels past the edge


class GivenBoxes(NamedTuple):
    width: int
    height: int
    """Both are 0 where the file does not give them."""
    corners: list[Corners]
    """As shares of the width and the height, so that they fit a resized copy too; without those, pixels."""

    def shares_of(self, size: tuple[int, int], place: str) -> list[Corners]:
        """For the photograph at `place`, which has this size."""
        if self.width:
            return self.corners
        if not all(lies_within(box, size) for box in self.corners):
            raise InputError(
                f"{place}: its boxes reach outside its {size[0]} x {size[1]} pixels;"
                " detections that come without image sizes need the photographs at their original size"
            )
        return [_shares(box, *size) for box in self.corners]


@dataclass(slots=True, kw_only=True)
class SizedImage(CocoImage):
    width: PositiveInt
    height: PositiveInt


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    bbox: Annotated[_Bbox, Field(validation_alias=AliasChoices("bbox", "box"))]
    id: int | str | None = None


class Instance(NamedTuple):
    place: str
    id: int | str | None
    image: SizedImage
    corners: Corners


@dataclass
class _VcrMetadata:
    width: PositiveInt
    height: PositiveInt
    boxes: list[Annotated[list[FiniteFloat], Field(min_length=4, max_length=5)]]  # corners, and a score


def corners_of(bbox: Sequence[float]) -> Corners:
    x, y, width, height = bbox
    return x, y, x + width, y + height


def lies_within(box: Sequence[float], size: Sequence[float]) -> bool:
    return all(
        -_OVERHANG <= value / side <= 1 + _OVERHANG for value, side in zip(box, [*size] * 2, strict=True)
    )


def read_boxes(path: Path, encoding: str) -> Iterator[tuple[Record, GivenBoxes]]:
    """Every image that the file or folder lists. One without boxes has itself as its only box."""
    if path.is_dir():
        listed = _read_vcr(path)
    else:
        with json_events(path, encoding) as events:
            is_list = next(events)[1] == "start_array"
        listed = (_read_detections if is_list else _read_coco)(path, encoding)
    any_box = False
    for record, boxes in listed:
        if len(boxes.corners) > MAX_BOXES:
            raise InputError(
                f"{record.place}: image {record.id} has more than the limit of {MAX_BOXES:,} boxes"
            )
        any_box |= any(right * (boxes.width or 1) >= 2 for _, _, right, _ in boxes.corners)  # or shares
        yield record, boxes._replace(corners=boxes.corners or [WHOLE_IMAGE])
    if not any_box:
        raise InputError(
            f"{path}: holds no boxes in pixels; expected COCO's `images` and `annotations` with a `bbox`,"
            " a list of detections with `image_id` and `box`, or a folder with VCR's metadata"
        )


def read_instances(path: Path, encoding: str) -> tuple[list[tuple[str, SizedImage]], list[Instance]]:
    """The images of an instances.json with their places, and its annotations in pixels."""
    images: dict[str, tuple[str, SizedImage]] = {}
    for place, image in read_list(path, encoding, "images", SizedImage):
        if images.setdefault(image_id(image.id), (place, image))[1] is not image:
            raise InputError(f"{place}: id {image.id} is given twice")
    instances = []
    for place, annotation in read_list(path, encoding, "annotations", _Annotation):
        if (owner := image_id(annotation.image_id)) not in images:
            raise InputError(f"{place}: image_id {annotation.image_id} is not among the images")
        instances.append(Instance(place, annotation.id, images[owner][1], corners_of(annotation.bbox)))
    return list(images.values()), instances


def _read_coco(path: Path, encoding: str) -> Iterator[tuple[Record, GivenBoxes]]:
    images, instances = read_instances(path, encoding)
    found = defaultdict(list)
    for place, _, image, corners in instances:
        found[image.id].append(_checked_shares(corners, image.width, image.height, place))
    for place, image in images:
        yield image.record(place), GivenBoxes(image.width, image.height, found[image.id])


def _read_detections(path: Path, encoding: str) -> Iterator[tuple[Record, GivenBoxes]]:
    images: dict[str, tuple[Record, GivenBoxes]] = {}
    for place, detection in read_list(path, encoding, "", _Annotation):
        name = str(detection.image_id)
        record = Record(image_id(name), "" if name.isdecimal() else name, [], coco_id_in(name), place=place)
        images.setdefault(record.id, (record, GivenBoxes(0, 0, [])))[1].corners.append(
            corners_of(detection.bbox)
        )
    return iter(images.values())


def _read_vcr(folder: Path) -> Iterator[tuple[Record, GivenBoxes]]:
    """Each still has a JSON file of the same name beside it."""
    for path in sorted(folder.rglob("[!.]*.json")):
        about, name = read_json(path, _VcrMetadata), path.relative_to(folder).with_suffix(".jpg").as_posix()
        boxes = [
            _checked_shares(box[:4], about.width, about.height, f"{path}: boxes[{number}]")
            for number, box in enumerate(about.boxes)
        ]
        yield Record(image_id(name), name, place=str(path)), GivenBoxes(about.width, about.height, boxes)


def _checked_shares(box: Sequence[float], width: int, height: int, place: str) -> Corners:
    left, top, right, bottom = box
    if left > width or top > height or right < max(0, left) or bottom < max(0, top):
        raise InputError(f"{place}: the box lies outside its image of {width} x {height} pixels")
    return _shares(box, width, height)


def _shares(box: Sequence[float], width: int, height: int) -> Corners:
    left, top, right, bottom = box
    return max(0, left / width), max(0, top / height), min(1, right / width), min(1, bottom / height)
