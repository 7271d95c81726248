"""Reading Visual Genome's objects and attributes into examples to train and to validate on."""

import hashlib
import logging
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field

from pretrain.common.errors import InputError
from pretrain.common.migrations import is_legacy_run, refuse
from pretrain.common.rng import hold_out
from pretrain.corpora.layouts.published import ImageData, read_image_data
from pretrain.corpora.records import IMAGE_SUFFIXES, Record, too_many
from pretrain.corpora.rows import TableOptions
from pretrain.corpora.text import read_list
from pretrain.detector.spec import DetectorData
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.regions.images import read_bytes
from pretrain.regions.importers import Names, read_names
from pretrain.sharding.sources import all_files_under, digest_of
from pretrain.shards.exclusion import excluded_images
from pretrain.shards.resolver import ImageResolver

log = logging.getLogger(__name__)

_ImageId = Annotated[int, Field(validation_alias=AliasChoices("image_id", "id"))]
_ObjectId = Annotated[int, Field(validation_alias=AliasChoices("object_id", "id"))]


class _Object(BaseModel):
    id: _ObjectId
    x: float
    y: float
    w: float
    h: float
    names: list[str]
    merged_object_ids: list[int] = []


class _ObjectAttributes(BaseModel):
    id: _ObjectId
    attributes: list[str] | None = None


class _Objects(BaseModel):
    id: _ImageId
    objects: list[_Object]


class _Attributes(BaseModel):
    id: _ImageId
    attributes: list[_ObjectAttributes]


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
    for _, described in read_list(folder / "attributes.json", "utf-8", "", _Attributes):
        note_progress()  # the whole corpus takes minutes
        known = attributes[described.id]
        for each in described.attributes:
            if each.attributes:
                known[each.id] = (*known.get(each.id, ()), *map(plain_name, each.attributes))

    for place, entry in read_list(folder / "objects.json", "utf-8", "", _Objects):
        note_progress()
        if entry.id not in images:
            raise InputError(f"{place}: image {entry.id} is not in image_data.json, or comes twice")
        yield _annotated(images.pop(entry.id), entry.objects, attributes.pop(entry.id, {}))


def plain_name(name: str) -> str:
    """The name in lower case. It is interned, as millions of objects share a few names."""
    return sys.intern(" ".join(name.lower().split()))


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


class Example(NamedTuple):
    """An image with N objects, at least one."""

    file: Path
    boxes: NDArray[np.float32]  # [N, 4], in [0, 1]
    classes: NDArray[np.int32]  # [N]
    attributes: NDArray[np.int32]  # [pairs, 2]: an object and one of its attributes
    drawn_size: tuple[int, int] | None
    """The size of the image that the boxes were drawn on. Without it they do not follow its EXIF turn."""


class Splits(NamedTuple):
    """A run's examples, and the names that their numbers stand for."""

    training: list[Example]
    validation: list[Example]
    names: Names

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((len(self.training), self.names)).encode())
        for file, *arrays, _ in (*self.training, *self.validation):
            digest.update(b"".join([file.stem.encode(), *(array.tobytes() for array in arrays)]))
        return digest.hexdigest()


def read_splits(data: DetectorData) -> Splits:
    """Read the annotations, leave out COCO's evaluation images, and hold some of the others out."""
    given = Names(*(read_names(file) if file else [] for file in (data.class_names, data.attribute_names)))
    annotated = list(read_visual_genome(data.annotations))
    images = _without_coco(annotated, data)
    files = find_images(data.images, images, data.max_damaged, optional=annotated)
    images = [image for image in images if image.id in files]
    originals = {image.id: image.id for image in images} if is_legacy_run() else _originals(annotated, files)
    left_out = {originals[number] for number in originals.keys() - {image.id for image in images}}
    images = [image for image in images if originals[image.id] not in left_out]
    groups = np.array([originals[image.id] for image in images], np.int64)
    rest, held = hold_out(groups, data.hold_out)
    is_copy = np.isin(groups[rest], groups[held])
    training = [images[row] for row in rest[~is_copy]]
    validation = [images[row] for row in (*held, *rest[is_copy])]
    names = Names(
        given.classes or _commonest((image.names for image in training), data.max_classes),
        given.attributes
        or _commonest((each for image in training for each in image.attributes), data.max_attributes),
    )
    splits = Splits(examples_of(training, files, names), examples_of(validation, files, names), names)
    if not splits.training:
        raise InputError(f"{data.annotations}: no image of {data.images} is left with an object to train on")
    if not names.attributes:
        raise InputError(f"{data.annotations / 'attributes.json'}: no training object has an attribute")
    log.info(
        f"{len(splits.training):,} images to train on and {len(splits.validation):,} to validate on,"
        f" with {len(names.classes):,} classes and {len(names.attributes):,} attributes"
    )
    return splits


