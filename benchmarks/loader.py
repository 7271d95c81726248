"""Pairs per CPU-second from shards to finished batches, in turns with stock webdataset only decoding them."""

import gc
import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.numpy
import torch
import webdataset

from benchmarks.support import corpus
from benchmarks.support.measuring import cpu_seconds_of, spread
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.environment import keep_freed_memory
from pretrain.engine.data.loader import Prefetcher, load_steps
from pretrain.engine.ranks import Ranks
from pretrain.model.config import ModelConfig
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.shards.reader import Shards
from pretrain.shards.storage.location import location_argument

RANDOM_IMAGES, REGIONS = 2048, 36
_BATCHES_PER_TURN = 10


def _through_a_worker(batches: PretrainingBatches, size: int, rounds: int) -> dict[str, float]:
    """The time of both processes, in turns with building batches here, so that a busy machine slows both."""
    earlier = set(psutil.Process().children())
    steps = load_steps(batches, range(10**9), size, size, Ranks(0, 1, torch.device("cpu")), workers=1)
    passed = iter(Prefetcher(steps, lambda _: None))
    built = (batches[np.arange(start, start + size)] for start in count(0, size))

    def seconds_of_a_turn(items: Iterator[Any]) -> float:
        start = time.process_time() + sum(worker.cpu_times()[:2])
        deque(islice(items, _BATCHES_PER_TURN), maxlen=0)
        while worker.status() == psutil.STATUS_RUNNING or worker.cpu_percent(0.03):
            time.sleep(0.01)  # until it has prefetched as many steps as at the start
        return time.process_time() + sum(worker.cpu_times()[:2]) - start

    with closing(steps):
        next(passed)
        (worker,) = set(psutil.Process().children()) - earlier
        turns = math.ceil(rounds / _BATCHES_PER_TURN)
        seconds = [(seconds_of_a_turn(passed), seconds_of_a_turn(built)) for _ in range(1 + turns)]
    there, here = np.sum(seconds[1:], axis=0).tolist()  # the first turn touches new memory
    return {
        "pairs_per_cpu_second_through_a_worker": round(turns * _BATCHES_PER_TURN * size / there),
        "share_of_the_rate_through_a_worker": round(here / there, 4),
    }


def measure(shards: Shards, size: int, rounds: int) -> dict[str, Any]:
    """On both sides, a pair is one image read."""
    batches = PretrainingBatches(shards, corpus.tokenizer(), ModelConfig(), ObjectivesConfig(), seed=0)
    tars = [str(shard.tar) for stored in shards.sets for shard in stored]
    decoder = webdataset.handle_extension("safetensors", safetensors.numpy.load)
    samples = iter(webdataset.WebDataset(tars, shardshuffle=False).decode(decoder).repeat())

    def decode() -> None:
        for _ in islice(samples, size):
            pass

    ours, stock = [], []
    for positions in np.arange((1 + rounds) * size).reshape(-1, size):
        ours.append(cpu_seconds_of(lambda positions=positions: batches[positions]))
        stock.append(cpu_seconds_of(decode))
    del ours[0], stock[0]  # the first round opens the files
    return {
        "pairs_per_cpu_second": round(rounds * size / sum(ours)),
        "webdataset_pairs_per_cpu_second": round(rounds * size / sum(stock)),
        "speedup_over_webdataset": round(sum(stock) / sum(ours), 4),
        "speedup_per_batch": spread([slow / fast for slow, fast in zip(stock, ours, strict=True)]),
        **_through_a_worker(batches, size, rounds),
        "batch_size": size,
    }


def main() -> None:
    parser = Parser("python -m benchmarks.loader", __doc__)
    parser.add_argument("--shards", type=location_argument, nargs="+", help="by default, 36 x 2048 features")
    parser.add_argument("--batch_size", type=positive_int, default=256, help="by default base's micro-batch")
    parser.add_argument("--batches", type=positive_int, default=60)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    # As in a loader worker, and for both sides.
    keep_freed_memory()
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        if options.shards:
            shards = Shards(options.shards)
        else:
            shards = corpus.random_shards(Path(folder), RANDOM_IMAGES, REGIONS, REGIONS)
        gc.freeze()
        result = measure(shards, options.batch_size, options.batches)
        smaller = measure(shards, -(-options.batch_size // 4), 4 * options.batches)
        print_result(result | {"at_a_quarter_of_the_batch": smaller}, options.json)


if __name__ == "__main__":
    main()
