"""Time how long a rank of a large job takes to find its place in a large corpus after a resume.

The corpus is one real shard under many names, with one caption and one region per image: the most shards
for its pairs, and indexes of full size. Each rank is measured in a new process.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import torch

from benchmarks.support import corpus
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.files import write_json
from pretrain.engine.data.loader import load_steps
from pretrain.engine.ranks import Ranks
from pretrain.model.config import ModelConfig
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.recipes.schema import ShardsConfig
from pretrain.shards.format import MANIFEST_FILE, index_path, tar_path

PAIRS_PER_SHARD, PAIRS_PER_RANK = 5000, 64
EPOCHS_DONE, FURTHER_STEPS = 2.5, 100


def simulate_corpus(root: Path, pairs: int) -> tuple[Path, int]:
    source, folder = root / "source", root / "corpus"
    (manifest,) = corpus.random_shards(source, min(pairs, PAIRS_PER_SHARD), 1, 1).manifests
    (shard,) = manifest.shards
    copies = [replace(shard, name=f"shard-{number:05d}") for number in range(pairs // shard.captions)]
    folder.mkdir()
    for copy in copies:
        for path_of in (tar_path, index_path):
            path_of(folder, copy.name).symlink_to(path_of(source, shard.name))
    counts = {name: count * len(copies) for name, count in manifest.counts.items()}
    write_json(folder / MANIFEST_FILE, asdict(replace(manifest, shards=copies, counts=counts)))
    return folder, len(copies)


def _peak_gigabytes() -> float:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 3)


def resume(folder: Path, ranks: Ranks) -> dict[str, float]:
    """From opening the manifest to holding the first batch, as a rank's loader does it."""
    tokenizer, imports = corpus.tokenizer(), _peak_gigabytes()
    start = time.perf_counter()
    shards = ShardsConfig(shards=[folder]).open(folder)
    batches = PretrainingBatches(shards, tokenizer, ModelConfig(), ObjectivesConfig(), seed=0)
    batch_size = PAIRS_PER_RANK * ranks.count
    done = int(EPOCHS_DONE * len(batches)) // batch_size * batch_size
    samples = range(done, done + (1 + FURTHER_STEPS) * batch_size)
    steps = load_steps(batches, samples, batch_size, PAIRS_PER_RANK, ranks, 0)
    next(steps)
    seconds, first = time.perf_counter() - start, _peak_gigabytes()
    for _ in steps:
        pass
    return {
        "seconds": round(seconds, 2),
        "peak_gigabytes": first,
        "of_which_imports": imports,
        f"peak_gigabytes_{FURTHER_STEPS}_steps_on": _peak_gigabytes(),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.seek", __doc__)
    parser.add_argument("--pairs", type=positive_int, default=100_000_000)
    parser.add_argument("--ranks", type=positive_int, default=1024)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        folder, shard_count = simulate_corpus(Path(root), options.pairs)
        measured = []
        for rank in sorted({0, options.ranks - 1}):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                ranks = Ranks(rank, options.ranks, torch.device("cpu"))
                measured.append(process.submit(resume, folder, ranks).result())
    worst = {name: max(figures[name] for figures in measured) for name in measured[0]}
    about = {"pairs": options.pairs, "shards": shard_count, "ranks": options.ranks, "cores": os.cpu_count()}
    print_result(worst | about, options.json)


if __name__ == "__main__":
    main()
