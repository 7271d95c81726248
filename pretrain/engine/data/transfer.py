"""A step's batches on their way from a loader worker to the device, in one reused shared buffer.

Each of their dozens of tensors would otherwise need its own shared memory, its own pinning and its own copy.
Fresh shared memory for each batch would cost as much, in page faults, as building the batch. The buffers
are not in /dev/shm either, which containers keep small.
"""

import logging
import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pretrain.common.memory import ALIGNMENT, arena

log = logging.getLogger(__name__)

# Only pages that are written take memory, so there can be more buffers, and larger ones, than are needed.
BUFFER_BYTES, BUFFERS_PER_WORKER = 2**31, 8


@dataclass
class _Slot:
    """Where a tensor lies in a buffer."""

    offset: int
    dtype: torch.dtype
    shape: torch.Size

    def tensor_in(self, buffer: Tensor) -> Tensor:
        """The tensor in that memory. It is no view, as autograd takes a change to one view for one to all."""
        start, tensor = self.offset // self.dtype.itemsize, buffer.new_empty(0, dtype=self.dtype)
        return tensor.set_(buffer.untyped_storage(), start, self.shape)  # type: ignore[call-overload]


def map_parts(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each `kind` in nested lists, tuples and dictionaries, as a faster `tree_map_only`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        rebuilt = getattr(value, "_make", type(value))
        return rebuilt(map_parts(part, kind, change) for part in value)
    if isinstance(value, dict):
        return {key: map_parts(part, kind, change) for key, part in value.items()}
    return value


@dataclass
class PackedBatch:
    """A nested batch whose tensors all lie in one buffer of bytes."""

    buffer: Tensor
    outline: Any
    """What was packed, with a slot in the place of each tensor."""

    @classmethod
    def of(cls, value: Any) -> Self:
        """Pack `value`, in the arena if that has room. Tensors that were built there stay where they are."""
        placed: list[tuple[_Slot, Tensor]] = []
        size = arena.used + -arena.used % ALIGNMENT

        def place(tensor: Tensor) -> _Slot:
            nonlocal size
            if (offset := arena.offset_of(tensor)) is not None:
                return _Slot(offset, tensor.dtype, tensor.shape)
            placed.append((slot := _Slot(size, tensor.dtype, tensor.shape), tensor))
            size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
            return slot

        outline = map_parts(value, Tensor, place)
        fits = size < len(arena.memory)
        if arena.used and not fits:
            arena.reset()
            return cls.of(value)
        buffer = torch.from_numpy(arena.memory[:size]) if fits else torch.empty(size, dtype=torch.uint8)
        for slot, tensor in placed:
            slot.tensor_in(buffer).copy_(tensor)
        return cls(buffer, outline)

    def pin_memory(self) -> Self:
        """Copy the buffer to pinned memory. The DataLoader calls this, in a thread of its own."""
        return replace(self, buffer=self.buffer.pin_memory())


class DeviceCopy:
    """A packed batch on its way to the device, on a stream of its own, beside what is being computed."""

    def __init__(self, packed: PackedBatch, device: torch.device) -> None:
        self._buffer, self._outline, self._arrival = packed.buffer, packed.outline, None
        if device.type == "cuda":
            with torch.cuda.stream(stream := _copy_stream(device)):
                self._buffer = packed.buffer.to(device, non_blocking=True)
            self._arrival = stream.record_event()

    def receive(self) -> Any:
        if self._arrival:
            computing = torch.cuda.current_stream(self._buffer.device)
            computing.wait_event(self._arrival)
            self._buffer.record_stream(computing)  # or the next copy could reuse it too early
        return map_parts(self._outline, _Slot, lambda slot: slot.tensor_in(self._buffer))


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


_pools: "weakref.WeakValueDictionary[int, SharedBuffers]" = weakref.WeakValueDictionary()


class _Deferred(partial[Tensor]):
    """A call that turns into its result on the way through a pipe."""

    def __reduce__(self) -> Any:
        return self.func, self.args


class SharedBuffers:
    """The buffers that a rank shares with the workers it forks. One is reused once no tensor lies in it."""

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
        """Take the first free one of a worker's buffers. Only that worker calls this."""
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
