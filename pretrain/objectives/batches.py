"""Pretraining batches, as a function of positions in the stream of (image, caption) pairs."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pretrain.common.rng import Stream, hash_keys, uniform
from pretrain.model.config import ModelConfig
from pretrain.model.filler import filled_inputs, filled_labels, input_sizes
from pretrain.model.packing import Indices, RegionInput, TextInput, pack_regions, pack_text, usual_grid_step
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.config import TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.extra import ObjectiveInputs
from pretrain.objectives.masking import NO_TARGET, Marks, mask_regions, mask_text
from pretrain.regions.types import Regions
from pretrain.shards.damage import DAMAGE_TALLY, with_stand_ins
from pretrain.shards.mixture import Mixture
from pretrain.shards.reader import GraphJson, Numbers, Shards

# A pair stays positive if this many draws find no caption unlike its image's own.
NEGATIVE_ATTEMPTS = 32


class PretrainingBatch(NamedTuple):
    text: TextInput
    regions: RegionInput
    token_labels: Tensor  # [token targets]
    token_objectives: Tensor  # [token targets, TEXT_OBJECTIVES], one-hot
    region_classes: Tensor | None  # [region targets, K], where the shards have classes
    region_values: Tensor  # [region targets, K] probabilities of those, or else [region targets, F] features
    matches: Tensor  # [B], 1 where the caption is the image's own
    counts: dict[str, int]
    extra_targets: dict[str, Any] | None = None  # of each plug-in objective

    def sizes(self) -> dict[str, int]:
        return input_sizes(self.text, self.regions)

    def filled(self, capacity: Mapping[str, int]) -> Self:
        text, regions = filled_inputs(self.text, self.regions, capacity)
        classes = self.region_classes
        return self._replace(
            text=text,
            regions=regions,
            token_labels=filled_labels(self.token_labels, text.layout),
            token_objectives=filled_labels(self.token_objectives, text.layout),
            region_classes=None if classes is None else filled_labels(classes, regions.layout),
            region_values=filled_labels(self.region_values, regions.layout),
        )


class _Pair(NamedTuple):
    regions: Regions
    graph: GraphJson
    match: bool
    shard_set: int


class PretrainingBatches:
    """Masked and packed pairs at any positions. `extra` makes the targets of each plug-in objective."""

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
    ) -> None:
        self.shards, self.tokenizer = shards, tokenizer
        self.model, self.objectives, self.seed, self.extra = model, objectives, seed, extra or {}
        self.mixture = Mixture(shards, seed, weights, excluded_images)
        self.grid_step = usual_grid_step()
        self._set_ends = np.cumsum(shards.captions_per_set)
        self._set_tallies = _set_tallies(shards)

    def __len__(self) -> int:
        return len(self.mixture)

    @property
    def tallies(self) -> list[str]:
        """What a batch counts besides its targets: the pairs of each set, and those that were damaged."""
        return list(self._tally([], 0))

    def __getitem__(self, positions: Indices) -> PretrainingBatch:
        pairs, stand_ins = with_stand_ins(self._read, positions, self.seed)
        images, graphs = [pair.regions for pair in pairs], [pair.graph for pair in pairs]
        matches = np.array([pair.match for pair in pairs])

        # Negatives are masked like the others, or the masks would give the match away. They have no targets.
        tokens = self.tokenizer.encode([graph["text"] for graph in graphs], self.model.max_tokens)
        masked = mask_text(graphs, tokens, positions, self.seed, self.objectives, self.tokenizer)
        token_targets = (masked.objectives != NO_TARGET) & matches.repeat(tokens.lengths)
        token_objectives = masked.objectives[token_targets, None] == np.arange(len(TEXT_OBJECTIVES))

        region_counts = np.array([len(image.boxes) for image in images])
        chosen, hidden = mask_regions(region_counts, positions, self.seed, self.objectives.rate("region"))
        region_targets = chosen & matches.repeat(region_counts)
        region_classes, region_values = _region_labels(images, region_targets)

        extra_targets, extra_counts = {}, {}
        for name, targets_of in self.extra.items():
            seeds = hash_keys(self.seed, zlib.crc32(name.encode()), positions)
            unmasked = ObjectiveInputs(
                images, graphs, matches, tokens.ids, token_targets, region_targets, seeds
            )
            extra_targets[name], extra_counts[name] = targets_of(unmasked)

        return PretrainingBatch(
            text=pack_text(masked.ids, tokens.lengths, token_targets, self.grid_step),
            regions=pack_regions(images, self.model.image_token, hidden, region_targets, self.grid_step),
            token_labels=torch.from_numpy(tokens.ids[token_targets]),
            token_objectives=torch.from_numpy(token_objectives),
            region_classes=region_classes,
            region_values=region_values,
            matches=torch.from_numpy(matches.astype(np.int64)),
            counts={
                **dict(zip(TEXT_OBJECTIVES, token_objectives.sum(0).tolist(), strict=True)),
                "region": len(region_values),
                "matching": len(positions),
                **self._tally([pair.shard_set for pair in pairs], stand_ins),
                **extra_counts,
            },
            extra_targets=extra_targets or None,
        )

    def negatives_at(self, positions: Indices) -> Marks:
        """Whether each negative that is wanted there was found."""
        return ~self.pairs_at(positions)[2][self._wants_negative(positions)]

    def _wants_negative(self, positions: Indices) -> Marks:
        return uniform(self.seed, Stream.IS_NEGATIVE, positions) < self.objectives.rate("matching")

    def pairs_at(self, positions: Indices) -> tuple[Indices, Indices, Marks]:
        """The image at each position, the caption that it is shown with, and whether that is its own."""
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

    def _read(self, positions: Indices) -> list[_Pair | None]:
        images, captions, matches = self.pairs_at(positions)
        sets = np.searchsorted(self._set_ends, captions, side="right")
        pairs = zip(self.shards.pairs_or_none(images, captions), matches.tolist(), sets.tolist(), strict=True)
        return [pair and _Pair(*pair, match, shard_set) for pair, match, shard_set in pairs]

    def _tally(self, sets: Sequence[int], stand_ins: int) -> dict[str, int]:
        counts = {name: sets.count(number) for number, name in enumerate(self._set_tallies)}
        return counts | {DAMAGE_TALLY: stand_ins} if self.shards.allowance else counts


def _set_tallies(shards: Shards) -> list[str]:
    """Named by corpus, as the sets may move between the attempts of a run."""
    names = [re.sub(r"\W+", "_", manifest.corpus) for manifest in shards.manifests]
    if len(set(names)) < len(names):
        names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
    return [f"{name}_pairs" for name in names] if len(names) > 1 else []


def _region_labels(images: Sequence[Regions], targets: Marks) -> tuple[Tensor | None, Tensor]:
    def gather(field: str) -> Tensor:
        return torch.from_numpy(np.concatenate([getattr(image, field) for image in images])[targets])

    if images[0].class_ids is None:
        return None, gather("features")
    # Shards keep the likeliest classes only, and a lone label becomes a certainty.
    probabilities = gather("class_probabilities").float().clamp(min=1e-12)
    return gather("class_ids").long(), probabilities / probabilities.sum(1, keepdim=True)
