"""Generated scenes whose likeliest answer to each question differs between training and evaluation."""

import csv
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support.shard_sets import Sample, write_shards
from pretrain.corpora.records import Record
from pretrain.corpora.scenes import (
    COLOURS,
    SHAPES,
    SIDE,
    SceneQuestion,
    Thing,
    draw_scene,
    questions_of,
    random_scene,
)
from pretrain.regions.types import ExtractorInfo, Regions

SCENES = {"train": 3000, "val": 1000, "test": 1000}
CLASSES = [*SHAPES, "background"]
REGIONS = 10
FAVOURED_SHARE = 0.95
# A region's features are the pixels of its box, coarse and noisy enough that a prior is worth having.
CELLS, NOISE = 8, 0.15

_ANSWERS = {"what colour": list(COLOURS), "what shape": list(SHAPES)}


def _regions(things: list[Thing], rng: random.Random) -> Regions:
    picture = draw_scene(things, rng)
    places = [(thing.x, thing.y, thing.radius, CLASSES.index(thing.shape)) for thing in things]
    while len(places) < REGIONS:
        places.append((rng.uniform(20, SIDE - 20), rng.uniform(20, SIDE - 20), 20, len(SHAPES)))
    rng.shuffle(places)
    boxes = [(x - radius, y - radius, x + radius, y + radius) for x, y, radius, _ in places]
    crops = [picture.resize((CELLS, CELLS), Image.Resampling.BOX, box) for box in boxes]
    ink = 1 - np.stack(crops).reshape(REGIONS, -1) / 255
    return Regions(
        image_size=np.array([SIDE, SIDE], np.int32),
        boxes=np.array(boxes, np.float32),
        features=np.random.default_rng(rng.getrandbits(32)).normal(ink, NOISE).astype(np.float16),
        class_ids=np.array([[name] for *_, name in places], np.int32),
        class_probabilities=np.ones((REGIONS, 1), np.float16),
    )


def _is_kept(question: SceneQuestion, split: str, rng: random.Random) -> bool:
    """As in VQA-CP, the priors come from the choice of questions. The scenes themselves are unbiased."""
    if question.question_type not in _ANSWERS:
        return False
    answers = _ANSWERS[question.question_type]
    favoured = answers[(random.Random(question.text).randrange(60) + (split != "train")) % len(answers)]
    others_kept = (1 - FAVOURED_SHARE) / FAVOURED_SHARE / (len(answers) - 1)
    return question.answer == favoured or rng.random() < others_kept


def _samples(folder: Path) -> Iterator[Sample]:
    for split, count in SCENES.items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image", "question", "answer", "question_type"])
            for name in (f"{split}-{number}" for number in range(count)):
                rng = random.Random(name)
                things = random_scene(rng)
                asked = [question for question in questions_of(things, rng) if _is_kept(question, split, rng)]
                table.writerows([name, question.text, question.answer, question.text] for question in asked)
                yield Sample(Record(name), _regions(things, rng), [])


def write_shifted_scenes(folder: Path) -> None:
    """`shards`, a table of questions for each split, and `vectors.txt`, in which no two words are near."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = (
        " ".join([name, *map(str, row)]) for name, row in zip(CLASSES, np.eye(len(CLASSES)), strict=True)
    )
    (folder / "vectors.txt").write_text("\n".join(lines))
    extractor = ExtractorInfo(
        "imported", "noisy pixels", 3 * CELLS**2, len(CLASSES), "label", class_names=CLASSES
    )
    write_shards(
        folder / "shards", _samples(folder), corpus="shifted scenes", extractor=extractor, skipped={}
    )
