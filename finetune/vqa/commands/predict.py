"""Answer each question of a file once, and write the results in EvalAI's format."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from finetune.examples import ImageFinder, shuffled_images
from finetune.vqa.batches import VqaBatches
from finetune.vqa.commands.shared import add_encoding
from finetune.vqa.inference import best_answers
from finetune.vqa.models.base import VqaModel
from finetune.vqa.questions.joining import read_questions
from pretrain.commandline import Parser
from pretrain.commands.shared import add_model_and_shards, ranks_if_launched
from pretrain.errors import InputError
from pretrain.files import read_json, reading, write_json
from pretrain.model.start import load_model_for
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_shards(parser)
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--shuffle_images", action="store_true", help="show each question another's image, as a control"
    )
    add_encoding(parser)
    options = parser.parse_args(arguments)

    shards = Shards(options.shards)
    model = load_model_for(VqaModel, options.model, shards.extractor, options.allow_other_extractor)
    questions = read_questions(options.questions, options.encoding)
    images = ImageFinder(shards).find([entry.image_id for entry in questions], options.questions)
    if options.shuffle_images:
        images = shuffled_images(images)

    batches = VqaBatches(shards, model.packer, [entry.question for entry in questions], images)
    with ranks_if_launched() as ranks:
        ranks.on_main(lambda: _prepare_destination(options.out))
        results = [
            {"question_id": question.question_id, "answer": answer}
            for question, answer in zip(
                questions, best_answers(model, batches, ranks, options.batch_size), strict=True
            )
        ]
        ranks.on_main(lambda: write_json(options.out, results, indent=None))
    log.info("wrote %d answers to %s", len(results), options.out)


def _may_replace(path: Path) -> bool:
    """Earlier results may be replaced, but nothing else."""
    if not path.is_file():
        return False
    with suppress(InputError):
        entries = read_json(path, list[dict[str, object]]) if path.stat().st_size else []
        return all(entry.keys() == {"question_id", "answer"} for entry in entries)
    return False


def _prepare_destination(path: Path) -> None:
    if path.exists() and not _may_replace(path):
        raise InputError(f"{path}: exists and is not a results file; choose another --out")
    with reading(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent}: Permission denied")
