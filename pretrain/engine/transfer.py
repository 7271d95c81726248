"""A step's batches on their way from a loader worker to the device, all in one buffer.

Each of their dozens of tensors would otherwise need its own shared memory, its own pinning and its own copy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from pretrain.batch_memory import ALIGNMENT, arena


@dataclass
class _Slot:
    offset: int
    dtype: torch.dtype
    shape: torch.Size

    def tensor_in(self, buffer: Tensor) -> Tensor:
        """Not a view: autograd would take a change to one for a change to all."""
        start, tensor = self.offset // self.dtype.itemsize, buffer.new_empty(0, dtype=self.dtype)
        return tensor.set_(buffer.untyped_storage(), start, self.shape)  # type: ignore[call-overload]


def map_parts(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Through lists, tuples, named tuples and dictionaries, at any depth."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        rebuilt = getattr(value, "_make", type(value))
        return rebuilt(map_parts(part, kind, change) for part in value)
    if isinstance(value, dict):
        return {key: map_parts(part, kind, change) for key, part in value.items()}
    return value


@dataclass
class Parcel:
    buffer: Tensor
    outline: Any
    """What was packed, with a slot in the place of each tensor."""

    @classmethod
    def of(cls, value: Any) -> Self:
        """In the arena if it has room. Tensors that were built there stay where they are."""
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
        """The DataLoader calls this, in a thread of its own."""
        return replace(self, buffer=self.buffer.pin_memory())


class Delivery:
    """To a GPU, the copy runs on its own stream, beside whatever is computed until `receive`."""

    def __init__(self, parcel: Parcel, device: torch.device) -> None:
        self._buffer, self._outline, self._arrival = parcel.buffer, parcel.outline, None
        if device.type == "cuda":
            with torch.cuda.stream(stream := _copy_stream(device)):
                self._buffer = parcel.buffer.to(device, non_blocking=True)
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
