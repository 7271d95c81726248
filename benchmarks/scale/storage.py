"""What feeding a cluster from a bucket costs: requests, bytes, speed, and the memory of the indexes.

`http` and `s3` read an epoch from a server on loopback: one that delays each reply by 30 ms, or moto's.
Their corpus is one real shard of 36 x 2048 features, with one caption an image, under many names. The blocks
have their usual size. The order has 4 lanes, and a window is a quarter of the corpus.
`indexes` has many workers read every index of a large corpus. `simulate` walks through the order alone.
"""

import gc
import hashlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.support import corpus, servers
from benchmarks.support.measuring import cpu_seconds_of
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.environment import keep_freed_memory
from pretrain.common.files import write_json
from pretrain.engine.data.loader import Prefetcher, load_steps, rank_shares
from pretrain.engine.ranks import Ranks
from pretrain.model.config import ModelConfig
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.recipes.schema import PretrainingData
from pretrain.shards.format import MANIFEST_FILE, index_path, tar_path
from pretrain.shards.mixture import Mixture, ReadAhead
from pretrain.shards.order import OrderConfig
from pretrain.shards.reader import Shards
from pretrain.shards.storage.cache import REQUEST_BYTES
from pretrain.shards.storage.location import location
from pretrain.shards.writer import IMAGES_PER_SHARD

DELAY_SECONDS, NODES, BATCH_SIZE, WORKERS = 0.03, 4, 32, 3
PAIR_BYTES = 154_696  # of the corpus that `http` reads
_CPU = torch.device("cpu")
_FORK = multiprocessing.get_context("fork")


def repeated_shard(folder: Path, images: int, copies: int, regions: int) -> Shards:
    """One real shard under many names. Each copy's index differs, so that no cache takes one for another."""
    source = folder.with_name(f".{folder.name}")
    (manifest,) = corpus.random_shards(source, images, regions, regions).manifests
    (shard,), shards = manifest.shards, []
    folder.mkdir()
    for name in (f"shard-{number:05d}" for number in range(copies)):
        index = index_path(source, shard.name).read_bytes() + name.encode()
        index_path(folder, name).write_bytes(index)
        tar_path(folder, name).hardlink_to(tar_path(source, shard.name))
        shards.append(replace(shard, name=name, index_sha256=hashlib.sha256(index).hexdigest()))
    shutil.rmtree(source)
    counts = {name: count * copies for name, count in manifest.counts.items()}
    write_json(folder / MANIFEST_FILE, asdict(replace(manifest, shards=shards, counts=counts)))
    return Shards([folder])


