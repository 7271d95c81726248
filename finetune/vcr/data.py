"""Batches of questions, each with its choices and its image's regions."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from finetune.data import ExampleBatches, Examples
from finetune.vcr.files import Question
from finetune.vcr.model import Choice, as_one_text, pack_choices
from pretrain.model.packing import Indices, Packer
from pretrain.model.shared_pairs import SharedPairs
from pretrain.regions.types import Regions
from pretrain.shards.damage import DAMAGE_COUNTER
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

MAX_REGIONS = 99  # and [IMG]

_NO_CHOICE: Choice = ([""], "")


class VcrBatch(NamedTuple):
    """Questions with G groups of K choices each: first the answers, then the rationales after an answer."""

    pairs: SharedPairs
    numbers: Tensor  # [B], of the examples
    present: Tensor  # [B, G, K]; false where a question has fewer choices than others
    targets: Tensor  # [B, G, K]
    counts: dict[str, int]

    def sizes(self) -> dict[str, int]:
        return self.pairs.sizes()

    def filled(self, capacity: Mapping[str, int]) -> Self:
        return self._replace(pairs=self.pairs.filled(capacity))


class VcrBatches(ExampleBatches[Question]):
    """Questions with their choices. Rationales follow the true answer, or without labels every answer."""

    def __init__(
        self,
        shards: Shards,
        objects: Shards | None,
        packer: Packer,
        examples: Examples[Question],
        seed: int | None = None,
        *,
        labelled: bool = True,
    ) -> None:
        super().__init__(shards, packer, examples, seed)
        self.objects, self.labelled = objects, labelled
        self.answers = max((len(question.answers) for question in self.items), default=0)
        self.rationales = max((len(question.rationales) for question in self.items), default=0)
        groups = 1 + bool(self.rationales) * (1 if labelled else self.answers)
        self.shape = groups, max(self.answers, self.rationales)
        self.pairs_per_example = groups * self.shape[1]

        found = self.images
        if objects and self.items:
            names, places = [each.image for each in self.items], [each.place for each in self.items]
            found = ImageResolver(objects).find(names, "the questions", places)
        self.object_images = dict(zip(self.images.tolist(), found.tolist(), strict=True))
        """For each image, its number in `objects`."""

    def __getitem__(self, positions: Indices) -> VcrBatch:
        numbers, images, replaced = self.read(positions)
        if self.objects:
            given = self.objects.regions_of([self.object_images[image] for image in self.images[numbers]])
            images = list(map(join_regions, images, given))
        present = np.zeros((len(numbers), *self.shape), bool)
        targets, choices = np.zeros(present.shape, np.float32), list[Choice]()
        for row, number in enumerate(numbers):
            groups = list(self._groups(self.items[number]))
            for group, (context, sentences, label) in enumerate(groups):
                choices += [(context, sentence) for sentence in sentences]
                choices += [_NO_CHOICE] * (self.shape[1] - len(sentences))
                present[row, group, : len(sentences)] = True
                if self.labelled:
                    targets[row, group, label] = 1
            choices += [_NO_CHOICE] * (self.shape[0] - len(groups)) * self.shape[1]
        counts = {"answer": len(numbers), "rationale": int(targets[:, 1:].sum()), DAMAGE_COUNTER: replaced}
        numbered, marked, wanted = map(torch.from_numpy, (numbers, present, targets))
        return VcrBatch(pack_choices(self.packer, choices, images), numbered, marked, wanted, counts)

    @property
    def texts(self) -> list[str]:
        groups = (group for question in self.items for group in self._groups(question))
        return [
            as_one_text((context, sentence)) for context, sentences, _ in groups for sentence in sentences
        ]

    def _groups(self, question: Question) -> Iterator[tuple[list[str], list[str], int | None]]:
        yield [question.text], question.answers, question.answer
        for number, answer in enumerate(question.answers if question.rationales else ()):
            if not self.labelled or number == question.answer:
                yield [question.text, answer], question.rationales, question.rationale


def join_regions(detected: Regions, given: Regions) -> Regions:
    """Put the given boxes after the detections. If that makes too many, detections are dropped first."""
    kept = max(0, MAX_REGIONS - len(given.boxes))
    rescaled = (given.boxes * np.tile(detected.image_size / given.image_size, 2)).astype(np.float32)
    return Regions(
        detected.image_size,
        np.concatenate([detected.boxes[:kept], rescaled[:MAX_REGIONS]]),
        np.concatenate([detected.features[:kept], given.features[:MAX_REGIONS]]),
        pooled=detected.pooled,
    )
