"""VQA's `Predictor`: a model's answers to a file of questions, or to one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from finetune.commands import Metrics, Predictor, save_picture
from finetune.data import find_examples, in_split, shuffled_images
from finetune.vqa import metric
from finetune.vqa.data import VqaBatch, VqaBatches
from finetune.vqa.joining import annotations_of, read_annotated_questions, read_questions
from finetune.vqa.losses import cross_entropies
from finetune.vqa.models.base import TIED, VqaModel, best_answers
from finetune.vqa.questions import QuestionFile
from pretrain.common.errors import InputError
from pretrain.common.files import read_json, write_json
from pretrain.common.tensors import nan_unless_finite
from pretrain.corpora.rows import TableOptions
from pretrain.corpora.splits import ALL
from pretrain.engine.ranks import Ranks
from pretrain.inference.loop import map_examples
from pretrain.inference.table import Entry, PairTable
from pretrain.model.packing import Indices, RegionInput, TextInput
from pretrain.regions.images import Outline, draw_outlines, load_image

_TABLE_SUFFIXES = (".csv", ".tsv")
_OUTLINED_REGIONS, _DIMMEST = 3, 0.3


@dataclass
class _Rows:
    """Questions that `predict` writes back as a table, where a row without its image is left empty."""

    table: PairTable
    images: Any
    answers: list[str]
    replace_images: Callable[[Indices], Indices] | None

    def __len__(self) -> int:
        return len(self.table)


def read(model: VqaModel, images: Any, options: Namespace, labelled: bool) -> VqaBatches | _Rows:
    path, table_options = options.questions, TableOptions.of(options)
    model.check_has_choice()
    if labelled:
        questions = read_annotated_questions(path, options.annotations, table_options)
    elif options.out.suffix.lower() in _TABLE_SUFFIXES:
        table = _pair_table(path, table_options, options.split)
        return _Rows(table, images, model.answers, shuffled_images if options.shuffle_images else None)
    elif options.out.exists() and not _holds_results(options.out):
        raise InputError(f"{options.out}: exists and is not a results file; choose another --out")
    else:
        questions = read_questions(path, table_options)
    return VqaBatches(images, model, find_examples(questions, images, path, options.split, labelled))


def predict(
    model: Any, batches: VqaBatches | _Rows, ranks: Ranks, batch_size: int, workers: int | None
) -> Any:
    """Answer each question, as a row of the best answer's number and the loss.

    `_Rows` keep their own results.
    """

    def answer_and_loss(batch: VqaBatch) -> Tensor:
        logits = model(batch.text, batch.regions).logits
        losses = cross_entropies(logits, batch.dense_targets(logits))
        return nan_unless_finite(torch.stack([best_answers(logits), losses], 1), logits)

    if isinstance(batches, _Rows):
        table, images, replace = batches.table, batches.images, batches.replace_images
        return table.predict(model, _answer_and_confidence, images, ranks, batch_size, replace)
    return map_examples(answer_and_loss, batches, ranks, batch_size, workers)


def score(batches: VqaBatches, predictions: Tensor) -> Metrics:
    answers = batches.spell(predictions[:, 0])
    metrics = metric.score(answers, annotations_of(batches.items), batches.examples.originals)
    return metrics | {"tied_answers": answers.count(None)}


def validation_metrics(batches: VqaBatches, predictions: Tensor) -> Metrics:
    """The plain cross-entropy, and the accuracies that `evaluate` would give, without their chance levels."""
    annotations = annotations_of(batches.items)
    hits = np.array(list(map(metric.accuracy, batches.spell(predictions[:, 0]), annotations)))
    metrics = {"loss": predictions[:, 1].mean().item(), "accuracy": np.round(100 * hits.mean(), 2).item()}
    for name, rows in metric.rows_by_type(annotations, "answer_type").items():
        metrics[f"{name}_accuracy"] = np.round(100 * hits[rows].mean(), 2).item()
    return metrics


def write(batches: VqaBatches | _Rows, predictions: Any, path: Path) -> Metrics:
    """Write EvalAI's JSON, or the table's rows. Where the best answers tie, the answer is empty."""

    def cells(result: NDArray[np.float32]) -> tuple[str, float]:
        return "" if result[0] == TIED else batches.answers[int(result[0])], float(f"{result[1]:.7g}")

    if isinstance(batches, _Rows):
        batches.table.write(path, ["answer", "confidence"], cells)
        ties = sum(result is not None and result.item(0) == TIED for result in batches.table.results())
        return predictions | {"tied_answers": ties}
    answers = batches.spell(predictions[:, 0])
    pairs = zip(batches.items, answers, strict=True)
    results = [{"question_id": each.id, "answer": answer or ""} for each, answer in pairs]
    write_json(path, results, indent=None)
    return {"tied_answers": answers.count(None)}


def ask(model: VqaModel, options: Namespace) -> list[Metrics]:
    if options.picture:
        if not model.exposes_attention:
            raise InputError(f"--picture: a {model.architecture} model does not attend to regions")
        regions = model.extract(options.photograph)
        attention = model.attention_over(regions, options.question)
        image = _draw_attention(load_image(options.photograph), regions.boxes, attention)
        save_picture(image, options.picture)
    shares = model.answer(options.photograph, options.question, top=options.top)
    return [{"answer": answer, "probability": share} for answer, share in shares.items()]


PREDICTOR = Predictor(VqaModel, read, predict, score, write, ask, suffixes=())


def _pair_table(path: Path, options: TableOptions, split: str | None) -> PairTable:
    if not (split or QuestionFile(path, options, ("image", "question")).is_document):
        return PairTable.of_table(path, "question", options)
    entries = (
        Entry(each.image, each.text, {"question_id": each.id, "image_id": each.image, "question": each.text})
        for each in in_split(read_questions(path, options), split or ALL, path)
    )
    return PairTable(entries, path)


def _answer_and_confidence(model: VqaModel, text: TextInput, regions: RegionInput) -> Tensor:
    logits = model(text, regions).logits
    return nan_unless_finite(torch.stack([best_answers(logits), logits.softmax(1).amax(1)], 1), logits)


def _holds_results(path: Path) -> bool:
    """Whether `path` holds earlier results, which may be replaced where nothing else may."""
    with suppress(InputError):
        entries = read_json(path, list[dict[str, object]]) if path.stat().st_size else []
        return path.is_file() and all(entry.keys() == {"question_id", "answer"} for entry in entries)
    return False


def _draw_attention(image: Image.Image, boxes: NDArray[np.float32], attention: list[float]) -> Image.Image:
    """Make each box as bright as its attention is high, and outline the first few with their share."""
    order = np.argsort(np.negative(attention), kind="stable")[::-1]
    brightness = Image.new("L", image.size, round(255 * _DIMMEST))
    for region in order:
        level = _DIMMEST + (1 - _DIMMEST) * attention[region] / max(attention)
        ImageDraw.Draw(brightness).rectangle(boxes[region].tolist(), fill=round(255 * level))
    image = Image.composite(image, Image.new("RGB", image.size), brightness)
    for region in order[-_OUTLINED_REGIONS:]:
        colour = "red" if region == order[-1] else "yellow"
        draw_outlines(image, [Outline(boxes[region].tolist(), f"{attention[region]:.0%}", colour)])
    return image
