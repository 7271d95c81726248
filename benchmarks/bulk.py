"""`vil-pretrain match` on ready regions: its time beside the bare pass, and its memory at ten times the rows.

The model has random weights, and each image has 36 regions of 2048 features and five rows, in random order.
"""

import argparse
import contextlib
import csv
import io
import json
import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.support.measuring import cpu_seconds_of, run_module, spread

BATCH_SIZE = 128
ROWS_PER_IMAGE = 5
SINGLE_CALLS = 50


def match_command(work: Path, rows: int) -> list[str]:
    flags = {"shards": "shards", "captions": f"{rows}.csv", "out": "scores.csv"}
    paths = [f"--{flag}={work / name}" for flag, name in flags.items()]
    return ["match", str(work / "model"), *paths, f"--batch_size={BATCH_SIZE}"]


def against_the_bare_pass(work: Path, recipe: str, rows: int, rounds: int) -> dict[str, Any]:
    """Writes the inputs, and times all of the command but Python's start and its imports."""
    import torch

    from benchmarks.support.corpus import random_shards, recipe_with, tokenizer
    from pretrain.cli import main
    from pretrain.model.pretraining import PretrainingModel

    torch.set_num_threads(1)
    torch.manual_seed(0)
    count = max(1, rows // ROWS_PER_IMAGE)
    shards = random_shards(work / "shards", count, 36, 36)
    model = PretrainingModel(recipe_with(recipe, work, {}).model, tokenizer(), shards.extractor).eval()
    model.save_pretrained(work / "model")
    names, captions = [each.id for each in shards.records()], shards.graphs_of(range(count))
    pairs = [(row % count, random.Random(row).choice(captions)["text"]) for row in range(10 * rows)]
    for length in (rows, 10 * rows):
        with (work / f"{length}.csv").open("w", newline="") as file:
            table = ((names[image], text) for image, text in pairs[:length])
            csv.writer(file).writerows([("image", "caption"), *table])

    groups = (
        zip(*pairs[start : min(start + BATCH_SIZE, rows)], strict=True)
        for start in range(0, rows, BATCH_SIZE)
    )
    batches = [model.packer.pack(texts, shards.regions_of(images)) for images, texts in groups]

    @torch.no_grad()
    def bare() -> None:
        for text, regions in batches:
            model.matching_decoder(model.backbone(text, regions).fused)

    def bulk() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(match_command(work, rows)) == 0

    seconds = [(cpu_seconds_of(bulk), cpu_seconds_of(bare)) for _ in range(1 + rounds)][1:]
    with (work / "scores.csv").open() as file:
        scored = zip(pairs[:SINGLE_CALLS], csv.DictReader(file), strict=False)
        gaps = [
            model.match(shards.regions(image), text) - float(row["match"]) for (image, text), row in scored
        ]
    return {
        "times_the_bare_pass": spread([ours / theirs for ours, theirs in seconds]),
        "bare_pairs_per_cpu_second": spread([rows / theirs for _, theirs in seconds]),
        "largest_difference_from_single_calls": max(map(abs, gaps)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="tiny", help="whose model to use")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=5, help="of both sides in turn, after one to warm up")
    parser.add_argument("--json", action="store_true", help="on one line")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # Apart, as a child's peak memory starts from ours.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(
                against_the_bare_pass, work, options.recipe, options.rows, options.rounds
            ).result()
        for rows in (options.rows, 10 * options.rows):
            figures[f"process_at_{rows}_rows"] = run_module("pretrain", *match_command(work, rows))[1]
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
