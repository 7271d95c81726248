"""How long `vil-finetune train` takes to its first step at VQA v2's size, and the memory of its process.

The questions are repeated to 443,757, over 82,783 images of random features: 12 GB in a temporary folder.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np
from safetensors import safe_open

from benchmarks.support.shard_sets import Sample, write_shards
from pretrain.common.commandline import print_result
from pretrain.corpora.records import Record
from pretrain.regions.types import ExtractorInfo, Regions

QUESTIONS, IMAGES, REGIONS, FEATURES = 443_757, 82_783, 36, 2048
STEPS = 3


def _write_repeated(source: Path, key: str, folder: Path, count: int, images: int) -> None:
    with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as file:
        entries = sorted(json.load(file)[key], key=lambda entry: entry["question_id"])
    repeated = [
        entry | {"question_id": number, "image_id": number * images // count}
        for number, entry in zip(range(count), cycle(entries))
    ]
    (folder / f"{key}.json").write_text(json.dumps({key: repeated}))


def _write_data(questions: Path, annotations: Path, folder: Path, scale: float) -> None:
    count, images = round(scale * QUESTIONS), round(scale * IMAGES)
    _write_repeated(questions, "questions", folder, count, images)
    _write_repeated(annotations, "annotations", folder, count, images)
    features = np.random.default_rng(0).exponential(size=(REGIONS, FEATURES)).astype(np.float16)
    regions = Regions(np.array([640, 480], np.int32), np.zeros((REGIONS, 4), np.float32), features)
    samples = (Sample(Record(str(number), coco_id=number), regions, []) for number in range(images))
    extractor = ExtractorInfo("imported", "random", FEATURES)
    write_shards(folder / "shards", samples, corpus="random", extractor=extractor, skipped={})


def _measure(folder: Path, recipe: str) -> dict[str, float]:
    data = [f"--data.{key}={folder / key}.json" for key in ("questions", "annotations")]
    train = [f"--recipe={recipe}", *data, f"--data.shards={folder / 'shards'}", f"--out={folder / 'run'}"]
    command = [
        sys.executable,
        "-m",
        "finetune",
        "train",
        *train,
        f"--train.steps={STEPS}",
        "--train.log_every=1",
    ]
    started, first_step = time.perf_counter(), None
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            sys.stderr.write(line)
            if line.startswith("step 1/"):
                first_step = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
    if status or first_step is None:
        raise SystemExit("the run failed")
    with safe_open(folder / "run/model/model.safetensors", "numpy") as weights:
        parameters = sum(np.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
    return {
        "seconds_to_end_of_first_step": round(first_step, 1),
        "peak_gb_with_model": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "parameters": int(parameters),
        "annotations_mb": round((folder / "annotations.json").stat().st_size / 1e6),
        "shards_gb": round(sum(tar.stat().st_size for tar in folder.glob("shards/*.tar")) / 1e9, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="some or all of VQA v2's")
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--recipe", default="updn")
    parser.add_argument("--scale", type=float, default=1.0, help="of VQA v2's size")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory counts what its parent held at the fork.
        with ProcessPoolExecutor(1) as writer:
            writer.submit(
                _write_data, options.questions, options.annotations, Path(folder), options.scale
            ).result()
        print_result(_measure(Path(folder), options.recipe), options.json)


if __name__ == "__main__":
    main()
