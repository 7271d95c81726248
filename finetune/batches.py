"""A task's examples as an endless stream of batches, with their images' regions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from finetune.data import E, Examples
from pretrain.common.accuracy import Metrics
from pretrain.common.errors import InputError
from pretrain.common.rng import Indices, Stream, derange, permute
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward
from pretrain.inference.loop import map_examples
from pretrain.model.packing import Packer
from pretrain.regions.types import Regions
from pretrain.shards.damage import with_replacements
from pretrain.shards.reader import Shards

_READ_TOGETHER = 256


@dataclass
class ImageExamples:
    """An endless stream of numbered examples with their images' regions."""

    shards: Shards
    images: Indices
    """The number of each example's image."""
    seed: int | None = None
    """Shuffles each epoch, for training. Without it, an image's examples come together."""

    def __len__(self) -> int:
        return len(self.images)

    def read(self, positions: Indices) -> tuple[Indices, list[Regions], int]:
        """Read the examples' numbers and their images, and count those that replace damaged ones."""
        samples, replaced = with_replacements(self._read, positions, self.seed or 0)
        numbers, images = zip(*samples, strict=True)
        return np.array(numbers), list(images), replaced

    @cached_property
    def _by_image(self) -> Indices:
        """The order in which a batch reads an image once, and the shards are read from front to back."""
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


class ExampleBatches(ImageExamples, Generic[E]):
    """The base of a task's batches. A subclass packs them, and scores and writes a model's predictions."""

    pairs_per_example = 1
    """How many pairs of a text and an image the model sees for an example. --batch_size counts those."""

    def __init__(self, shards: Shards, packer: Packer, examples: Examples[E], seed: int | None = None):
        super().__init__(shards, examples.images, seed)
        self.packer, self.examples, self.items = packer, examples, examples.items

    def __getitem__(self, positions: Indices) -> Any:
        raise NotImplementedError

    def predict_batch(self, model: Forward, batch: Any) -> Tensor:
        """Run the model, and return a row of numbers for each example of the batch."""
        raise NotImplementedError

    def score(self, predictions: Tensor) -> Metrics:
        """Compute the metrics of `evaluate` from every example's row."""
        raise NotImplementedError

    def write(self, predictions: Tensor, path: Path) -> Metrics | None:
        """Write the file of `predict`, and return any counts to print."""
        raise NotImplementedError

    def validation_metrics(self, predictions: Tensor) -> dict[str, float]:
        return {name: value for name, value in self.score(predictions).items() if isinstance(value, float)}

    @torch.no_grad()
    def predict(self, model: Forward, ranks: Ranks, batch_size: int, workers: int | None = None) -> Tensor:
        return map_examples(partial(self.predict_batch, model), self, ranks, batch_size, workers)

    @property
    def texts(self) -> list[str]:
        """Every text that the model reads, to count those that are cut."""
        return self.examples.texts

    def shuffle_images(self) -> None:
        """Give each example another's image, and no copy of its own."""
        _, firsts, places = np.unique(self.examples.originals, return_index=True, return_inverse=True)
        self.images = shuffled_images(self.images[firsts][places])


def shuffled_images(images: Indices) -> Indices:
    """Replace each image by another of them."""
    if len(np.unique(images)) < 2:
        raise InputError("--shuffle_images needs questions about at least two images")
    return derange(images, Stream.SHUFFLED_IMAGE)


def scan_regions(shards: Shards, images: Indices, purpose: str) -> Iterator[Regions | None]:
    """Read many images before a run starts. A damaged one that the run may skip gives None."""
    for start in tqdm(range(0, len(images), _READ_TOGETHER), purpose, leave=False, disable=None):
        note_progress()
        yield from shards.regions_or_none(images[start : start + _READ_TOGETHER])
