"""The images to train and to validate on, with their objects' classes and attributes as numbers."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError, first_few
from pretrain.common.rng import hold_out
from pretrain.corpora.image_lists import read_image_list
from pretrain.corpora.records import IMAGE_SUFFIXES, image_id, twelve_digits_in
from pretrain.detector.spec import DetectorData
from pretrain.detector.visual_genome import AnnotatedImage, plain_name, read_visual_genome
from pretrain.regions.importers import Names, read_names
from pretrain.sharding.sources import files_under

log = logging.getLogger(__name__)


class Example(NamedTuple):
    """An image with N objects, at least one."""

    file: Path
    boxes: NDArray[np.float32]  # [N, 4], in [0, 1]
    classes: NDArray[np.int32]  # [N]
    attributes: NDArray[np.int32]  # [pairs, 2]: an object and one of its attributes


class Splits(NamedTuple):
    training: list[Example]
    validation: list[Example]
    names: Names

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((len(self.training), self.names)).encode())
        for file, *arrays in (*self.training, *self.validation):
            digest.update(b"".join([file.stem.encode(), *(array.tobytes() for array in arrays)]))
        return digest.hexdigest()


def read_splits(data: DetectorData) -> Splits:
    files = photographs_in(data.images)
    exclusions = {
        file: {str(twelve_digits_in(name) or image_id(name)) for name in read_image_list(file, data.encoding)}
        for file in data.exclude
    }
    given = Names(*(read_names(file) if file else [] for file in (data.class_names, data.attribute_names)))

    images = _without_coco(list(read_visual_genome(data.annotations)), exclusions)
    if missing := [image.id for image in images if str(image.id) not in files]:
        log.warning(f"{data.images}: lacks {len(missing):,} of {len(images):,} images: {first_few(missing)}")
    found = [image for image in images if str(image.id) in files]
    training, validation = (
        [found[row] for row in rows] for rows in hold_out([image.id for image in found], data.hold_out)
    )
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


def photographs_in(folder: Path) -> dict[str, Path]:
    paths = map(PurePosixPath, chain.from_iterable(files_under(folder)))
    return {path.stem: folder / path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}


def examples_of(images: Iterable[AnnotatedImage], files: dict[str, Path], names: Names) -> list[Example]:
    """Objects and attributes outside `names` are dropped, and so are the images that this leaves empty."""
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
            examples.append(
                Example(
                    files[str(image.id)], image.boxes[rows], numbers, np.array(pairs, np.int32).reshape(-1, 2)
                )
            )
    return examples


def _numbers_of(names: Sequence[str]) -> dict[str, int]:
    """A name that was counted may hold a comma of its own, and then is no synonym of a commoner one."""
    synonyms = {plain_name(part): number for number, name in enumerate(names) for part in name.split(",")}
    return synonyms | {plain_name(name): number for number, name in enumerate(names)}


def _commonest(groups: Iterable[Iterable[str]], count: int) -> list[str]:
    return [name for name, _ in Counter(filter(None, chain.from_iterable(groups))).most_common(count)]


def _without_coco(images: list[AnnotatedImage], exclusions: dict[Path, set[str]]) -> list[AnnotatedImage]:
    coco_ids = {str(image.coco_id) for image in images if image.coco_id is not None}
    for file, listed in exclusions.items():
        if listed.isdisjoint(coco_ids):
            log.warning(
                "%s: none of its images is a coco_id in image_data.json, so it excludes nothing", file
            )
    excluded = set().union(*exclusions.values()) if exclusions else coco_ids
    kept = [image for image in images if str(image.coco_id) not in excluded]
    if exclusions:
        log.info(f"data.exclude drops {len(images) - len(kept):,} of {len(images):,} images")
    elif coco_ids:
        log.warning(
            f"leaving out all {len(images) - len(kept):,} COCO images; name those that you will evaluate on"
            " with --data.exclude, to train on the others"
        )
    return kept
