"""VQA's `Predictor`: a model's answers to a file of questions, or to one."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from finetune.batches import shuffled_images
from finetune.data import find_examples, in_split
from finetune.predictor import Predictor
from finetune.vqa.data import VqaBatches
from finetune.vqa.joining import read_annotated_questions, read_questions
from finetune.vqa.models.base import TIED, VqaModel, best_answers
from finetune.vqa.questions import QuestionFile
from pretrain.common.accuracy import Metrics
from pretrain.common.errors import InputError
from pretrain.common.files import read_json
from pretrain.common.tensors import nan_unless_finite
from pretrain.corpora.rows import TableOptions
from pretrain.corpora.splits import ALL
from pretrain.engine.ranks import Ranks
from pretrain.inference.table import Entry, PairTable
from pretrain.model.packing import RegionInput, TextInput
from pretrain.regions.images import Outline, draw_outlines, load_image
from pretrain.report.samples import save_picture

_OUTLINED_REGIONS, _DIMMEST = 3, 0.3


@dataclass
class VqaPredictor(Predictor):
    """VQA's part in `evaluate`, `predict` and `ask`."""

    model_class = VqaModel
    suffixes = ()

    def __post_init__(self) -> None:
        self.model.check_has_choice()

    def read(self, images: Any, labelled: bool) -> VqaBatches:
        options, path = self.options, self.options.questions
        if labelled:
            questions = read_annotated_questions(path, options.annotations, TableOptions.of(options))
        else:
            questions = read_questions(path, TableOptions.of(options))
        return VqaBatches(images, self.model, find_examples(questions, images, path, options.split, labelled))

    def predict(self, images: Any, ranks: Ranks) -> Metrics:
        out = self.options.out
        if out.suffix.lower() in (".csv", ".tsv"):
            return self._predict_table(images, ranks)
        if out.exists() and not _holds_results(out):
            raise InputError(f"{out}: exists and is not a results file; choose another --out")
        return super().predict(images, ranks)

    def ask(self) -> list[Metrics]:
        model, options = self.model, self.options
        if options.picture and not model.exposes_attention:
            raise InputError(f"--picture: a {model.architecture} model does not attend to regions")
        shares = model.answer(options.photograph, options.question, top=options.top)
        if options.picture:
            regions = model.extract(options.photograph)
            attention = model.attention_over(regions, options.question)
            image = _draw_attention(load_image(options.photograph), regions.boxes, attention)
            save_picture(image, options.picture)
        return [{"answer": answer, "probability": share} for answer, share in shares.items()]

    def _predict_table(self, images: Any, ranks: Ranks) -> Metrics:
        """Write the questions' rows back with their answers. A tie, or a row without its image, gets none."""
        model, options = self.model, self.options
        table = _pair_table(options.questions, TableOptions.of(options), options.split)
        replace = shuffled_images if options.shuffle_images else None
        counts = table.predict(model, _answer_and_confidence, images, ranks, options.batch_size, replace)

        def cells(result: NDArray[np.float32]) -> tuple[str, float]:
            return "" if result[0] == TIED else model.answers[int(result[0])], float(f"{result[1]:.7g}")

        ranks.on_main(lambda: table.write(options.out, ["answer", "confidence"], cells))
        ties = sum(result is not None and result.item(0) == TIED for result in table.results())
        return counts | {"tied_answers": ties}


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
