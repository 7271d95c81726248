"""Batches of true pairs with their negatives, as a function of positions in the stream of captions."""

import logging
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from finetune.retrieval.neighbours import mean_features, nearest
from finetune.retrieval.spec import RankingConfig
from pretrain.common.devices import own_device
from pretrain.common.errors import InputError
from pretrain.common.migrations import is_legacy_run
from pretrain.common.rng import Indices, Stream, below
from pretrain.model.packing import Packer
from pretrain.model.shared_pairs import SharedPairs
from pretrain.model.vectors import StoredEmbeddings
from pretrain.objectives.batches import NEGATIVE_ATTEMPTS
from pretrain.objectives.contrastive import contrastive_inputs
from pretrain.regions.types import Regions
from pretrain.shards.damage import DAMAGE_COUNTER, with_replacements
from pretrain.shards.mixture import Mixture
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


class RetrievalBatches:
    """The stream of captions, each with its own image and with wrong partners for both."""

    def __init__(
        self,
        shards: Shards,
        excluded: Numbers,
        packer: Packer,
        config: RankingConfig,
        seed: int,
        group_size: int | None = None,
    ) -> None:
        """With a `group_size`, batches also serve the contrastive loss, in groups of this many samples."""
        captioned = np.flatnonzero(list(map(len, shards.captions_of(range(shards.image_count)))))
        images = np.setdiff1d(captioned, np.asarray(excluded, np.int64))
        if len(images) < 2:
            raise InputError(f"{shards}: retrieval needs at least two images with captions")
        self.shards, self.packer, self.seed, self.group_size = shards, packer, seed, group_size
        self.mixture = Mixture(shards, seed, excluded_images=excluded)
        log.info(f"{shards}: {len(self):,} captions of {len(images):,} images")
        self.random_images = config.random_images or _RANDOM_IMAGES[config.loss]
        self.other_captions = 2 if config.loss == "softmax" else 0
        """How many captions an image meets beside its own: a random one, and then a neighbour's."""
        if self.other_captions:
            self.neighbours = _neighbours(shards, images, config.neighbours)

    def __len__(self) -> int:
        return len(self.mixture)

    def __getitem__(self, positions: Indices) -> RetrievalBatch:
        samples, replaced = with_replacements(self._read, positions, self.seed)
        images, texts, present, own_images = zip(*samples, strict=True)
        rows, image_count, text_count = np.arange(len(samples))[:, None], len(images[0]), len(texts[0])
        image_of = rows * image_count + np.pad(np.arange(image_count), (0, self.other_captions))
        text_of = rows * text_count + np.pad(np.arange(text_count), (self.random_images, 0))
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
        """Draw each sample's negatives, and again wherever the caption reads like one of the image's own."""
        shards, last_image = self.shards, self.random_images
        captions = self.mixture.captions_at(positions)[:, None].repeat(
            1 + last_image + self.other_captions, 1
        )
        images = np.array(shards.images_of(captions[:, 0]))[:, None].repeat(captions.shape[1], 1)
        present = np.zeros(images.shape, bool)
        present[:, 0] = True
        for pair in range(1, images.shape[1]):
            for attempt in range(NEGATIVE_ATTEMPTS):
                if not len(rows := np.flatnonzero(~present[:, pair])):
                    break
                keys = positions[rows], (pair - 1) * NEGATIVE_ATTEMPTS + attempt
                if pair <= last_image:
                    images[rows, pair] = shards.images_of(self.mixture.random_captions_near(*keys))
                elif pair == last_image + 1:
                    captions[rows, pair] = self.mixture.random_captions_near(*keys)
                else:
                    captions[rows, pair] = self._captions_of_neighbours(images[rows, 0], *keys)
                present[rows, pair] = ~np.array(shards.have_text_of(images[rows, pair], captions[rows, pair]))
        # Up to the column of the last image, every pair has the sample's own caption.
        return DrawnPairs(images[:, : last_image + 1], captions[:, last_image:], present)

    def _captions_of_neighbours(self, images: Indices, *keys: ArrayLike) -> Indices:
        columns = below(self.neighbours.shape[1], self.seed, Stream.NEIGHBOUR, *keys)
        theirs = self.shards.captions_of(self.neighbours[images, columns])
        firsts, counts = np.array([(each.start, len(each)) for each in theirs]).T
        return firsts + below(counts, self.seed, Stream.NEIGHBOURS_CAPTION, *keys)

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


def check_captioned(shards: Shards) -> None:
    for folder, captions in zip(shards.folders, shards.captions_per_set, strict=True):
        if not captions:
            raise InputError(f"{folder}: holds no captions; retrieval needs shards made with --captions")


def _neighbours(shards: Shards, images: Indices, count: int) -> Indices:
    """Find neighbours among `images` alone, with a row for every image of the shards."""
    rows = nearest(mean_features(shards, images), count, own_device(), exact=is_legacy_run())
    neighbours = np.zeros((shards.image_count, rows.shape[1]), np.int64)
    neighbours[images] = images[rows]
    return neighbours
