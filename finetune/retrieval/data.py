"""Batches of true pairs with their negatives, as a function of positions in the stream of captions."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.retrieval.neighbours import mean_features, nearest
from finetune.retrieval.spec import RankingConfig
from pretrain.common.devices import own_device
from pretrain.common.errors import InputError
from pretrain.common.migrations import is_legacy_run
from pretrain.common.rng import Stream, below
from pretrain.model.packing import Packer
from pretrain.model.shared_pairs import SharedPairs
from pretrain.model.vectors import StoredEmbeddings
from pretrain.objectives.batches import NEGATIVE_ATTEMPTS
from pretrain.objectives.contrastive import contrastive_inputs
from pretrain.regions.types import Regions
from pretrain.shards.damage import DAMAGE_COUNTER, with_replacements
from pretrain.shards.mixture import Mixture
from pretrain.shards.order import Indices
from pretrain.shards.reader import GraphJson, Numbers, Shards

log = logging.getLogger(__name__)

_RANDOM_IMAGES = {"circle": 20, "softmax": 1}


class RetrievalBatch(NamedTuple):
    """B true pairs, each with its negatives."""

    pairs: SharedPairs
    """For each sample: the true pair, its caption with other images, and its image with other captions."""
    present: Tensor  # [B, pairs of a sample]; false where no draw gave a pair that is really wrong
    counts: dict[str, int]
    stored: StoredEmbeddings | None = None
    negatives: Tensor | None = None  # [B, B], the captions that each image is contrasted with

    def sizes(self) -> dict[str, int]:
        return self.pairs.sizes()

    def filled(self, capacity: Mapping[str, int]) -> Self:
        return self._replace(pairs=self.pairs.filled(capacity))


class DrawnPairs(NamedTuple):
    """The numbers of the images and captions that samples drew. The first column is the sample's own."""

    images: Indices  # [B, 1 + other images]
    captions: Indices  # [B, 1 + other captions]
    present: NDArray[np.bool_]


class _Sample(NamedTuple):
    images: list[Regions]
    graphs: list[GraphJson]
    present: NDArray[np.bool_]
    own_image: int


