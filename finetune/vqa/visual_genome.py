"""Visual Genome's questions about COCO images, as further training examples."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from finetune.vqa.examples import Examples
from finetune.vqa.normalise import normalise, trim
from finetune.vqa.questions.records import Annotation, Question
from pretrain.common.errors import InputError
from pretrain.common.files import read_json
from pretrain.corpora.layouts.published import read_image_data

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Pair:
    qa_id: int
    image_id: int
    question: str
    answer: str


@dataclass(slots=True)
class _Pairs:
    qas: list[_Pair]


def visual_genome_files(path: Path) -> tuple[Path, Path]:
    """The questions, and the image data beside them."""
    questions = path / "question_answers.json" if path.is_dir() else path
    return questions, questions.with_name("image_data.json")


def read_visual_genome(path: Path, image_of_coco_id: Mapping[int, int], answers: Collection[str]) -> Examples:
    """Those whose image is one of the given ones, and whose answer is in the list."""
    questions_file, images_file = visual_genome_files(path)
    images = {
        image.id: image_of_coco_id[image.coco_id]
        for image in read_image_data(images_file).values()
        if image.coco_id is not None and image.coco_id in image_of_coco_id
    }
    if not images:
        raise InputError(f"{images_file}: no coco_id in it is that of an image in the shards")
    pairs = [pair for entry in read_json(questions_file, list[_Pairs]) for pair in entry.qas]
    matched = [pair for pair in pairs if pair.image_id in images]
    # Its answers are written like "Two.", so they are always normalised. Nothing may be left of "A."
    listed = set(map(normalise, answers)) - {""}
    kept = [(pair, answer) for pair in matched if (answer := normalise(trim(pair.answer))) in listed]
    log.info(
        f"{questions_file}: of {len(pairs):,} questions, {len(matched):,} are about images in the shards,"
        f" and {len(kept):,} of those have an answer in the list"
    )
    return Examples(
        [Question(pair.qa_id, pair.image_id, pair.question) for pair, _ in kept],
        [Annotation(pair.qa_id, [answer]) for pair, answer in kept],
        np.array([images[pair.image_id] for pair, _ in kept], np.int64),
    )
