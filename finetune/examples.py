"""Examples that are each about one image of the shards: finding the images, and reading them in order."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pretrain.common.errors import InputError
from pretrain.common.rng import Stream, derange, permute
from pretrain.regions.types import Regions
from pretrain.shards.damage import with_stand_ins
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver


class ImageFinder:
    """Finds images in shards by the names that annotation files use for them."""

    def __init__(self, shards: Shards) -> None:
        self.shards, self.resolver = shards, ImageResolver(shards)
        self.lookup = self.resolver.lookup

    def find(self, names: Sequence[int | str], source: Path, places: Sequence[str] = ()) -> Indices:
        """The number of each image. One that is missing is reported by its place, or else by `source`."""
        return self.resolver.find(names, source, places)


class ExamplesRead(NamedTuple):
    numbers: Indices
    """Which example stands at each position."""
    images: list[Regions]
    replaced: int
    """How many of them take the place of one whose image is damaged."""


@dataclass
class ImageExamples:
    """An endless stream of numbered examples with their images' regions, for a task's batches to read."""

    shards: Shards
    images: Indices
    """Of each example, as `ImageFinder.find` gives them."""
    seed: int | None = None
    """For training: shuffles each epoch. Without it, an image's examples come together."""

    def __len__(self) -> int:
        return len(self.images)

    def read(self, positions: Indices) -> ExamplesRead:
        samples, replaced = with_stand_ins(self._read, positions, self.seed or 0)
        numbers, images = zip(*samples, strict=True)
        return ExamplesRead(np.array(numbers), list(images), replaced)

    @cached_property
    def _by_image(self) -> Indices:
        """So a batch reads an image once for all its examples, and the shards from front to back."""
        return np.argsort(self.images, kind="stable")

    def _read(self, positions: Indices) -> list[tuple[int, Regions] | None]:
        epochs, numbers = np.divmod(positions, len(self))
        if self.seed is None:
            numbers = self._by_image[numbers]
        else:
            numbers = permute(numbers, len(self), self.seed, Stream.QUESTION_ORDER, epochs)
        distinct, places = np.unique(self.images[numbers], return_inverse=True)
        # Only training may skip a damaged image: an evaluation owes an answer to every example.
        regions = (self.shards.regions_of if self.seed is None else self.shards.regions_or_none)(distinct)
        images = [regions[place] for place in places]
        return [image and (number, image) for number, image in zip(numbers.tolist(), images, strict=True)]


def shuffled_images(images: Indices) -> Indices:
    """Another example's image for each."""
    if len(np.unique(images)) < 2:
        raise InputError("--shuffle_images needs questions about at least two images")
    return derange(images, Stream.SHUFFLED_IMAGE)


def fingerprint(*columns: object) -> str:
    """A hash of JSON values, for `Task.fingerprints`."""
    return hashlib.sha256(json.dumps(columns).encode()).hexdigest()
