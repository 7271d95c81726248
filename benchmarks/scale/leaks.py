"""Time the checks that keep held-out images out of training, at the start of a run on millions of images."""

import json
import resource
import tempfile
import time
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.measuring import run_module
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.files import sha256_of, write_json
from pretrain.regions.types import ExtractorInfo
from pretrain.shards.format import (
    CAPTION_ENTRY,
    IMAGE_ENTRY,
    MANIFEST_FILE,
    Manifest,
    Shard,
    index_path,
    tar_path,
)

SHARD_IMAGES, GROWTH = 5000, 10
Sets = dict[str, tuple[float, str]]

SETS = {
    "web": (0.75, "{folder:05d}/{number:09d}"),
    "photos": (0.22, "photos/album{folder}/IMG_{number:07d}"),
    "coco": (0.03, "train2014/COCO_train2014_{number:012d}"),
}
"""Each training set's share of the images, and how it names them."""
HELD_OUT = 0.01  # of each set, by the exclusion list and again by the validation shards


def write_indexes(folder: Path, pattern: str, numbers: np.ndarray, digests: np.ndarray) -> None:
    """A shard set with real indexes and empty tars, as the checks read no sample."""
    folder.mkdir()
    shards, is_coco = [], "COCO" in pattern
    for start in range(0, len(numbers), SHARD_IMAGES):
        own, name = numbers[start : start + SHARD_IMAGES], f"shard-{len(shards):05d}"
        stems = [pattern.format(folder=number // 10_000, number=number) for number in own.tolist()]
        images, captions = np.zeros(len(own), IMAGE_ENTRY), np.zeros(len(own), CAPTION_ENTRY)
        images["first_caption"], images["caption_count"] = (rows := np.arange(len(own))), 1
        captions["image"] = rows
        np.savez(
            index_path(folder, name),
            images=images,
            captions=captions,
            ids=list(map(str, own.tolist())) if is_coco else stems,
            files=[f"{stem}.jpg" for stem in stems],
            coco_ids=own if is_coco else np.full(len(own), -1),
            digests=digests[start : start + SHARD_IMAGES],
        )
        tar_path(folder, name).touch()
        shards.append(Shard(name, len(own), len(own), 0, sha256_of(index_path(folder, name))))
    counts = dict.fromkeys(("images", "captions"), len(numbers))
    manifest = Manifest(1, folder.name, ExtractorInfo("imported", "none", 1), "", counts, {}, shards)
    write_json(folder / MANIFEST_FILE, asdict(manifest))


def write_corpus(work: Path, images: int, sets: Sets) -> int:
    """Write the sets, a list and validation shards of renamed copies. Returns how many images must go."""
    rng, listed, copies = np.random.default_rng(0), list[str](), []
    for name, (share, pattern) in sets.items():
        numbers, held = 1 + rng.permutation(round(share * images)), round(HELD_OUT * share * images)
        write_indexes(
            work / f"train-{name}",
            pattern,
            numbers,
            digests := rng.integers(1, 2**63, len(numbers), np.uint64),
        )
        listed += (f"{pattern.format(folder=n // 10_000, number=n)}.jpg" for n in numbers[:held].tolist())
        copies.append(digests[len(digests) - held :])
    (work / "list.txt").write_text("\n".join(listed))
    write_indexes(work / "validation", "val/copy{number}", np.arange(len(listed)), np.concatenate(copies))
    return 2 * len(listed)


def time_checks(work: Path) -> dict[str, Any]:
    """What rank 0 does, the others leaving out the record. Run it in a process of its own, for the peak."""
    from pretrain.engine.run.folder import Run
    from pretrain.recipes.reader import read_recipe
    from pretrain.recipes.schema import PRETRAINING
    from pretrain.recipes.start import open_captions
    from pretrain.shards.training_images import TrainingImages

    flags = [f"--data.exclude={work}/list.txt", f"--data.validation_shards={work}/validation"]
    flags += ["--recipe=base", f"--out={work}/run", "--data.shards", *map(str, sorted(work.glob("train-*")))]
    run = Run(read_recipe(PRETRAINING, flags))
    before, start = _peak_megabytes(), time.process_time()
    data = open_captions(run.recipe, run)  # type: ignore[arg-type]
    opened = time.process_time()
    TrainingImages().with_images(data.resolver, data.trained_images).save(work)
    return {
        "images": data.shards.image_count,
        "dropped": len(data.excluded),
        "cpu_seconds": round(time.process_time() - start, 2),
        "of_which_the_record": round(time.process_time() - opened, 2),
        "added_megabytes": round(_peak_megabytes() - before),
        "record_megabytes": round((work / "training_images.npz").stat().st_size / 1e6, 1),
    }


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(images: int, sets: Sets, rounds: int) -> dict[str, Any]:
    """The figures of the median round."""
    with tempfile.TemporaryDirectory() as work:
        expected = write_corpus(Path(work), images, sets)
        runs = [
            json.loads(run_module("benchmarks.scale.leaks", "--corpus", work, "--json")[0])
            for _ in range(rounds)
        ]
    figures = sorted(runs, key=itemgetter("cpu_seconds"))[rounds // 2]
    if figures["dropped"] != expected:
        raise AssertionError(f"{figures['dropped']} images were dropped, not {expected}")
    return figures


def main() -> None:
    parser = Parser("python -m benchmarks.scale.leaks", __doc__)
    parser.add_argument("--images", type=positive_int, default=4_000_000, metavar="N")
    parser.add_argument("--only", choices=list(SETS), help="name all images as this set does")
    parser.add_argument("--rounds", type=positive_int, default=3, metavar="N")
    parser.add_argument("--corpus", type=Path, metavar="DIR", help="time only this one, which is written")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.corpus:
        print_result(time_checks(options.corpus), options.json)
        return
    sets = {options.only: (1.0, SETS[options.only][1])} if options.only else SETS
    tenth, whole = (measure(options.images // part, sets, options.rounds) for part in (GROWTH, 1))
    growth = round(whole["cpu_seconds"] / tenth["cpu_seconds"], 1)
    print_result({"a_tenth": tenth, "all": whole, "time_for_tenfold": growth}, options.json)


if __name__ == "__main__":
    main()