def find_images(
    folder: Path,
    images: Sequence[AnnotatedImage],
    max_missing: float = 0,
    optional: Sequence[AnnotatedImage] = (),
) -> dict[int, Path]:
    """The file of each image, by its id. It is an error if more than `max_missing` of `images` have none."""
    paths = [path for path in map(Path, all_files_under(folder)) if path.suffix.lower() in IMAGE_SUFFIXES]
    if is_legacy_run():  # it took the last of several files of one name
        paths = list({path.stem: path for path in paths}.values())
    resolver = ImageResolver([Record(path.stem, str(path)) for path in paths], folder)
    rows = resolver.find([image.id for image in images], "objects.json", missing_ok=True)
    files = {image.id: folder / paths[row] for image, row in zip(images, rows, strict=True) if row >= 0}
    if excess := too_many(missing := len(images) - len(files), len(images), max_missing):
        refuse(f"{folder}: {missing:,} missing images {excess}; add them, or raise data.max_damaged")
    others = [image.id for image in optional if image.id not in files]
    found = zip(others, resolver.lookup.find_all(others), strict=True)
    return files | {image: folder / paths[row] for image, row in found if row is not None}


def _originals(images: Sequence[AnnotatedImage], files: dict[int, Path]) -> dict[int, int]:
    """Map each image's id to one id that it shares with its copies, by COCO id or bytes."""

    def tail(file: Path) -> bytes:
        return read_bytes(file, max(0, file.stat().st_size - 256), 256)

    # Each step reads more of fewer files, as hashing them all would take minutes.
    alike = list(files.values())
    for key in (os.path.getsize, tail):
        counts = Counter(keys := list(map(key, alike)))
        alike = [file for file, own in zip(alike, keys, strict=True) if counts[own] > 1]
    digests: dict[Path | None, int] = {file: digest_of(read_bytes(file)) for file in alike}
    records = [
        Record(str(each.id), coco_id=each.coco_id, digest=digests.get(files.get(each.id), 0))
        for each in images
    ]
    rows = ImageResolver(records, "image_data.json").originals(np.arange(len(images)))
    return {image.id: images[row].id for image, row in zip(images, rows, strict=True)}


def examples_of(images: Iterable[AnnotatedImage], files: dict[int, Path], names: Names) -> list[Example]:
    """Number the images' objects and attributes. Those outside `names` go, and so do emptied images."""
    classes, attributes = map(_numbers_of, names)
    examples = []
    for image in images:
        if rows := [row for row, name in enumerate(image.names) if name in classes]:
            pairs = [
                (number, attributes[name])
                for number, row in enumerate(rows)
                for name in image.attributes[row]
                if name in attributes
            ]
            numbers = np.array([classes[image.names[row]] for row in rows], np.int32)
            arrays = image.boxes[rows], numbers, np.array(pairs, np.int32).reshape(-1, 2)
            examples.append(Example(files[image.id], *arrays, None if is_legacy_run() else image.size))
    return examples


def _numbers_of(names: Sequence[str]) -> dict[str, int]:
    """The number of each name and synonym. A whole name with a comma wins over another's synonym."""
    synonyms = {plain_name(part): number for number, name in enumerate(names) for part in name.split(",")}
    return synonyms | {plain_name(name): number for number, name in enumerate(names)}


def _commonest(groups: Iterable[Iterable[str]], count: int) -> list[str]:
    return [name for name, _ in Counter(filter(None, chain.from_iterable(groups))).most_common(count)]


def _without_coco(images: list[AnnotatedImage], data: DetectorData) -> list[AnnotatedImage]:
    """Leave out the COCO images that `data.exclude` names, or without any list all of them."""
    coco_ids = sorted({image.coco_id for image in images if image.coco_id is not None})
    excluded = set(coco_ids)
    if data.exclude:
        records = [Record(str(number), f"{number}.jpg", coco_id=number) for number in coco_ids]
        resolver = ImageResolver(records, "the COCO ids of image_data.json")
        options = TableOptions(data.encoding)
        rows = excluded_images(resolver, data.exclude, options, allow_overlap=data.allow_overlap)
        excluded = {coco_ids[row] for row in rows}
        if coco_ids and not excluded and not data.allow_overlap:  # a folder of shards without COCO ids
            refuse(f"data.exclude names none of {resolver}; leave it out, or pass --data.allow_overlap true")
    elif coco_ids:
        log.info(
            f"leaving out all {len(coco_ids):,} COCO images; name those that you will evaluate on"
            " with --data.exclude, to train on the others"
        )
    return [image for image in images if image.coco_id not in excluded]
