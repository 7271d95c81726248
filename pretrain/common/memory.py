"""Memory for a batch's large arrays. In a loader worker it is shared with the rank, which spares a copy."""

import math

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

ALIGNMENT = 64


class Arena:
    """A bump allocator over one buffer. What does not fit gets ordinary memory."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, memory: NDArray[np.uint8] | None = None) -> None:
        self.memory, self.used = np.empty(0, np.uint8) if memory is None else memory, 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        start, size = self.used + -self.used % ALIGNMENT, math.prod(shape) * np.dtype(dtype).itemsize
        if start + size >= len(self.memory):
            return np.empty(shape, dtype)
        self.used = start + size
        return self.memory[start : self.used].view(dtype).reshape(shape)

    def offset_of(self, tensor: Tensor) -> int | None:
        """The tensor's offset in the buffer; None unless it lies there, contiguous and aligned."""
        offset = tensor.data_ptr() - self.memory.ctypes.data if self.used else -1
        lies_here = 0 <= offset < self.used and not offset % ALIGNMENT and tensor.is_contiguous()
        return offset if lies_here else None

    def lengthened(self, tensor: Tensor, rows: int) -> Tensor:
        """Extend `tensor` to `rows` with uninitialised ones. The latest array here grows without a copy."""
        shape, start = (rows, *tensor.shape[1:]), self.used - tensor.nbytes
        if self.offset_of(tensor) == start and start + math.prod(shape) * tensor.itemsize < len(self.memory):
            self.used = start
            return torch.from_numpy(self.empty(shape, tensor.numpy().dtype))
        longer = tensor.new_empty(shape)
        longer[: len(tensor)] = tensor
        return longer


arena = Arena()
"""The arena of the step being built. Only in a loader worker does it have any memory."""
