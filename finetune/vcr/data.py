"""Batches of questions, each with its choices and its image's regions."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from finetune.batches import ExampleBatches
from finetune.data import Examples
from finetune.model import ABSENT, is_hit
from finetune.vcr.files import Question
from finetune.vcr.model import Choice, VcrModel, as_one_text, pack_choices
from pretrain.common.accuracy import Metrics, percent
from pretrain.common.rng import Indices
from pretrain.engine.task import Forward
from pretrain.inference.outputs import write_table
from pretrain.model.shared_pairs import SharedPairs
from pretrain.regions.types import Regions
from pretrain.shards.damage import DAMAGE_COUNTER
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

log = logging.getLogger(__name__)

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
        model: VcrModel,
        examples: Examples[Question],
        seed: int | None = None,
    ) -> None:
        if not model.knows_rationales and any(question.rationales for question in examples.items):
            log.warning("the rationales are left out, as the model's training questions have none")
            examples = replace(examples, items=[replace(each, rationales=[]) for each in examples.items])
        super().__init__(shards, model.packer, examples, seed)
        self.objects, self.labelled = objects, examples.labelled
        self.answers = max((len(question.answers) for question in self.items), default=0)
        self.rationales = max((len(question.rationales) for question in self.items), default=0)
        groups = 1 + bool(self.rationales) * (1 if self.labelled else self.answers)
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
        targets, choices = np.zeros(present.shape, np.float32), [_NO_CHOICE] * present.size
        for row, number in enumerate(numbers):
            for group, (context, sentences, label) in enumerate(self._groups(self.items[number])):
                first = (row * self.shape[0] + group) * self.shape[1]
                choices[first : first + len(sentences)] = [(context, sentence) for sentence in sentences]
                present[row, group, : len(sentences)] = True
                if self.labelled:
                    targets[row, group, label] = 1
        counts = {"answer": len(numbers), "rationale": int(targets[:, 1:].sum()), DAMAGE_COUNTER: replaced}
        numbered, marked, wanted = map(torch.from_numpy, (numbers, present, targets))
        return VcrBatch(pack_choices(self.packer, choices, images), numbered, marked, wanted, counts)

    def predict_batch(self, model: Forward, batch: VcrBatch) -> Tensor:
        return choice_scores(model, batch).flatten(1)

    def score(self, predictions: Tensor) -> Metrics:
        """Compute Q→A, QA→R given the true answer, and Q→AR, which needs both right, in percent."""
        scores, images = predictions.unflatten(1, self.shape), self.examples.originals
        labels = torch.tensor([(each.answer, each.rationale or 0) for each in self.items])
        answered, explained = (
            is_hit(scores[:, group], labels[:, group, None] == torch.arange(scores.shape[2])).numpy()
            for group in (0, -1)
        )
        answers, rationales = np.array([(len(each.answers), len(each.rationales)) for each in self.items]).T
        metrics = percent("q_a", answered, 1 / answers, images)
        if (rows := np.flatnonzero(rationales)).size:
            chances = 1 / rationales[rows]
            metrics |= percent("qa_r", explained[rows], chances, images[rows])
            metrics |= percent("q_ar", (answered & explained)[rows], chances / answers[rows], images[rows])
        return metrics | {"questions": len(self)}

    def write(self, predictions: Tensor, path: Path) -> None:
        """Write the leaderboard's table of each choice's probability. An absent choice is empty."""
        answers, rationales = range(self.answers), range(self.rationales)
        cells = {f"answer_{i}": (0, i) for i in answers}
        cells |= {f"rationale_conditioned_on_a{i}_{j}": (1 + i, j) for i in answers for j in rationales}
        scores = predictions.unflatten(1, self.shape)
        shares = scores.softmax(2).masked_fill(scores == ABSENT, -1).tolist()
        rows = (
            [question.id, *(None if own[g][k] < 0 else float(f"{own[g][k]:.8g}") for g, k in cells.values())]
            for question, own in zip(self.items, shares, strict=True)
        )
        write_table(path, ["annot_id", *cells], rows)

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


def choice_scores(model: Forward, batch: VcrBatch) -> Tensor:
    """Score [B, G, K] choices: the first group by the head for answers, the others by that for rationales."""
    both = model(batch.pairs).view(*batch.present.shape, 2)
    return torch.cat([both[:, :1, :, 0], both[:, 1:, :, 1]], 1).masked_fill(~batch.present, ABSENT)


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
