"""Batches of questions, each with its choices and its image's regions."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from finetune.examples import ImageExamples, ImageFinder, shuffled_images
from finetune.vcr.files import Question, read_questions
from finetune.vcr.model import Choice, VcrModel, pack_choices
from pretrain.corpora.columns import TableOptions
from pretrain.model.packing import Packer
from pretrain.model.shared_pairs import SharedPairs
from pretrain.regions.types import Regions
from pretrain.shards.damage import DAMAGE_TALLY
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

MAX_REGIONS = 99  # and [IMG]

_NO_CHOICE: Choice = ([""], "")


class Example(NamedTuple):
    question: Question
    image: int
    objects: int
    """The same image's number in the shards of the metadata's boxes, if there are any."""


def read_examples(
    files: Sequence[Path], options: TableOptions, shards: Shards, objects: Shards | None, *, labelled: bool
) -> list[Example]:
    finders, examples = [ImageFinder(each) for each in filter(None, (shards, objects))], list[Example]()
    for path in files:
        questions = read_questions(path, options, labelled=labelled)
        names, places = [each.image for each in questions], [each.place for each in questions]
        found = [finder.find(names, path, places).tolist() for finder in finders]
        examples += map(Example, questions, found[0], found[-1])
    return examples


def drop_untrained_rationales(examples: list[Example], model: VcrModel) -> list[Example]:
    """Without their rationales, if the model's head for those was never trained."""
    if model.knows_rationales or not any(each.question.rationales for each in examples):
        return examples
    log.warning("the rationales are left out, as the model's training questions have none")
    return [each._replace(question=replace(each.question, rationales=[])) for each in examples]


def with_shuffled_images(examples: Sequence[Example]) -> list[Example]:
    objects = {example.image: example.objects for example in examples}
    images = shuffled_images(np.array([example.image for example in examples])).tolist()
    return [
        Example(each.question, image, objects[image]) for each, image in zip(examples, images, strict=True)
    ]


def joined(detected: Regions, given: Regions) -> Regions:
    """The detections, then the given boxes. If that makes too many, detections go first."""
    kept = max(0, MAX_REGIONS - len(given.boxes))
    rescaled = (given.boxes * np.tile(detected.image_size / given.image_size, 2)).astype(np.float32)
    return Regions(
        detected.image_size,
        np.concatenate([detected.boxes[:kept], rescaled[:MAX_REGIONS]]),
        np.concatenate([detected.features[:kept], given.features[:MAX_REGIONS]]),
        pooled=detected.pooled,
    )


class VcrBatch(NamedTuple):
    """A question has G groups of K choices: first its answers, then its rationales after some answer."""

    pairs: SharedPairs
    numbers: Tensor  # [B], of the examples
    present: Tensor  # [B, G, K]; false where a question has fewer choices than others
    targets: Tensor  # [B, G, K]
    counts: dict[str, int]

    def sizes(self) -> dict[str, int]:
        return self.pairs.sizes()

    def filled(self, capacity: Mapping[str, int]) -> Self:
        return self._replace(pairs=self.pairs.filled(capacity))


class VcrBatches:
    def __init__(
        self,
        shards: Shards,
        objects: Shards | None,
        packer: Packer,
        examples: Sequence[Example],
        seed: int | None = None,
        *,
        after_every_answer: bool = False,
    ) -> None:
        """Rationales follow the true answer. The leaderboard wants them `after_every_answer`."""
        self.objects, self.packer, self.examples = objects, packer, examples
        self.after_every_answer = after_every_answer
        self.stream = ImageExamples(shards, np.array([example.image for example in examples]), seed)
        self.answers = max(len(example.question.answers) for example in examples)
        self.rationales = max(len(example.question.rationales) for example in examples)
        groups = 1 + bool(self.rationales) * (self.answers if after_every_answer else 1)
        self.shape = groups, max(self.answers, self.rationales)

    def __len__(self) -> int:
        return len(self.stream)

    def __getitem__(self, positions: Indices) -> VcrBatch:
        numbers, images, replaced = self.stream.read(positions)
        examples = [self.examples[number] for number in numbers]
        if self.objects:
            images = list(map(joined, images, self.objects.regions_of([each.objects for each in examples])))
        present = np.zeros((len(examples), *self.shape), bool)
        targets, choices = np.zeros(present.shape, np.float32), list[Choice]()
        for row, example in enumerate(examples):
            groups = list(self._groups(example.question))
            for group, (context, sentences, label) in enumerate(groups):
                choices += [(context, sentence) for sentence in sentences]
                choices += [_NO_CHOICE] * (self.shape[1] - len(sentences))
                present[row, group, : len(sentences)] = True
                if label is not None:
                    targets[row, group, label] = 1
            choices += [_NO_CHOICE] * (self.shape[0] - len(groups)) * self.shape[1]
        counts = {"answer": len(examples), "rationale": int(targets[:, 1:].sum()), DAMAGE_TALLY: replaced}
        numbered, marked, wanted = map(torch.from_numpy, (numbers, present, targets))
        return VcrBatch(pack_choices(self.packer, choices, images), numbered, marked, wanted, counts)

    def _groups(self, question: Question) -> Iterator[tuple[list[str], list[str], int | None]]:
        yield [question.text], question.answers, question.answer
        for number, answer in enumerate(question.answers if question.rationales else ()):
            if self.after_every_answer or number == question.answer:
                yield [question.text, answer], question.rationales, question.rationale
