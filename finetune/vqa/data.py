"""Batches of questions with their images' regions, and Visual Genome's further questions."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from finetune.data import ExampleBatches, Examples, Splits
from finetune.vqa.answers import Targets
from finetune.vqa.key_objects import KeyObjects
from finetune.vqa.metric import Annotation, normalise, trim
from finetune.vqa.models.base import TIED, VqaModel
from finetune.vqa.models.inputs import Packer
from finetune.vqa.questions import Question
from pretrain.common.errors import InputError
from pretrain.common.files import read_json
from pretrain.common.migrations import is_legacy_run
from pretrain.corpora.layouts.published import read_image_data
from pretrain.model.filler import extended, filled_inputs, input_sizes
from pretrain.model.packing import Indices, RegionInput, TextInput, places_of
from pretrain.shards.damage import DAMAGE_COUNTER
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


class VqaBatch(NamedTuple):
    """B questions with their images, and their soft targets as a sparse matrix."""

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
        """Pad to fixed shapes. Not with key objects: AttReg's count comes too late for a CUDA graph."""
        text, regions = filled_inputs(self.text, self.regions, capacity)
        return self._replace(
            text=text,
            regions=regions,
            target_cells=F.pad(self.target_cells, (0, capacity["entries"] - len(self.target_scores))),
            target_scores=extended(self.target_scores, capacity["entries"]),
        )


class Priors(NamedTuple):
    """LMH's bias: the mean target of each answer, for each type of question."""

    type_of_question: Indices
    of_type: NDArray[np.float32]  # [types, A]


class VqaBatches(ExampleBatches[Question]):
    """Questions packed for `model`, with their soft targets and what LMH and AttReg need."""

    packer: Packer
    priors: Priors | None = None
    key_objects: KeyObjects | None = None

    def __init__(
        self,
        shards: Shards,
        model: VqaModel,
        examples: Examples[Question],
        seed: int | None = None,
        targets: Targets | None = None,
    ) -> None:
        super().__init__(shards, model.packer, examples, seed)
        self.answers, self.targets = model.answers, targets

    def __getitem__(self, positions: Indices) -> VqaBatch:
        numbers, images, replaced = self.read(positions)
        batch = VqaBatch(
            *self.packer.pack([self.items[number].text for number in numbers], images),
            torch.from_numpy(numbers),
            *self._targets_of(numbers),
            counts={"answer": len(numbers), DAMAGE_COUNTER: replaced},
        )
        if self.priors:
            priors = self.priors.of_type[self.priors.type_of_question[numbers]]
            batch = batch._replace(priors=torch.from_numpy(priors))
        if self.key_objects:
            marks = torch.from_numpy(self.key_objects.among(numbers.tolist(), images))
            spare_cells = self.packer.present(batch.regions).shape[1] - marks.shape[1]
            batch = batch._replace(key_objects=F.pad(marks, (0, spare_cells)))
        return batch

    def spell(self, numbers: Tensor) -> list[str | None]:
        """Turn the numbers of `best_answers` into text, with None for a tie."""
        return [None if number == TIED else self.answers[number] for number in numbers.long().tolist()]

    def _targets_of(self, numbers: Indices) -> tuple[Tensor, Tensor]:
        if self.targets is None:
            return torch.empty(2, 0, dtype=torch.int64), torch.empty(0)
        starts = self.targets.starts[numbers]
        samples, places = places_of(self.targets.starts[numbers + 1] - starts)
        entries = starts[samples] + places
        cells = np.stack([samples, self.targets.answers[entries]])
        return torch.from_numpy(cells), torch.from_numpy(self.targets.scores[entries])


@dataclass(slots=True)
class _GenomeQuestion:
    qa_id: int
    image_id: int
    question: str
    answer: str


@dataclass(slots=True)
class _GenomeImage:
    qas: list[_GenomeQuestion]


def visual_genome_examples(
    path: Path, splits: Splits[Question], answers: Collection[str], any_image: bool
) -> Examples[Question]:
    """Read Visual Genome's questions about the training images, where the answer is in the list.

    With `any_image`, also those about other images of the shards, outside validation and `data.exclude`.
    """
    training, validation, excluded = splits
    path = path / "question_answers.json" if path.is_dir() else path
    images_file, by_coco_id = path.with_name("image_data.json"), _images_by_coco_id(training + validation)
    images: dict[object, int] = {
        image.id: by_coco_id[image.coco_id]
        for image in read_image_data(images_file).values()
        if image.coco_id in by_coco_id
    }
    if not images:
        raise InputError(f"{images_file}: no coco_id in it is that of an image in the shards")
    # Its answers are written like "Two.", so they are always normalised. Nothing may be left of "A."
    listed = set(map(normalise, answers)) - {""}
    entries = [entry for image in read_json(path, list[_GenomeImage]) for entry in image.qas]
    questions = [
        Question(image=entry.image_id, text=entry.question, id=entry.qa_id, annotation=Annotation([answer]))
        for entry in entries
        if entry.image_id in images and (answer := normalise(trim(entry.answer))) in listed
    ]
    numbers = np.array([images[question.image] for question in questions], np.int64)
    found, barred = Examples(questions, numbers, training.resolver), np.union1d(excluded, validation.images)
    if is_legacy_run():  # it knew copies by their COCO id alone
        coco_ids = {found.resolver.lookup.records[image].coco_id for image in barred}
        is_kept = ~np.isin(numbers, [*barred, *(by_coco_id[each] for each in coco_ids - {None})])
    else:
        is_kept = ~found.are_about(barred) & (any_image | found.are_about(training.images))
    log.info(f"{path}: adds {is_kept.sum():,} of its {len(entries):,} questions")
    return found.where(is_kept)


def _images_by_coco_id(asked: Examples[Question]) -> dict[object, int]:
    """Map COCO ids to images. Imported features may not say that their ids are COCO's; VQA's questions do."""
    records = asked.resolver.lookup.records
    numbered = reversed(list(enumerate(records)))  # of two copies the first wins, as it does for questions
    known: dict[object, int] = {each.coco_id: number for number, each in numbered if each.coco_id is not None}
    return known | {
        question.image: image
        for question, image in zip(asked.items, asked.images.tolist(), strict=True)
        if isinstance(question.image, int) and records[image].coco_id is None
    }
