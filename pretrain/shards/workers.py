"""Spreading work over the cores, in order and in bounded memory. Nothing here may import NumPy."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Self, TypeVar

from pretrain.errors import CommandError

T = TypeVar("T")
U = TypeVar("U")


def usable_cores() -> int:
    """Under Slurm or taskset, fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker() -> None:
    # NumPy reads these when it is first imported, which is after this.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class Workers:
    """Processes start on first use, and never for a single worker or a single batch."""

    def __init__(self, count: int) -> None:
        self.count = count
        # Spawned, because a fork is not safe once torch has started its threads.
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(
        self, work: Callable[[Sequence[T]], Iterable[U]], items: Sequence[T], batch_size: int
    ) -> Iterator[U]:
        """`work` takes a batch of items, and returns a list. Two batches a worker are under way at most."""
        batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
        if self.count == 1 or len(items) <= batch_size:
            for batch in batches:
                yield from work(batch)
            return
        try:
            futures = (self._pool.submit(work, batch) for batch in batches)
            pending: deque[Future[Iterable[U]]] = deque(islice(futures, 2 * self.count))
            while pending:
                results = pending.popleft().result()
                pending.extend(islice(futures, 1))
                yield from results
        except BrokenProcessPool as error:
            raise CommandError(
                "a worker was killed, perhaps for lack of memory; run again to resume, with fewer --workers"
            ) from error
