"""Measure how many pairs one loader worker turns into batches, from your shards or from random ones."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import corpus
from pretrain.commandline import Parser, positive_int, print_result
from pretrain.model.config import ModelConfig
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.shards.location import location_argument
from pretrain.shards.reader import Shards

BATCH_SIZE, RANDOM_IMAGES, REGIONS = 64, 1000, 36


def measure(shards: Shards, batch_count: int) -> dict[str, int]:
    batches = PretrainingBatches(shards, corpus.tokenizer(), ModelConfig(), ObjectivesConfig(), seed=0)
    seconds = []
    for positions in np.arange(batch_count * BATCH_SIZE).reshape(batch_count, BATCH_SIZE):
        wall, cpu = time.perf_counter(), time.process_time()
        batches[positions]
        seconds.append((time.perf_counter() - wall, time.process_time() - cpu))
    # Medians, as the first batches also load the indexes.
    wall, cpu = map(statistics.median, zip(*seconds, strict=True))
    return {"pairs_per_second": round(BATCH_SIZE / wall), "pairs_per_cpu_second": round(BATCH_SIZE / cpu)}


def main() -> None:
    parser = Parser("python -m benchmarks.loader", __doc__)
    parser.add_argument("--shards", type=location_argument, nargs="+", help="by default, 36 x 2048 features")
    parser.add_argument("--batches", type=positive_int, default=200)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if options.shards:
            shards = Shards(options.shards)
        else:
            shards = corpus.random_shards(Path(folder), RANDOM_IMAGES, REGIONS, REGIONS)
        print_result(measure(shards, options.batches), options.json)


if __name__ == "__main__":
    main()
