"""Batches of phrases with their candidates, and what a model chooses for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.examples import ImageExamples
from finetune.grounding.examples import Example, images_of
from finetune.grounding.metric import HIT
from finetune.inference import map_examples
from pretrain.common.tensors import nan_unless_finite, require_finite
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward
from pretrain.model.filler import filled_inputs, input_sizes
from pretrain.model.packing import Indices, Packer, RegionInput, TextInput
from pretrain.shards.damage import DAMAGE_TALLY
from pretrain.shards.reader import Shards


class GroundingBatch(NamedTuple):
    text: TextInput
    regions: RegionInput
    numbers: Tensor  # [B], of the examples
    targets: Tensor  # [B, K]: a candidate's overlap with the true box, or 0 if that is no hit
    counts: dict[str, int]

    def sizes(self) -> dict[str, int]:
        return input_sizes(self.text, self.regions)

    def filled(self, capacity: Mapping[str, int]) -> Self:
        text, regions = filled_inputs(self.text, self.regions, capacity)
        targets = F.pad(self.targets, (0, _candidate_cells(regions) - self.targets.shape[1]))
        return self._replace(text=text, regions=regions, targets=targets)


def _candidate_cells(regions: RegionInput) -> int:
    return regions.layout.output_grid.occupied.shape[1] - 1


class GroundingBatches:
    def __init__(self, shards: Shards, packer: Packer, examples: Sequence[Example], seed: int | None = None):
        self.packer, self.stream = packer, ImageExamples(shards, images_of(examples), seed)
        self.phrases = [example.expression.phrase for example in examples]
        self.overlaps = [example.overlaps for example in examples]

    def __len__(self) -> int:
        return len(self.stream)

    def __getitem__(self, positions: Indices) -> GroundingBatch:
        numbers, images, replaced = self.stream.read(positions)
        text, regions = self.packer.pack([self.phrases[n] for n in numbers], images, all_regions=True)
        targets = np.zeros((len(numbers), _candidate_cells(regions)), np.float32)
        for row, number in zip(targets, numbers, strict=True):
            overlaps = self.overlaps[number]
            row[: len(overlaps)] = overlaps * (overlaps >= HIT)
        counts = {"grounding": len(numbers), DAMAGE_TALLY: replaced}
        return GroundingBatch(text, regions, torch.from_numpy(numbers), torch.from_numpy(targets), counts)


@torch.no_grad()
def best_candidates(
    model: Forward, batches: GroundingBatches, ranks: Ranks, batch_size: int, workers: int | None = None
) -> tuple[list[int], list[float]]:
    """For each example in order, the chosen candidate and its probability."""

    def best(batch: GroundingBatch) -> Tensor:
        scores = model(batch.text, batch.regions)
        return nan_unless_finite(torch.stack(scores.softmax(1).max(1), 1), scores)

    probabilities, chosen = require_finite(map_examples(best, batches, ranks, batch_size, workers)).T
    return chosen.long().tolist(), probabilities.tolist()
