"""Pretraining batches, as a function of positions in the stream of (image, caption) pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain.draws import Purpose, uniform
from pretrain.model.config import ModelConfig
from pretrain.model.packing import Indices, RegionInput, TextInput, pack_regions, pack_text
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.config import TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.masking import NO_TARGET, Marks, mask_regions, mask_text
from pretrain.regions.types import Regions
from pretrain.shards.order import PairOrder
from pretrain.shards.reader import Shards

# A pair stays positive if this many draws find no caption unlike its image's own.
_NEGATIVE_ATTEMPTS = 32


class PretrainingBatch(NamedTuple):
    text: TextInput
    regions: RegionInput
    token_labels: Tensor  # [token targets]
    token_objectives: Tensor  # [token targets, TEXT_OBJECTIVES], one-hot
    region_classes: Tensor | None  # [region targets, K], where the shards have classes
    region_values: Tensor  # [region targets, K] probabilities of those, or else [region targets, F] features
    matches: Tensor  # [B], 1 where the caption is the image's own
    counts: dict[str, int]


class PretrainingBatches:
    def __init__(
        self,
        shards: Shards,
        tokenizer: Tokenizer,
        model: ModelConfig,
        objectives: ObjectivesConfig,
        seed: int,
    ) -> None:
        self.shards, self.tokenizer = shards, tokenizer
        self.model, self.objectives, self.seed = model, objectives, seed
        self.order = PairOrder(shards.caption_count, seed)
        self._set_ends = np.cumsum(shards.captions_per_set)

    def __len__(self) -> int:
        return self.shards.caption_count

    def __getitem__(self, positions: Indices) -> PretrainingBatch:
        image_numbers, captions, matches = self.pairs_at(positions)
        graphs = [self.shards.graph(caption) for caption in captions.tolist()]
        images = [self.shards.regions(image) for image in image_numbers]

        # Negatives are masked like the others, or the masks would give the match away. They have no targets.
        tokens = self.tokenizer.encode([graph["text"] for graph in graphs], self.model.max_tokens)
        masked = mask_text(graphs, tokens, positions, self.seed, self.objectives, self.tokenizer)
        token_targets = (masked.objectives != NO_TARGET) & matches.repeat(tokens.lengths)
        token_objectives = masked.objectives[token_targets, None] == np.arange(len(TEXT_OBJECTIVES))

        region_counts = np.array([len(image.boxes) for image in images])
        chosen, hidden = mask_regions(region_counts, positions, self.seed, self.objectives.rate("region"))
        region_targets = chosen & matches.repeat(region_counts)
        region_classes, region_values = _region_labels(images, region_counts, region_targets)

        return PretrainingBatch(
            text=pack_text(masked.ids, tokens.lengths, token_targets),
            regions=pack_regions(images, self.model.image_token, hidden, region_targets),
            token_labels=torch.from_numpy(tokens.ids[token_targets]),
            token_objectives=torch.from_numpy(token_objectives),
            region_classes=region_classes,
            region_values=region_values,
            matches=torch.from_numpy(matches.astype(np.int64)),
            counts={
                **dict(zip(TEXT_OBJECTIVES, token_objectives.sum(0).tolist(), strict=True)),
                "region": len(region_values),
                "matching": len(positions),
            },
        )

    def pairs_at(self, positions: Indices) -> tuple[list[int], Indices, Marks]:
        """The image at each position, the caption that it is shown with, and whether that is its own."""
        captions = self.order.pairs_at(positions)
        images = [self.shards.image_of(caption) for caption in captions.tolist()]
        corpora = np.searchsorted(self._set_ends, captions, side="right")
        matches = np.ones(len(positions), bool)
        wanted = uniform(self.seed, Purpose.IS_NEGATIVE, positions) < self.objectives.rate("matching")
        for attempt in range(_NEGATIVE_ATTEMPTS):
            pending = np.flatnonzero(wanted & matches)
            if not len(pending):
                break
            candidates = self.order.random_pairs_near(positions[pending], attempt)
            # A caption from another corpus would give itself away by its style. It is folded into ours.
            sizes = np.array(self.shards.captions_per_set)[corpora[pending]]
            firsts = self._set_ends[corpora[pending]] - sizes
            candidates = firsts + (candidates - firsts) % sizes
            for sample, candidate in zip(pending.tolist(), candidates.tolist(), strict=True):
                if not self.shards.has_text_of(images[sample], candidate):
                    captions[sample], matches[sample] = candidate, False
        return images, captions, matches


def _region_labels(
    images: Sequence[Regions], counts: Indices, targets: Marks
) -> tuple[Tensor | None, Tensor]:
    marks = np.split(targets, np.cumsum(counts)[:-1])

    def gather(field: str) -> Tensor:
        rows = [getattr(image, field)[marked] for image, marked in zip(images, marks, strict=True)]
        return torch.from_numpy(np.concatenate(rows))

    if images[0].class_ids is None:
        return None, gather("features")
    # Shards keep the likeliest classes only, and a lone label becomes a certainty.
    probabilities = gather("class_probabilities").float().clamp(min=1e-12)
    return gather("class_ids").long(), probabilities / probabilities.sum(1, keepdim=True)
