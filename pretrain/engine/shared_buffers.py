"""Buffers that loader workers fill and their rank reads, used over and over.

Fresh shared memory for each batch would cost as much, in page faults, as building the batch. These buffers
are not in /dev/shm either, which containers keep small.
"""

import logging
import mmap
import os
import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)

# Only pages that are written take memory, so there can be more buffers, and larger ones, than are needed.
BUFFER_BYTES, BUFFERS_PER_WORKER = 2**31, 8

_pools: "weakref.WeakValueDictionary[int, SharedBuffers]" = weakref.WeakValueDictionary()


class _Deferred(partial[Tensor]):
    """A call that turns into its result on the way through a pipe."""

    def __reduce__(self) -> Any:
        return self.func, self.args


class SharedBuffers:
    """Made before the workers are forked. A buffer is reused once no tensor in either process lies in it."""

    def __init__(self, workers: int) -> None:
        self.memory: mmap.mmap | None = None
        """None off Linux and under a tight `ulimit -v`. Batches are then copied through a pipe."""
        self._at_the_rank = mmap.mmap(-1, 1 + workers * BUFFERS_PER_WORKER)
        self._at_the_worker: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._rank_pid, _pools[id(self)] = os.getpid(), self
        if workers and hasattr(os, "memfd_create"):
            try:
                with os.fdopen(os.memfd_create("batches"), "r+b") as file:
                    file.truncate(size := workers * BUFFERS_PER_WORKER * BUFFER_BYTES)
                    self.memory = mmap.mmap(file.fileno(), size)
                self.memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill every page
            except OSError as error:
                log.warning("batches go through a pipe, which is slower (%s); see ulimit -v and -f", error)

    def claim(self, worker: int) -> np.ndarray | None:
        """In a worker: the first of its buffers that is free."""
        for number in range(worker * BUFFERS_PER_WORKER, (worker + 1) * BUFFERS_PER_WORKER):
            if self.memory and not self._at_the_rank[number] and number not in self._at_the_worker:
                return self._at_the_worker.setdefault(number, self._view(number, BUFFER_BYTES))
        return None

    def sent(self, buffer: Tensor) -> Any:
        """What to send for `buffer`: its number if it is one of these, or else a copy of its bytes."""
        for number, memory in self._at_the_worker.items():
            if memory.ctypes.data == buffer.data_ptr():
                self._at_the_rank[number] = True
                return _Deferred(_received, id(self), number, len(buffer))
        return _Deferred(torch.tensor, buffer.numpy())

    def _view(self, number: int, size: int) -> np.ndarray:
        return np.frombuffer(self.memory or b"", np.uint8, size, number * BUFFER_BYTES)

    def _release(self, number: int) -> None:
        if os.getpid() == self._rank_pid:  # a later fork has only a copy of the rank's tensors
            self._at_the_rank[number] = False


def _received(pool: int, number: int, size: int) -> Tensor:
    memory = _pools[pool]._view(number, size)
    weakref.finalize(memory, _pools[pool]._release, number)
    return torch.from_numpy(memory)
