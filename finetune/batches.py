"""Batches of questions with their images' regions, read from the shards on demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.answers import Targets
from finetune.questions import Question
from pretrain.draws import Purpose, permute
from pretrain.errors import InputError
from pretrain.model.config import ModelConfig
from pretrain.model.packing import Indices, RegionInput, TextInput, pack_regions, pack_text, places_of
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import Regions
from pretrain.shards.lookup import ImageLookup
from pretrain.shards.reader import Shards


class VqaBatch(NamedTuple):
    text: TextInput
    regions: RegionInput
    target_cells: Tensor  # [2, entries]: a sample and an answer
    target_scores: Tensor  # [entries]
    counts: dict[str, int]


def find_images(questions: Sequence[Question], source: Path, shards: Shards) -> Indices:
    """The number in `shards` of each question's image."""
    lookup = ImageLookup(shards.records())
    names = list(dict.fromkeys(question.image_id for question in questions))
    try:
        numbers = dict(zip(names, lookup.find_all(names), strict=True))
    except InputError as error:
        raise InputError(f"{source}, against {shards}: {error}") from error
    return np.array([numbers[question.image_id] for question in questions])


def pack_inputs(
    texts: Sequence[str], images: Sequence[Regions], tokenizer: Tokenizer, config: ModelConfig
) -> tuple[TextInput, RegionInput]:
    tokens = tokenizer.encode(texts, config.max_tokens)
    return pack_text(tokens.ids, tokens.lengths), pack_regions(images, config.image_token)


@dataclass
class VqaBatches:
    shards: Shards
    tokenizer: Tokenizer
    config: ModelConfig
    texts: list[str]
    images: Indices
    targets: Targets | None = None
    seed: int | None = None
    """Shuffles each epoch. Without it, the questions come in order."""

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, positions: Indices) -> VqaBatch:
        epochs, numbers = np.divmod(positions, len(self))
        if self.seed is not None:
            numbers = permute(numbers, len(self), self.seed, Purpose.QUESTION_ORDER, epochs)
        image_numbers = self.images[numbers].tolist()
        regions = {number: self.shards.regions(number) for number in set(image_numbers)}
        inputs = pack_inputs(
            [self.texts[number] for number in numbers],
            [regions[number] for number in image_numbers],
            self.tokenizer,
            self.config,
        )
        return VqaBatch(*inputs, *self._targets_of(numbers), counts={"answer": len(numbers)})

    def _targets_of(self, numbers: Indices) -> tuple[Tensor, Tensor]:
        if self.targets is None:
            return torch.empty(2, 0, dtype=torch.int64), torch.empty(0)
        starts = self.targets.starts[numbers]
        samples, places = places_of(self.targets.starts[numbers + 1] - starts)
        entries = starts[samples] + places
        cells = np.stack([samples, self.targets.answers[entries]])
        return torch.from_numpy(cells), torch.from_numpy(self.targets.scores[entries])
