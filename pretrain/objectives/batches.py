"""Pretraining batches, as a function of positions in the stream of (image, caption) pairs."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pretrain.common.rng import Indices, Stream, hash_keys, uniform
from pretrain.model.config import ModelConfig
from pretrain.model.filler import filled_inputs, filled_labels, input_sizes
from pretrain.model.packing import (
    PackedIndex,
    RegionInput,
    TextInput,
    pack_regions,
    pack_text,
    rows_of_samples,
    usual_grid_step,
)
from pretrain.model.shared_pairs import Pairing
from pretrain.model.tokenizer import Tokenizer
from pretrain.model.vectors import StoredEmbeddings
from pretrain.objectives.config import TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.contrastive import contrastive_inputs, false_pairs
from pretrain.objectives.extra import ObjectiveInputs
from pretrain.objectives.masking import NO_TARGET, Mask, mask_regions, mask_text
from pretrain.regions.types import Regions
from pretrain.shards.damage import DAMAGE_COUNTER, with_replacements
from pretrain.shards.mixture import Mixture, ReadAhead
from pretrain.shards.order import ONE_LANE, OrderConfig
from pretrain.shards.reader import GraphJson, Numbers, Shards

# A pair stays positive if this many draws find no caption unlike its image's own.
NEGATIVE_ATTEMPTS = 32


class PretrainingBatch(NamedTuple):
    """The model's inputs and every loss's targets, for B images that make P pairs.

    Without the contrastive objective, each image has one text, and P is B. With it, `text` holds each image's
    own caption twice, masked and then whole, and `pairing` makes the B true pairs and then the false ones.
    """

    text: TextInput
    regions: RegionInput
    token_labels: Tensor  # [token targets]
    token_objectives: Tensor  # [token targets, TEXT_OBJECTIVES], one-hot
    region_classes: Tensor | None  # [region targets, K], where the shards have classes
    region_values: Tensor  # [region targets, K] probabilities of those, or else [region targets, F] features
    matches: Tensor  # [P], 1 where the caption is the image's own
    counts: dict[str, int]
    extra_targets: dict[str, Any] | None = None  # of each plug-in objective
    pairing: Pairing | None = None
    stored: StoredEmbeddings | None = None
    negatives: Tensor | None = None  # [B, B], the captions that each image is contrasted with

    def pair_layouts(self) -> tuple[PackedIndex, PackedIndex]:
        """The layouts of both streams in co-attention, whose targets the labels follow."""
        text, regions = self.pairing or (self.text, self.regions)
        return text.layout, regions.layout

    def sizes(self) -> dict[str, int]:
        return input_sizes(self.text, self.regions) | (self.pairing.sizes() if self.pairing else {})

    def filled(self, capacity: Mapping[str, int]) -> Self:
        text, regions = filled_inputs(self.text, self.regions, capacity)
        pairing = self.pairing and self.pairing.filled(capacity)
        batch = self._replace(text=text, regions=regions, pairing=pairing)
        (text_layout, region_layout), classes = batch.pair_layouts(), self.region_classes
        return batch._replace(
            token_labels=filled_labels(self.token_labels, text_layout),
            token_objectives=filled_labels(self.token_objectives, text_layout),
            region_classes=None if classes is None else filled_labels(classes, region_layout),
            region_values=filled_labels(self.region_values, region_layout),
        )


class _Sample(NamedTuple):
    """An image and the caption that is read with it, at one position of the stream."""

    image: int
    regions: Regions
    graph: GraphJson
    match: bool
    shard_set: int


class PretrainingBatches:
    """The source of masked and packed batches, at any positions of the stream.

    `extra` makes the targets of each plug-in objective. `group_size` turns the contrastive objective on:
    each position is then a true pair, and the false pairs are made within each group of that many.
    """

    def __init__(
        self,
        shards: Shards,
        tokenizer: Tokenizer,
        model: ModelConfig,
        objectives: ObjectivesConfig,
        seed: int,
        weights: Sequence[float] = (),
        excluded_images: Numbers = (),
        extra: Mapping[str, Callable[[ObjectiveInputs], tuple[Any, int]]] | None = None,
        group_size: int | None = None,
        order: OrderConfig = ONE_LANE,
    ) -> None:
        self.shards, self.tokenizer, self.group_size = shards, tokenizer, group_size
        self.model, self.objectives, self.seed, self.extra = model, objectives, seed, extra or {}
        order = replace(order, group_size=group_size or 1)
        self.mixture = Mixture(shards, seed, weights, excluded_images, order)
        self.locality = ReadAhead(self.mixture, shards)
        self.grid_step = usual_grid_step()
        self._set_ends = np.cumsum(shards.captions_per_set)
        self._set_counters = _counter_names(shards)

    def __len__(self) -> int:
        return len(self.mixture)

    @property
    def counters(self) -> list[str]:
        """What a batch counts besides its targets: the pairs of each set, and those that were damaged."""
        return list(self._count_pairs([], 0))

    def __getitem__(self, positions: Indices) -> PretrainingBatch:
        samples, replaced = with_replacements(self._read, positions, self.seed)
        _, images, graphs, own_captions, sets = zip(*samples, strict=True)
        is_true = np.array(own_captions)

        # False pairs are masked like the others, or the masks would give them away. They have no targets.
        tokens = self.tokenizer.encode([graph["text"] for graph in graphs], self.model.max_tokens)
        masked = mask_text(graphs, tokens, positions, self.seed, self.objectives, self.tokenizer)
        token_targets = (masked.objectives != NO_TARGET) & is_true.repeat(tokens.lengths)
        token_objectives = masked.objectives[token_targets, None] == np.arange(len(TEXT_OBJECTIVES))

        region_counts = np.array([len(image.boxes) for image in images])
        chosen, hidden = mask_regions(region_counts, positions, self.seed, self.objectives.rate("region"))
        region_targets = chosen & is_true.repeat(region_counts)
        region_classes, region_values = _region_labels(images, region_targets)

        ids, lengths, stored, negatives = masked.ids, tokens.lengths, None, None
        image_of = text_of = np.arange(len(samples))  # for each pair, the samples that give its two halves
        if self.group_size:
            ids, lengths = np.concatenate([ids, tokens.ids]), np.tile(lengths, 2)
            stored, negatives = self._contrastive_inputs(samples, self.group_size)
            false = false_pairs(negatives, np.array(sets), self.group_size, self.objectives.rate("matching"))
            image_of, text_of = np.hstack([(image_of, text_of), false])
        text = pack_text(ids, lengths, token_targets, self.grid_step)
        regions = pack_regions(images, self.model.image_token, hidden, region_targets, self.grid_step)
        matches = is_true[image_of] & (image_of == text_of)

        extra_targets, extra_counts = {}, {}
        for name, targets_of in self.extra.items():
            token_ids = tokens.ids[rows_of_samples(tokens.lengths, text_of)]
            is_repeat = np.arange(len(matches)) >= len(samples)
            inputs = ObjectiveInputs(
                [images[number] for number in image_of],
                [graphs[number] for number in text_of],
                matches,
                token_ids,
                np.pad(token_targets, (0, len(token_ids) - len(token_targets))),
                np.pad(region_targets, (0, region_counts[image_of[is_repeat]].sum())),
                hash_keys(self.seed, zlib.crc32(name.encode()), positions[image_of]) + is_repeat,
            )
            extra_targets[name], extra_counts[name] = targets_of(inputs)

        return PretrainingBatch(
            text=text,
            regions=regions,
            token_labels=torch.from_numpy(tokens.ids[token_targets]),
            token_objectives=torch.from_numpy(token_objectives),
            region_classes=region_classes,
            region_values=region_values,
            matches=torch.from_numpy(matches.astype(np.int64)),
            counts={
                **dict(zip(TEXT_OBJECTIVES, token_objectives.sum(0).tolist(), strict=True)),
                "region": len(region_values),
                "matching": len(matches),
                "contrastive": 0 if negatives is None else len(negatives),
                **self._count_pairs(sets, replaced),
                **extra_counts,
            },
            extra_targets=extra_targets or None,
            pairing=Pairing.of(text, regions, text_of, image_of, self.grid_step) if self.group_size else None,
            stored=stored,
            negatives=None if negatives is None else torch.from_numpy(negatives),
        )

    def negatives_at(self, positions: Indices) -> Mask:
        """Whether a false caption is found, for each position that wants one."""
        if self.group_size and self.objectives.weights.matching:
            samples, _ = with_replacements(self._read, positions, self.seed)
            return np.asarray(self._contrastive_inputs(samples, self.group_size)[1].any(1))
        return ~self.pairs_at(positions)[2][self._wants_negative(positions)]

    def pairs_at(self, positions: Indices) -> tuple[Indices, Indices, Mask]:
        """The image at each position, the caption that is read with it, and whether that is its own."""
        captions = self.mixture.captions_at(positions)
        images = np.array(self.shards.images_of(captions))
        matches, wanted = np.ones(len(positions), bool), self._wants_negative(positions)
        for attempt in range(NEGATIVE_ATTEMPTS):
            pending = np.flatnonzero(wanted & matches)
            if not len(pending):
                break
            candidates = self.mixture.random_captions_near(positions[pending], attempt)
            unlike = ~np.array(self.shards.have_text_of(images[pending], candidates))
            captions[pending[unlike]], matches[pending[unlike]] = candidates[unlike], False
        return images, captions, matches

    def _wants_negative(self, positions: Indices) -> Mask:
        rate = 0 if self.group_size else self.objectives.rate("matching")
        return uniform(self.seed, Stream.IS_NEGATIVE, positions) < rate

    def _read(self, positions: Indices) -> list[_Sample | None]:
        images, captions, matches = self.pairs_at(positions)
        sets = np.searchsorted(self._set_ends, captions, side="right")
        pairs = self.shards.pairs_or_none(images, captions)
        return [
            pair and _Sample(image, *pair, match, shard_set)
            for image, pair, match, shard_set in zip(
                images.tolist(), pairs, matches.tolist(), sets.tolist(), strict=True
            )
        ]

    def _contrastive_inputs(
        self, samples: Sequence[_Sample], group_size: int
    ) -> tuple[StoredEmbeddings, Mask]:
        numbers, images, graphs, *_ = zip(*samples, strict=True)
        return contrastive_inputs(self.shards, numbers, images, graphs, group_size)

    def _count_pairs(self, sets: Sequence[int], replaced: int) -> dict[str, int]:
        counts = {name: sets.count(number) for number, name in enumerate(self._set_counters)}
        return counts | {DAMAGE_COUNTER: replaced} if self.shards.allowance else counts


def _counter_names(shards: Shards) -> list[str]:
    """Name a counter of pairs for each shard set. By corpus, as folders may move between attempts."""
    names = [re.sub(r"\W+", "_", manifest.corpus) for manifest in shards.manifests]
    if len(set(names)) < len(names):
        names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
    return [f"{name}_pairs" for name in names] if len(names) > 1 else []


def _region_labels(images: Sequence[Regions], targets: Mask) -> tuple[Tensor | None, Tensor]:
    """The classes and probabilities of the masked regions, or without classes their features."""

    def gather(field: str) -> Tensor:
        return torch.from_numpy(np.concatenate([getattr(image, field) for image in images])[targets])

    if images[0].class_ids is None:
        return None, gather("features")
    # Shards keep the likeliest classes only, and a lone label becomes a certainty.
    probabilities = gather("class_probabilities").float().clamp(min=1e-12)
    return gather("class_ids").long(), probabilities / probabilities.sum(1, keepdim=True)
