"""`vil-finetune predict`, for a VQA model."""

import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
from jsonargparse import Namespace
from torch import Tensor

from finetune.examples import ImageFinder, shuffled_images
from finetune.vqa.batches import VqaBatches
from finetune.vqa.inference import best_answers
from finetune.vqa.models.base import VqaModel, answer_logits
from finetune.vqa.questions.files import is_table
from finetune.vqa.questions.joining import read_questions
from finetune.vqa.questions.records import Question
from pretrain.commands.bulk import check_usage
from pretrain.commands.shared import ranks_if_launched
from pretrain.common.commandline import print_result
from pretrain.common.errors import InputError
from pretrain.common.files import read_json, write_json
from pretrain.common.tensors import nan_unless_finite
from pretrain.corpora.columns import TableOptions
from pretrain.inference.images import Images, images_for
from pretrain.inference.table import Entry, PairTable, Result
from pretrain.model.packing import RegionInput, TextInput
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv")


def main(options: Namespace) -> None:
    as_table = options.out.suffix.lower() in _TABLE_SUFFIXES
    if not as_table and options.out.exists() and not _holds_results(options.out):
        raise InputError(f"{options.out}: exists and is not a results file; choose another --out")
    check_usage(options, (), options.questions)

    model = VqaModel.from_pretrained(options.model, extractor_weights=options.weights)
    images = images_for(model, options)
    if isinstance(images, Shards) and not as_table:
        _answer_all(model, images, options)
    else:
        _answer_rows(model, images, options, as_table=as_table)


def _answer_all(model: VqaModel, shards: Shards, options: Namespace) -> None:
    """A submission must be whole, so a missing image is an error."""
    questions = _questions(options)
    images = ImageFinder(shards).find([entry.image_id for entry in questions], options.questions)
    if options.shuffle_images:
        images = shuffled_images(images)
    batches = VqaBatches(shards, model.packer, [entry.question for entry in questions], images)
    with ranks_if_launched() as ranks:
        answers = zip(questions, best_answers(model, batches, ranks, options.batch_size), strict=True)
        results = [{"question_id": question.question_id, "answer": answer} for question, answer in answers]
        ranks.on_main(lambda: write_json(options.out, results, indent=None))
    log.info("wrote %d answers to %s", len(results), options.out)


def _answer_rows(model: VqaModel, images: Images, options: Namespace, *, as_table: bool) -> None:
    def answer_and_confidence(result: Result) -> tuple[str, float]:
        return model.answers[int(result[0])], float(f"{result[1]:.7g}")

    if as_table and is_table(options.questions, TableOptions.of(options)):
        work = PairTable.of_table(options.questions, "question", TableOptions.of(options))
    else:
        entries = (Entry(each.image_id, each.question, asdict(each)) for each in _questions(options))
        work = PairTable(entries, options.questions)
    replace = shuffled_images if options.shuffle_images else None
    with ranks_if_launched() as ranks:
        counts = work.measure(model, _best, images, ranks, options.batch_size, replace)
        if not ranks.is_main:
            return
        if as_table:
            work.write(options.out, ["answer", "confidence"], answer_and_confidence)
        else:
            answers = (
                "" if result is None else answer_and_confidence(result)[0] for result in work.results()
            )
            rows = zip(work.cells(), answers, strict=True)
            results = [{"question_id": cells["question_id"], "answer": answer} for cells, answer in rows]
            write_json(options.out, results, indent=None)
        print_result(counts, options.json)


def _questions(options: Namespace) -> list[Question]:
    return read_questions(options.questions, TableOptions.of(options))


def _best(model: VqaModel, text: TextInput, regions: RegionInput) -> Tensor:
    """[B, 2]: the number of the likeliest answer, and its probability."""
    logits = answer_logits(model, text, regions)
    return nan_unless_finite(torch.stack([logits.argmax(1), logits.softmax(1).amax(1)], 1), logits)


def _holds_results(path: Path) -> bool:
    """Earlier results may be replaced, but nothing else."""
    if not path.is_file():
        return False
    with suppress(InputError):
        entries = read_json(path, list[dict[str, object]]) if path.stat().st_size else []
        return all(entry.keys() == {"question_id", "answer"} for entry in entries)
    return False
