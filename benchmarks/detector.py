"""Train the tiny detector on generated scenes, score it on unseen ones, and pretrain on its regions.

    python -m benchmarks.detector --out DIR [--json] [-- FLAGS OF train-detector]

The same command with the same --out goes on where it stopped.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from PIL import Image

from pretrain.common.commandline import print_result
from pretrain.common.files import write_json
from pretrain.corpora.scenes import SIDE, Thing, captions_of, draw_scene, random_scene
from pretrain.detector.batches import DetectorBatches
from pretrain.detector.examples import examples_of, find_images, read_visual_genome
from pretrain.detector.validation import validate
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import METRICS_FILE, MODEL_FOLDER
from pretrain.regions.bottom_up.checkpoints import load_stored

_TRAINING_SCENES, _TEST_SCENES = range(1, 3001), range(3001, 3501)
_PRETRAINING_STEPS, _AVERAGED_STEPS = 150, 20


def write_scenes(folder: Path, image_ids: range) -> Path:
    """In Visual Genome's layout. A shape is an object, and its colour and size are its attributes."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    files: dict[str, list[Any]] = {
        "objects": [],
        "attributes": [],
        "region_descriptions": [],
        "image_data": [],
    }
    for image_id in image_ids:
        rng = random.Random(image_id)
        things = random_scene(rng)
        image = draw_scene(things, rng)
        image.save(folder / "images" / f"{image_id}.jpg", quality=95)
        objects = [
            {"object_id": number, "names": [thing.shape], "attributes": [thing.colour, thing.size]}
            | _box_of(thing, image)
            for number, thing in enumerate(things)
        ]
        entries: dict[str, dict[str, Any]] = {
            "objects": {"objects": objects},
            "attributes": {"attributes": objects},
            "region_descriptions": {"regions": [{"phrase": text} for text in captions_of(things, rng)]},
            "image_data": {"width": SIDE, "height": SIDE, "coco_id": None},
        }
        for name, entry in entries.items():
            files[name].append({"image_id": image_id, **entry})
    for name, content in files.items():
        write_json(folder / f"{name}.json", content, indent=None)
    return folder


def _box_of(thing: Thing, image: Image.Image) -> dict[str, int]:
    """Around its pixels: those near it that differ from the corner's."""
    pixels, (y, x) = np.asarray(image), np.ogrid[:SIDE, :SIDE]
    is_near = (x - thing.x) ** 2 + (y - thing.y) ** 2 < (thing.radius + 6) ** 2
    rows, columns = (is_near & (pixels != pixels[0, 0]).any(2)).nonzero()
    return {
        "x": int(columns.min()),
        "y": int(rows.min()),
        "w": int(np.ptp(columns)) + 1,
        "h": int(np.ptp(rows)) + 1,
    }


def _run(*arguments: object) -> float:
    """`vil-pretrain`, and the CPU seconds that it took."""
    before = os.times()
    subprocess.run([sys.executable, "-m", "pretrain", *map(str, arguments)], stdout=sys.stderr, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def _scores(model: Path, scenes: Path) -> dict[str, float]:
    (detector, names), ranks = load_stored(model), Ranks.alone()
    images = list(read_visual_genome(scenes))
    examples = examples_of(images, find_images(scenes, images), names)
    batches = DetectorBatches(examples, detector.config.image_size, detector.attribute_count)
    return validate(detector.to(ranks.device), ranks, batches=batches, micro_batch_size=8)


def _pretraining_losses(model: Path, scenes: Path, out: Path) -> dict[str, float]:
    _run(
        *("shard", "--captions", scenes / "region_descriptions.json", "--images", scenes / "images"),
        *("--extractor", "bottom-up", "--weights", model, "--min_boxes", 4, "--workers", 1),
        *("--out", out / "shards"),
    )
    run = out / "pretrained"
    flags = ("--data.shards", out / "shards", "--train.steps", _PRETRAINING_STEPS, "--out", run)
    _run("train", "--recipe", "tiny", *flags)
    losses = [json.loads(line)["loss"] for line in (run / METRICS_FILE).read_text().splitlines()]
    return {"first": mean(losses[:_AVERAGED_STEPS]), "last": mean(losses[-_AVERAGED_STEPS:])}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    training, test, run = (options.out / name for name in ("training", "test", "detector"))
    for folder, image_ids in ((training, _TRAINING_SCENES), (test, _TEST_SCENES)):
        if not (folder / "image_data.json").exists():
            write_scenes(folder, image_ids)

    data = ("--data.annotations", training, "--data.images", training)
    seconds = _run("train-detector", "--recipe", "tiny", *data, "--out", run, *options.flags)
    result = {
        "training_cpu_seconds": round(seconds),
        **_scores(run / MODEL_FOLDER, test),
        "pretraining_loss": _pretraining_losses(run / MODEL_FOLDER, test, options.out),
    }
    print_result(result, options.json)


if __name__ == "__main__":
    main()
