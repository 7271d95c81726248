"""The NumPy arrays in a pickle, read without running anything that the file names."""

import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_NUMBER_TYPES = ("f2", "f4", "f8", "i4", "i8")


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMBER_TYPES:
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray:
    """Stands in for NumPy's own constructors, which would let a file forge pointers to objects."""

    def __init__(self, *_: object) -> None:
        self.values: NDArray[np.float32] = np.empty(0, np.float32)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if is_fortran else "C").values


def _from_buffer(content: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> PickledArray:
    array = PickledArray()
    raw = content.encode("latin1") if isinstance(content, str) else content
    array.values = np.frombuffer(raw, dtype.dtype).reshape(shape, order=order).astype(np.float32)
    return array


_STAND_INS = {
    ("collections", "OrderedDict"): OrderedDict,
    # How protocol 2 spells bytes. They stay text until an array takes them.
    ("_codecs", "encode"): lambda text, _encoding: text,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): PickledArray,
    ("numpy.core.multiarray", "_reconstruct"): PickledArray,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if stand_in := _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name)):
            return stand_in
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are read")


def load_array_pickle(file: BinaryIO) -> Any:
    """Plain containers and values, with a `PickledArray` of fp32 for each array."""
    return _Unpickler(file, encoding="latin1").load()
