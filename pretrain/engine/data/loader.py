"""Each rank's share of each step's samples, built ahead by workers."""

import gc
import math
import multiprocessing
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import DataLoader, Dataset, get_worker_info

from pretrain.common.environment import keep_freed_memory
from pretrain.common.errors import CommandError, InputError
from pretrain.common.memory import arena
from pretrain.common.rng import Indices
from pretrain.engine.cluster.signals import ignore_outside_signals, signals_blocked
from pretrain.engine.data.transfer import DeviceCopy, PackedBatch, SharedBuffers
from pretrain.engine.ranks import Ranks, micro_batch_sizes, worker_count
from pretrain.engine.task import BatchSource
from pretrain.shards.storage.cache import Footprint

PREFETCHED_STEPS = 2  # by each worker
_STEPS_BEFORE_PREFETCH = 2  # training cannot begin without these, so they wait for no large download


class Locality(Protocol):
    """A batch source's optional `locality`, which keeps each node to the blocks of its own lanes."""

    def footprint(self, positions: Indices) -> Footprint:
        """Work out what a node needs that trains on the lanes of `positions`."""

    def by_lane(self, positions: Indices) -> Indices | None:
        """Sort a step so that a node's part needs the fewest blocks. None if that makes no difference."""

    def prefetch(self, positions: Indices, end: int) -> None:
        """Start fetching what follows `positions` in their lanes, in a stream that stops at `end`."""


class MicroBatch(NamedTuple):
    """One pass's batch on one rank."""

    batch: Any
    counted: bool
    """False for a dummy batch where a rank's share is empty: ZeRO needs equally many passes on every rank."""


def rank_shares(
    positions: Indices, micro_batch_size: int, group_size: int, ranks: Ranks, locality: Locality | None = None
) -> list[Indices]:
    """Cut a step into micro-batches, and return the positions of those that fall to this rank."""
    sizes = micro_batch_sizes(len(positions), micro_batch_size, ranks.count, group_size)
    by_rank = [sizes[rank :: ranks.count] for rank in range(ranks.count)]
    if locality and (by_lane := locality.by_lane(positions)) is not None:
        start = sum(map(sum, by_rank[: ranks.rank]))  # in one piece, and so is a node's
        return np.split(by_lane[start:], np.cumsum(by_rank[ranks.rank]))[:-1]
    return np.split(positions, np.cumsum(sizes))[ranks.rank : -1 : ranks.count]


@dataclass
class _Steps(Dataset[PackedBatch | CommandError]):
    """A dataset whose item n is this rank's packed micro-batches of step n."""

    source: BatchSource
    samples: range
    batch_size: int
    micro_batch_size: int
    group_size: int
    ranks: Ranks
    buffers: SharedBuffers

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def __getitem__(self, step: int) -> PackedBatch | CommandError:
        positions = np.array(self.samples[step * self.batch_size : (step + 1) * self.batch_size])
        locality = getattr(self.source, "locality", None)
        shares = rank_shares(positions, self.micro_batch_size, self.group_size, self.ranks, locality)
        if worker := get_worker_info():
            arena.reset(self.buffers.claim(worker.id))
        try:
            if locality and step >= _STEPS_BEFORE_PREFETCH:
                locality.prefetch(np.concatenate(shares), self.samples.stop)
            micro_batches = [
                MicroBatch(self.source[share if len(share) else positions[:1]], counted=len(share) > 0)
                for share in shares
            ]
        except CommandError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error
        packed = PackedBatch.of(micro_batches)
        return PackedBatch(self.buffers.sent(packed.buffer), packed.outline) if worker else packed


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(number: int) -> None:
    ignore_outside_signals(number)
    keep_freed_memory()
    gc.freeze()  # or each full collection would walk through, and so copy, all that the rank has loaded


def _try_queues(count: int) -> None:
    """Fail early for want of locks or pipes. A DataLoader that does so prints a traceback when deleted."""
    for queue in [multiprocessing.get_context("fork").Queue() for _ in range(count)]:
        queue.close()


def load_steps(
    source: BatchSource,
    samples: range,
    batch_size: int,
    micro_batch_size: int,
    ranks: Ranks,
    workers: int | None = None,
    group_size: int = 1,
) -> Generator[DeviceCopy, None, None]:
    """Cut `samples` into global batches, and send this rank's micro-batches of each to its device."""
    on_gpu = ranks.device.type == "cuda"
    workers = min(worker_count(workers, on_gpu), math.ceil(len(samples) / batch_size))
    steps = _Steps(source, samples, batch_size, micro_batch_size, group_size, ranks, SharedBuffers(workers))
    loader = DataLoader(
        steps,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=PREFETCHED_STEPS if workers else None,
        worker_init_fn=_start_worker,
        pin_memory=on_gpu,
        multiprocessing_context="fork" if workers else None,
    )
    try:
        if workers:
            _try_queues(2 * workers + 3)
        with signals_blocked():
            loaded = iter(loader)
    except OSError as error:
        raise InputError(
            f"{workers} loader workers cannot start: {error.strerror}; they need a few open files"
            " (ulimit -n) and a little of /dev/shm (docker run --shm-size), or lower train.workers"
        ) from None
    try:
        for step in loaded:
            if isinstance(step, CommandError):
                raise step
            yield DeviceCopy(step, ranks.device)
    finally:
        del loaded  # ends the workers now, though a traceback may hold on to this frame


def load_epoch(
    source: BatchSource, micro_batch_size: int, ranks: Ranks, workers: int | None, group_size: int = 1
) -> Iterator[MicroBatch]:
    """Load each sample once, to evaluate. If one rank cannot read its part, all raise that error."""
    size = micro_batch_size // group_size * group_size
    steps = load_steps(source, range(len(source)), size * ranks.count, size, ranks, workers, group_size)
    with closing(steps):
        while True:
            step, failure = None, None
            try:
                step = next(steps, None)
            except CommandError as error:
                failure = error
            if ranks.any(failure is not None):
                raise next(filter(None, ranks.gather(failure)))
            if not step:
                return
            yield from step.receive()


class Prefetcher:
    """Prefetches the next step's batches to the device. A read error waits until the current step is done."""

    def __init__(self, steps: Generator[DeviceCopy, None, None], on_wait: Callable[[float], None]) -> None:
        self._steps, self._on_wait = steps, on_wait
        self.failure: CommandError | None = None
        """Why no step will follow the one at hand."""

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        upcoming = self._fetch()
        while upcoming:
            current = upcoming
            try:
                upcoming = self._fetch()
            except CommandError as error:
                self.failure, upcoming = error, None
            yield current.receive()

    def close(self) -> None:
        self._steps.close()

    def _fetch(self) -> DeviceCopy | None:
        start = time.perf_counter()
        step = next(self._steps, None)
        self._on_wait(time.perf_counter() - start)
        return step
