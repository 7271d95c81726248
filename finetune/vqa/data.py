"""Batches of questions with their images' regions, and the scoring of a model's answers to them."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from finetune.batches import ExampleBatches
from finetune.data import Examples
from finetune.vqa import metric
from finetune.vqa.answers import soft_targets
from finetune.vqa.joining import annotations_of
from finetune.vqa.key_objects import KeyObjects
from finetune.vqa.models.base import TIED, VqaModel, best_answers, cross_entropies
from finetune.vqa.models.inputs import Packer
from finetune.vqa.questions import Question
from pretrain.common.accuracy import Metrics
from pretrain.common.files import write_json
from pretrain.common.rng import Indices
from pretrain.common.tensors import nan_unless_finite
from pretrain.engine.task import Forward
from pretrain.model.filler import extended, filled_inputs, input_sizes
from pretrain.model.packing import RegionInput, TextInput, places_of
from pretrain.shards.damage import DAMAGE_COUNTER
from pretrain.shards.reader import Shards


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
        self, shards: Shards, model: VqaModel, examples: Examples[Question], seed: int | None = None
    ) -> None:
        super().__init__(shards, model.packer, examples, seed)
        self.answers, unanswered = model.answers, metric.Annotation([], scores=[])
        self.targets = soft_targets([item.annotation or unanswered for item in self.items], self.answers)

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

    def predict_batch(self, model: Forward, batch: VqaBatch) -> Tensor:
        """Answer each question, as a row of the best answer's number and the loss."""
        logits = model(batch.text, batch.regions).logits
        losses = cross_entropies(logits, batch.dense_targets(logits))
        return nan_unless_finite(torch.stack([best_answers(logits), losses], 1), logits)

    def score(self, predictions: Tensor) -> Metrics:
        answers = self.spell(predictions[:, 0])
        metrics = metric.score(answers, annotations_of(self.items), self.examples.originals)
        return metrics | {"tied_answers": answers.count(None)}

    def validation_metrics(self, predictions: Tensor) -> dict[str, float]:
        """The plain cross-entropy, and the accuracies of `score` without their costly chance levels."""
        annotations = annotations_of(self.items)
        hits = np.array(list(map(metric.accuracy, self.spell(predictions[:, 0]), annotations)))
        metrics = {"loss": predictions[:, 1].mean().item(), "accuracy": np.round(100 * hits.mean(), 2).item()}
        for name, rows in metric.rows_by_type(annotations, "answer_type").items():
            metrics[f"{name}_accuracy"] = np.round(100 * hits[rows].mean(), 2).item()
        return metrics

    def write(self, predictions: Tensor, path: Path) -> Metrics:
        """Write EvalAI's JSON. Where the best answers tie, the answer is empty."""
        answers = self.spell(predictions[:, 0])
        pairs = zip(self.items, answers, strict=True)
        results = [{"question_id": each.id, "answer": answer or ""} for each, answer in pairs]
        write_json(path, results, indent=None)
        return {"tied_answers": answers.count(None)}

    def spell(self, numbers: Tensor) -> list[str | None]:
        """Turn the numbers of `best_answers` into text, with None for a tie."""
        return [None if number == TIED else self.answers[number] for number in numbers.long().tolist()]

    def _targets_of(self, numbers: Indices) -> tuple[Tensor, Tensor]:
        starts = self.targets.starts[numbers]
        samples, places = places_of(self.targets.starts[numbers + 1] - starts)
        entries = starts[samples] + places
        cells = np.stack([samples, self.targets.answers[entries]])
        return torch.from_numpy(cells), torch.from_numpy(self.targets.scores[entries])
