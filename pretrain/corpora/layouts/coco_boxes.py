"""Given boxes: COCO's instances.json, a list of detections such as MAttNet's, or VCR's metadata."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AliasChoices, AliasPath, Field, FiniteFloat, PositiveInt

from pretrain.common.errors import InputError
from pretrain.common.files import read_json
from pretrain.corpora.layouts.published import CocoImage
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.corpora.text import json_events, read_list

MAX_BOXES = 1000

Size = Sequence[int]
"""Width and height."""
Corners = tuple[float, float, float, float]
_Length = Annotated[FiniteFloat, Field(ge=0)]
_Bbox = tuple[FiniteFloat, FiniteFloat, _Length, _Length]
WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)

_ROTATION = AliasChoices(AliasPath("attributes", "rotation"), "rotation")  # in degrees, as CVAT writes it
_OVERHANG = 0.02  # of a side: annotations do stray a few pixels past the edge
_RESIZING_ERROR = 0.03  # in the ratio of the sides, from rounding them
_QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations


class GivenBoxes(NamedTuple):
    """One image's boxes, as a user's file gives them."""

    width: int
    height: int
    """Both are 0 where the file does not give them."""
    corners: list[Corners]
    """The boxes, as shares of the image's size, which fit a resized copy too; without a size, in pixels."""

    def shares_of(
        self, size: Size, place: str, orientation: int = 1, ignores_exif: bool | None = None
    ) -> list[Corners]:
        """The boxes as shares of the upright image at `place`. See `upright_boxes` for the arguments."""
        if self.width:
            return upright_boxes(
                self.corners, (self.width, self.height), size, orientation, place, ignores_exif
            )
        sizes = {tuple(size), tuple(size[::-1] if orientation in _QUARTER_TURNS else size)}
        if not (fitting := [each for each in sizes if all(lies_within(box, each) for box in self.corners)]):
            raise InputError(
                f"{place}: its boxes reach outside its {size[0]} x {size[1]} pixels;"
                " detections that come without image sizes need the images at their original size"
            )
        if len(fitting) > 1:
            raise _unknown_frame(place)
        shares = [_shares(box, *fitting[0]) for box in self.corners]
        return upright_boxes(shares, fitting[0], size, orientation, place)


@dataclass(slots=True, kw_only=True)
class SizedImage(CocoImage):
    """An entry of an instances.json's `images`."""

    width: PositiveInt
    height: PositiveInt


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    bbox: Annotated[_Bbox, Field(validation_alias=AliasChoices("bbox", "box"))]
    id: int | str | None = None
    rotation: Annotated[FiniteFloat | None, Field(validation_alias=_ROTATION)] = None

    @property
    def corners(self) -> Corners:
        return corners_of(self.bbox, self.rotation or 0)


class Instance(NamedTuple):
    """An annotated box, in its image's pixels."""

    place: str
    id: int | str | None
    image: SizedImage
    corners: Corners


@dataclass
class _VcrMetadata:
    width: PositiveInt
    height: PositiveInt
    boxes: list[Annotated[list[FiniteFloat], Field(min_length=4, max_length=5)]]  # corners, and a score


def corners_of(bbox: Sequence[float], degrees: float = 0) -> Corners:
    """The corners of a box given as x, y, width and height; or those around it, rotated about its centre."""
    x, y, width, height = bbox
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    wider, higher = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
    return x - wider, y - higher, x + width + wider, y + height + higher


def upright_boxes(
    boxes: Iterable[Sequence[float]],
    drawn_size: Size,
    size: Size,
    orientation: int,
    place: str,
    ignores_exif: bool | None = None,
) -> list[Corners]:
    """Move boxes, as shares of the image that they were drawn on, onto the upright image of this `size`.

    Some annotation tools ignore the EXIF `orientation`. After a quarter turn `drawn_size` shows whether this
    one did. Otherwise `ignores_exif` must tell, from the file's other images, or the image is refused.
    """
    is_swapped = _is_swapped(drawn_size, size)
    if orientation in _QUARTER_TURNS and is_swapped is not None:
        ignores_exif = is_swapped
    elif is_swapped:
        raise InputError(f"{place}: its boxes were drawn on it lying on its side, and no EXIF tag says which")
    if orientation != 1 and ignores_exif is None:
        raise _unknown_frame(place)
    return [_turned(box, orientation if ignores_exif else 1) for box in boxes]


def ignores_exif(images: Iterable[tuple[Size, Size, int]]) -> bool | None:
    """Whether a file's boxes ignore EXIF tags, by each image's drawn size, upright size and orientation."""
    signs = {_is_swapped(drawn, size) for drawn, size, orientation in images if orientation in _QUARTER_TURNS}
    return signs.pop() if len(signs := signs - {None}) == 1 else None


def _is_swapped(drawn_size: Size, size: Size) -> bool | None:
    """Whether one size has the shape of the other on its side. None if it has both shapes, or neither."""
    drawn, shape = (math.log(width / height) for width, height in (drawn_size, size))
    is_same, is_swapped = abs(drawn - shape) < _RESIZING_ERROR, abs(drawn + shape) < _RESIZING_ERROR
    return None if is_same == is_swapped else is_swapped


def _turned(box: Sequence[float], orientation: int) -> Corners:
    left, top, right, bottom = box
    if orientation in _QUARTER_TURNS:
        left, top, right, bottom = top, left, bottom, right
    if orientation in (2, 3, 6, 7):
        left, right = 1 - right, 1 - left
    if orientation in (3, 4, 7, 8):
        top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom


def _unknown_frame(place: str) -> InputError:
    return InputError(
        f"{place}: its EXIF tag turns or mirrors it, and nothing shows whether its boxes were drawn before or"
        " after that; save it as it was annotated, without the tag"
    )


def lies_within(box: Sequence[float], size: Sequence[float]) -> bool:
    return all(
        -_OVERHANG <= value / side <= 1 + _OVERHANG for value, side in zip(box, [*size] * 2, strict=True)
    )


def read_boxes(path: Path, encoding: str) -> Iterator[tuple[Record, GivenBoxes]]:
    """Yield the boxes of every image that the file or folder lists. One without any is its own box."""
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
        instances.append(Instance(place, annotation.id, images[owner][1], annotation.corners))
    return list(images.values()), instances


def _read_coco(path: Path, encoding: str) -> Iterator[tuple[Record, GivenBoxes]]:
    images, instances = read_instances(path, encoding)
    boxes = defaultdict(list)
    for place, _, image, corners in instances:
        boxes[image.id].append(_checked_shares(corners, image.width, image.height, place))
    for place, image in images:
        yield image.record(place), GivenBoxes(image.width, image.height, boxes[image.id])


def _read_detections(path: Path, encoding: str) -> Iterator[tuple[Record, GivenBoxes]]:
    images: dict[str, tuple[Record, GivenBoxes]] = {}
    for place, detection in read_list(path, encoding, "", _Annotation):
        name = str(detection.image_id)
        record = Record(image_id(name), "" if name.isdecimal() else name, [], coco_id_in(name), place=place)
        images.setdefault(record.id, (record, GivenBoxes(0, 0, [])))[1].corners.append(detection.corners)
    return iter(images.values())


def _read_vcr(folder: Path) -> Iterator[tuple[Record, GivenBoxes]]:
    """Read VCR's boxes. Each still has a JSON file of the same name beside it."""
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