class _Trial:
    """Reads one corpus through the loader, from its folder or from its URL."""

    def __init__(self, local: Shards, url: str, served: servers.Served, scratch: Path) -> None:
        self.local, self.url, self.served, self.scratch = local, url, served, scratch
        self.pairs, self.bytes = local.caption_count, sum(shard.about.tar_bytes for shard in local.sets[0])
        self._tokenizer = corpus.tokenizer()

    def batches(self, place: object, **keys: Any) -> PretrainingBatches:
        keys = {"lanes": NODES, "window_pairs": self.pairs // 4} | keys
        data = PretrainingData(shards=[location(str(place))], **keys)
        shards = data.open(self.scratch)
        return PretrainingBatches(
            shards, self._tokenizer, ModelConfig(), ObjectivesConfig(), 0, order=data.order
        )

    @contextmanager
    def steps(self, samples: range, node: int = 0, nodes: int = 1, **keys: Any) -> Iterator[Iterator[Any]]:
        batches, ranks = self.batches(self.url, **keys), Ranks(node, nodes, _CPU)
        with closing(load_steps(batches, samples, BATCH_SIZE, BATCH_SIZE, ranks, WORKERS)) as steps:
            yield iter(Prefetcher(steps, lambda _: None))

    def served_for(self, samples: range, node: int = 0, nodes: int = 1, **keys: Any) -> tuple[int, int]:
        """The requests and the bytes from opening the shards to the last of `samples`."""
        self.served.take()
        with self.steps(samples, node, nodes, **keys) as steps:
            deque(steps, maxlen=0)
        return self.served.take()

    @contextmanager
    def new_cache(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield folder

    def one_node(self, turns: int) -> dict[str, Any]:
        opening = self.served_for(range(0), cache="none")[0]
        sample = range(4 * BATCH_SIZE)
        today = self.served_for(sample, cache="none", lanes=1)[0] - opening - len(self.local.sets[0])
        with self.new_cache() as cache:
            requests, size = self.served_for(range(self.pairs), cache=cache)
            later = self.served_for(range(self.pairs, 2 * self.pairs), cache=cache)[0] - opening
            return {
                "requests_per_pair_without_a_cache": round(today / len(sample), 2),
                "requests_per_pair_in_the_first_epoch": round(requests / self.pairs, 4),
                "requests_to_open_the_shards": opening,
                "share_of_the_corpus_fetched": round(size / self.bytes, 3),
                "requests_in_the_second_epoch": later,
                "warm_rate_against_local_shards": self._warm_rate(cache, turns),
            }

    def _warm_rate(self, cache: str, turns: int, size: int = 256) -> float:
        """By CPU time, batch by batch in turns."""
        seconds = dict.fromkeys([self.batches(self.local), self.batches(self.url, cache=cache)], 0.0)
        for number, positions in enumerate(np.arange((1 + 20 * turns) * size).reshape(-1, size)):
            for batches in list(seconds)[:: 1 if number % 2 else -1]:

                def load(batches: PretrainingBatches = batches, positions: Any = positions) -> None:
                    batches.locality.prefetch(positions, 10**9)
                    batches[positions]

                seconds[batches] += cpu_seconds_of(load) * bool(number)  # the first opens the files
        local, cached = seconds.values()
        return round(local / cached, 3)

    def several_nodes(self) -> dict[str, Any]:
        served = []
        for node in range(NODES):
            with self.new_cache() as cache:
                served.append(
                    self.served_for(range(self.pairs), node, NODES, cache=cache, cache_gb=self.bytes / 5e9)
                )
        return {
            "share_of_the_corpus_for_each_of_four_nodes": [round(size / self.bytes, 3) for _, size in served],
            "requests_per_pair_of_four_nodes": round(sum(requests for requests, _ in served) / self.pairs, 4),
        }

    def first_batch(self, turns: int) -> dict[str, Any]:
        def seconds(start: int, **keys: Any) -> float:
            began = time.perf_counter()
            with self.steps(range(start, 10**9), **keys) as steps:
                next(steps)
                return time.perf_counter() - began

        result = {}
        for name, start in (("start", 0), ("resume", int(1.4 * self.pairs) // BATCH_SIZE * BATCH_SIZE)):
            cached, plain = [], []
            for _ in range(turns):
                plain.append(seconds(start, cache="none", lanes=1))
                with self.new_cache() as cache:
                    cached.append(seconds(start, cache=cache))
            ratio = statistics.median(cached) / statistics.median(plain)
            result[f"time_to_the_first_batch_at_a_{name}_against_no_cache"] = round(ratio, 2)
        return result


def from_a_server(kind: str, root: Path, images: int, shards: int, turns: int) -> dict[str, Any]:
    (root / "served").mkdir()
    local, served = repeated_shard(root / "served/corpus", images, shards, regions=36), servers.Served()
    if kind == "s3":
        server = servers.s3_server(root / "served", served)
    else:
        server = servers.http_server(root / "served", DELAY_SECONDS, served)
    os.environ.update(servers.AWS_ENVIRONMENT)
    with servers.in_a_process(server) as port:
        os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = address = (
            f"http://127.0.0.1:{port}"
        )
        trial = _Trial(
            local, f"s3://{servers.BUCKET}/corpus" if kind == "s3" else f"{address}/corpus", served, root
        )
        gc.freeze()
        about = {"pairs": trial.pairs, "gb": round(trial.bytes / 1e9, 2)}
        return about | trial.one_node(turns) | trial.several_nodes() | trial.first_batch(turns)


def index_memory(root: Path, images: int, workers: int) -> dict[str, Any]:
    """All workers stay alive, and a page that they share counts once."""
    per_shard = min(images, IMAGES_PER_SHARD)
    shards = repeated_shard(root / "corpus", per_shard, images // per_shard, regions=1)
    results = _FORK.SimpleQueue()

    def own_bytes() -> int:
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))

    def work() -> None:
        at_first = own_bytes()
        shards.digests_of([0])  # a fork's first work copies pages of the interpreter, whatever the corpus
        before = own_bytes()
        shards.digests_of(range(0, shards.image_count, per_shard))
        for shard in shards._open.values():  # every page, as an epoch would
            for column in (shard.images, shard.captions, shard.digests):
                column.view(np.uint8)[::1024].sum()
        results.put(np.array([own_bytes() - before, before - at_first]))
        time.sleep(10**6)

    os.sync()  # or the new indexes' pages would count as dirty
    gc.freeze()
    processes, private = [_FORK.Process(target=work, daemon=True) for _ in range(workers)], np.zeros(2)
    for process in processes:
        process.start()
        private += results.get()
    maps = (each for process in processes for each in psutil.Process(process.pid).memory_maps())
    mapped = sum(each.pss for each in maps if each.path.endswith(".npz"))
    for process in processes:
        process.kill()
    sizes = {"mapped_gb": mapped, "private_gb": private[0], "total_gb": mapped + private[0]}
    sizes["besides_for_any_corpus_gb"] = private[1]
    return {"images": shards.image_count, "workers": workers} | {
        k: round(v / 1e9, 3) for k, v in sizes.items()
    }


def simulate(pairs: int, nodes: int) -> dict[str, Any]:
    """The neediest of three nodes of eight GPUs with 64 pairs each, over one epoch."""
    sets: Any = SimpleNamespace(captions_per_set=[pairs], folders=[""], captions_of=lambda _: [], cache=None)
    mixture, batch_size, needs = Mixture(sets, 0, order=OrderConfig(lanes=None)), 512 * nodes, []
    stride, block_bytes = min(mixture.window_pairs, pairs) // 4, mixture.lanes.block_pairs * PAIR_BYTES
    for node in (0, nodes // 2, nodes - 1):
        ranks = Ranks(node, nodes, _CPU)
        steps = np.arange(4 * batch_size).reshape(4, -1)
        own = [rank_shares(step, 512, 1, ranks, ReadAhead(mixture, sets))[0] for step in steps]
        lanes, fetched, held = np.unique(mixture.lanes.of(np.concatenate(own))), [], 0
        for position in range(0, pairs, 3 * stride):
            ahead = np.minimum(position + stride * np.arange(4), pairs - 1)
            fetched.append(mixture.blocks_near(ahead, lanes)[:, 0])
            held = max(held, len(fetched[-1]))
        needs.append((len(np.unique(np.concatenate(fetched))), held, len(lanes)))
    blocks, held, lane_count = max(needs)
    return {
        "lanes": lane_count,
        "tb_in_an_epoch": round(blocks * block_bytes / 1e12, 2),
        "share_of_the_corpus": round(blocks * mixture.lanes.block_pairs / pairs, 4),
        "requests_in_an_epoch": blocks * -(-block_bytes // REQUEST_BYTES),
        "cache_gb": round(held * block_bytes / 1e9, 1),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.scale.storage", __doc__)
    parser.add_argument("what", choices=["http", "s3", "indexes", "simulate"])
    parser.add_argument("--shards", type=positive_int, default=32, help="for http and s3")
    parser.add_argument("--images_per_shard", type=positive_int, default=1000, help="likewise")
    parser.add_argument("--turns", type=positive_int, default=5, help="of each comparison of times")
    parser.add_argument("--images", type=positive_int, default=4_000_000, help="for indexes")
    parser.add_argument("--workers", type=positive_int, default=96, help="likewise")
    parser.add_argument("--pairs", type=positive_int, default=10**9, help="for simulate")
    parser.add_argument("--nodes", type=positive_int, nargs="+", default=[128, 96, 32, 4], help="likewise")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    warnings.filterwarnings("ignore", "This DataLoader will create")
    keep_freed_memory()
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as root:
        if options.what == "simulate":
            result = {f"{nodes}_nodes": simulate(options.pairs, nodes) for nodes in options.nodes}
        elif options.what == "indexes":
            result = index_memory(Path(root), options.images, options.workers)
        else:
            result = from_a_server(
                options.what, Path(root), options.images_per_shard, options.shards, options.turns
            )
    print_result(result, options.json)


if __name__ == "__main__":
    main()
