"""Visual Genome's objects, with their attributes."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field

from pretrain.common.errors import InputError
from pretrain.corpora.layouts.published import ImageData, read_image_data
from pretrain.corpora.text import read_list
from pretrain.engine.cluster.watchdog import note_progress


class _Entry(BaseModel):
    id: int = Field(validation_alias=AliasChoices("image_id", "id"))


class _Numbered(BaseModel):
    id: int = Field(validation_alias=AliasChoices("object_id", "id"))


class _Object(_Numbered):
    x: float
    y: float
    w: float
    h: float
    names: list[str]
    merged_object_ids: list[int] = []


class _Described(_Numbered):
    attributes: list[str] | None = None


class _Objects(_Entry):
    objects: list[_Object]


class _Attributes(_Entry):
    attributes: list[_Described]


class AnnotatedImage(NamedTuple):
    """An image with the names and attributes of its N objects."""

    id: int
    coco_id: int | None
    size: tuple[int, int]
    boxes: NDArray[np.float32]  # [N, 4], as shares of the image's sides, so that resized copies fit too
    names: list[str]
    attributes: list[tuple[str, ...]]


def read_visual_genome(folder: Path) -> Iterator[AnnotatedImage]:
    images = read_image_data(folder / "image_data.json")
    attributes: dict[int, dict[int, tuple[str, ...]]] = defaultdict(dict)
    for _, described in _entries(folder / "attributes.json", _Attributes):
        known = attributes[described.id]
        for each in described.attributes:
            if each.attributes:
                known[each.id] = (*known.get(each.id, ()), *map(plain_name, each.attributes))

    for place, entry in _entries(folder / "objects.json", _Objects):
        if entry.id not in images:
            raise InputError(f"{place}: image {entry.id} is not in image_data.json, or comes twice")
        yield _annotated(images.pop(entry.id), entry.objects, attributes.pop(entry.id, {}))


def plain_name(name: str) -> str:
    """The name in lower case. It is interned, as millions of objects share a few names."""
    return sys.intern(" ".join(name.lower().split()))


Entry = TypeVar("Entry", bound=_Entry)


def _entries(path: Path, shape: type[Entry]) -> Iterator[tuple[str, Entry]]:
    for entry in read_list(path, "utf-8", "", shape):
        note_progress()  # the whole corpus takes minutes
        yield entry


def _annotated(
    image: ImageData, objects: list[_Object], attributes: dict[int, tuple[str, ...]]
) -> AnnotatedImage:
    """Join an image to its objects, but for those with no name, or less than a pixel inside it."""
    if not (image.width and image.height):
        raise InputError(f"image_data.json: image {image.id} has no width or height")
    sides = (image.width, image.height) * 2
    corners = [(each.x, each.y, each.x + each.w, each.y + each.h) for each in objects]
    boxes = np.reshape(corners, (-1, 4)).clip(0, sides)
    has_area = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
    rows = [row for row, each in enumerate(objects) if has_area[row] and each.names]
    kept = [objects[row] for row in rows]
    return AnnotatedImage(
        image.id,
        image.coco_id,
        (image.width, image.height),
        (boxes[rows] / sides).astype(np.float32),
        [plain_name(each.names[0]) for each in kept],
        [sum((attributes.get(id_, ()) for id_ in (each.id, *each.merged_object_ids)), ()) for each in kept],
    )