@dataclass
class RetrievalBatches:
    """The stream of captions, each with its own image and with wrong partners for both."""

    shards: Shards
    packer: Packer
    mixture: Mixture
    seed: int
    random_images: int
    neighbours: Indices | None = field(default=None, repr=False)
    """[images of the shards, N]. With them, an image also meets a random caption and a neighbour's."""
    group_size: int | None = None
    """With it, batches also serve the contrastive loss, in groups of this many samples."""

    def __len__(self) -> int:
        return len(self.mixture)

    def __getitem__(self, positions: Indices) -> RetrievalBatch:
        samples, replaced = with_replacements(self._read, positions, self.seed)
        images, texts, present, own_images = zip(*samples, strict=True)
        image_numbers, text_numbers = (np.arange(len(samples) * len(each[0])) for each in (images, texts))
        image_of, text_of = _pair_up(
            image_numbers.reshape(len(samples), -1), text_numbers.reshape(len(samples), -1)
        )
        inputs = self.packer.pack(
            [graph["text"] for own in texts for graph in own], [one for own in images for one in own]
        )
        batch = RetrievalBatch(
            SharedPairs.of(*inputs, text_of.ravel(), image_of.ravel(), self.packer.grid_step),
            torch.from_numpy(np.stack(present)),
            {"ranking": len(samples), "contrastive": len(samples), DAMAGE_COUNTER: replaced},
        )
        if not self.group_size:
            return batch
        graphs = [own[0] for own in texts]
        stored, negatives = contrastive_inputs(
            self.shards, own_images, [own[0] for own in images], graphs, self.group_size
        )
        return batch._replace(stored=stored, negatives=torch.from_numpy(negatives))

    def negatives_at(self, positions: Indices) -> NDArray[np.bool_]:
        """Whether each negative that is wanted there was found."""
        return self.drawn_at(positions).present[:, 1:]

    def drawn_at(self, positions: Indices) -> DrawnPairs:
        own_captions = self.mixture.captions_at(positions)
        own_images = np.array(self.shards.images_of(own_captions))

        def random_image(rows: Indices, key: int) -> tuple[Indices, Indices]:
            images = self.shards.images_of(self.mixture.random_captions_near(positions[rows], key))
            return np.array(images), own_captions[rows]

        def random_caption(rows: Indices, key: int) -> tuple[Indices, Indices]:
            return own_images[rows], self.mixture.random_captions_near(positions[rows], key)

        def neighbours_caption(rows: Indices, key: int) -> tuple[Indices, Indices]:
            assert self.neighbours is not None
            keys = positions[rows], key
            column = below(self.neighbours.shape[1], self.seed, Stream.NEIGHBOUR, *keys)
            theirs = self.shards.captions_of(self.neighbours[own_images[rows], column])
            firsts, counts = np.array([(each.start, len(each)) for each in theirs]).T
            return own_images[rows], firsts + below(counts, self.seed, Stream.NEIGHBOURS_CAPTION, *keys)

        draws = [random_image] * self.random_images
        draws += [] if self.neighbours is None else [random_caption, neighbours_caption]
        negatives = [self._wrong_pairs(draw, slot, len(positions)) for slot, draw in enumerate(draws)]
        images, captions, wrong = (np.stack(part, 1) for part in zip(*negatives, strict=True))
        return DrawnPairs(
            np.column_stack([own_images, images[:, : self.random_images]]),
            np.column_stack([own_captions, captions[:, self.random_images :]]),
            np.column_stack([np.ones(len(positions), bool), wrong]),
        )

    def _wrong_pairs(
        self, draw: Callable[[Indices, int], tuple[Indices, Indices]], slot: int, count: int
    ) -> tuple[Indices, Indices, NDArray[np.bool_]]:
        """Draw again wherever the caption reads like one of the image's own."""
        (images, captions), wrong = np.empty((2, count), np.int64), np.zeros(count, bool)
        for attempt in range(NEGATIVE_ATTEMPTS):
            if not len(rows := np.flatnonzero(~wrong)):
                break
            images[rows], captions[rows] = draw(rows, slot * NEGATIVE_ATTEMPTS + attempt)
            wrong[rows] = ~np.array(self.shards.have_text_of(images[rows], captions[rows]))
        return images, captions, wrong

    def _read(self, positions: Indices) -> list[_Sample | None]:
        images, captions, present = self.drawn_at(positions)
        distinct = np.unique(images).tolist()
        regions = dict(zip(distinct, self.shards.regions_or_none(distinct), strict=True))
        graphs = iter(self.shards.graphs_or_none(captions.ravel()))
        samples: list[_Sample | None] = []
        for numbers, marks in zip(images.tolist(), present, strict=True):
            seen = [image for number in numbers if (image := regions[number])]
            texts = [graph for _ in captions[0] if (graph := next(graphs))]
            whole = len(seen) + len(texts) == len(marks) + 1
            samples.append(_Sample(seen, texts, marks, numbers[0]) if whole else None)
        return samples


def _pair_up(images: Indices, texts: Indices) -> tuple[Indices, Indices]:
    """List the image and the text of every pair, [B, pairs], from each sample's images and texts."""
    own_image, own_text = images[:, :1].repeat(texts.shape[1] - 1, 1), texts[:, :1].repeat(images.shape[1], 1)
    return np.hstack([images, own_image]), np.hstack([own_text, texts[:, 1:]])


def check_captioned(shards: Shards) -> None:
    for folder, captions in zip(shards.folders, shards.captions_per_set, strict=True):
        if not captions:
            raise InputError(f"{folder}: holds no captions; retrieval needs shards made with --captions")


def retrieval_batches(
    shards: Shards,
    excluded: Numbers,
    *,
    packer: Packer,
    config: RankingConfig,
    seed: int,
    group_size: int | None = None,
) -> RetrievalBatches:
    captioned = np.flatnonzero(list(map(len, shards.captions_of(range(shards.image_count)))))
    images = np.setdiff1d(captioned, np.asarray(excluded, np.int64))
    if len(images) < 2:
        raise InputError(f"{shards}: retrieval needs at least two images with captions")
    mixture = Mixture(shards, seed, excluded_images=excluded)
    log.info(f"{shards}: {len(mixture):,} captions of {len(images):,} images")
    neighbours = _neighbours(shards, images, config.neighbours) if config.loss == "softmax" else None
    random_images = config.random_images or _RANDOM_IMAGES[config.loss]
    return RetrievalBatches(shards, packer, mixture, seed, random_images, neighbours, group_size)


def _neighbours(shards: Shards, images: Indices, count: int) -> Indices:
    """Find neighbours among `images` alone, with a row for every image of the shards."""
    rows = nearest(mean_features(shards, images), count, own_device(), exact=is_legacy_run())
    neighbours = np.zeros((shards.image_count, rows.shape[1]), np.int64)
    neighbours[images] = images[rows]
    return neighbours
