"""Batches of questions with their images' regions, read from the shards on demand."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from finetune.examples import ImageExamples
from finetune.vqa.answers import Targets
from finetune.vqa.key_objects import KeyObjects
from finetune.vqa.models.inputs import Packer
from pretrain.model.filler import extended, filled_inputs, input_sizes
from pretrain.model.packing import Indices, RegionInput, TextInput, places_of
from pretrain.shards.damage import DAMAGE_TALLY
from pretrain.shards.reader import Shards


class VqaBatch(NamedTuple):
    text: TextInput
    regions: RegionInput
    numbers: Tensor  # [B], of the questions
    target_cells: Tensor  # [2, entries]: a sample and an answer
    target_scores: Tensor  # [entries]
    counts: dict[str, int]
    priors: Tensor | None = None  # [B, A], for LMH
    key_objects: Tensor | None = None  # [B, K], for AttReg

    def dense_targets(self, logits: Tensor) -> Tensor:
        samples, answers = self.target_cells
        cells, dense = samples * logits.shape[1] + answers, logits.new_zeros(logits.numel())
        # The maximum, as filler entries are zeros in the first cell, which may also hold a real one.
        return dense.scatter_reduce_(0, cells, self.target_scores, "amax").view(logits.shape)

    def sizes(self) -> dict[str, int]:
        return input_sizes(self.text, self.regions) | {"entries": len(self.target_scores)}

    def filled(self, capacity: Mapping[str, int]) -> Self:
        """Not with key objects: AttReg's count is known too late for a CUDA graph."""
        text, regions = filled_inputs(self.text, self.regions, capacity)
        return self._replace(
            text=text,
            regions=regions,
            target_cells=F.pad(self.target_cells, (0, capacity["entries"] - len(self.target_scores))),
            target_scores=extended(self.target_scores, capacity["entries"]),
        )


class Priors(NamedTuple):
    type_of_question: Indices
    of_type: NDArray[np.float32]  # [types, A]


@dataclass
class VqaBatches:
    shards: Shards
    packer: Packer
    texts: list[str]
    images: Indices
    targets: Targets | None = None
    seed: int | None = None
    """For training: shuffles each epoch. Without it, an image's questions come together."""
    priors: Priors | None = None
    key_objects: KeyObjects | None = None

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, positions: Indices) -> VqaBatch:
        numbers, images, replaced = self._stream.read(positions)
        batch = VqaBatch(
            *self.packer.pack([self.texts[number] for number in numbers], images),
            torch.from_numpy(numbers),
            *self._targets_of(numbers),
            counts={"answer": len(numbers), DAMAGE_TALLY: replaced},
        )
        if self.priors:
            priors = self.priors.of_type[self.priors.type_of_question[numbers]]
            batch = batch._replace(priors=torch.from_numpy(priors))
        if self.key_objects:
            marks = torch.from_numpy(self.key_objects.among(numbers.tolist(), images))
            spare_cells = self.packer.present(batch.regions).shape[1] - marks.shape[1]
            batch = batch._replace(key_objects=F.pad(marks, (0, spare_cells)))
        return batch

    @cached_property
    def _stream(self) -> ImageExamples:
        return ImageExamples(self.shards, self.images, self.seed)

    def _targets_of(self, numbers: Indices) -> tuple[Tensor, Tensor]:
        if self.targets is None:
            return torch.empty(2, 0, dtype=torch.int64), torch.empty(0)
        starts = self.targets.starts[numbers]
        samples, places = places_of(self.targets.starts[numbers + 1] - starts)
        entries = starts[samples] + places
        cells = np.stack([samples, self.targets.answers[entries]])
        return torch.from_numpy(cells), torch.from_numpy(self.targets.scores[entries])
