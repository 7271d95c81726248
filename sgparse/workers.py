"""Spreading work over the cores, in order and in bounded memory."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from itertools import chain, islice
from typing import Self, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_BATCH_CHARACTERS = 64_000


def batches_of(
    texts: Iterable[str], is_paused: Callable[[], bool] = lambda: False, characters: int | None = None
) -> Iterator[list[str]]:
    """Bounded by characters, so that memory is the same for short captions and long ones.

    A batch also ends when `is_paused`, so that no answer waits for a caption yet to be written.
    """
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + 1  # an endless run of empty captions must fill a batch too
        if size >= (characters or _BATCH_CHARACTERS) or is_paused():
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def usable_cores() -> int:
    """Under Slurm or taskset, fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def one_thread() -> Iterator[None]:
    """For a NumPy that is first imported meanwhile, here or in a new process: our matrices are small."""
    before = {name: os.environ[name] for name in _THREAD_COUNTS if name in os.environ}
    os.environ.update(dict.fromkeys(_THREAD_COUNTS, "1"))
    try:
        yield
    finally:
        for name in _THREAD_COUNTS:
            del os.environ[name]
        os.environ.update(before)


def _new_pool(count: int) -> Executor:
    from concurrent.futures import ProcessPoolExecutor  # late, as one caption should not wait for it
    from multiprocessing import get_context

    # Spawned, because a fork is not safe once torch has started its threads.
    return ProcessPoolExecutor(count, get_context("spawn"), _start_worker)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _as_list(work: Callable[[T], Iterable[U]], batch: T) -> list[U]:
    return list(work(batch))


class Workers:
    """A process pool that starts on first use, and never for a single worker or a single batch."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: Executor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def map(
        self, work: Callable[[Sequence[T]], Iterable[U]], items: Sequence[T], batch_size: int
    ) -> Iterator[U]:
        """`work` takes a batch of the items, and gives a result for each."""
        batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
        return chain.from_iterable(self.map_batches(work, batches))

    def map_batches(self, work: Callable[[T], Iterable[U]], batches: Iterator[T]) -> Iterator[Iterable[U]]:
        """Two batches a worker are under way at most. A killed worker raises `BrokenExecutor`."""
        first = list(islice(batches, 2)) if self.count > 1 else []
        if len(first) < 2:
            yield from map(work, chain(first, batches))
            return
        futures = (self._submit(work, batch) for batch in chain(first, batches))
        pending = deque(islice(futures, 2 * self.count))
        while pending:
            results = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield results

    def _submit(self, work: Callable[[T], Iterable[U]], batch: T) -> Future[list[U]]:
        self._pool = self._pool or _new_pool(self.count)
        with one_thread():  # this is when the pool starts a process
            return self._pool.submit(_as_list, work, batch)
