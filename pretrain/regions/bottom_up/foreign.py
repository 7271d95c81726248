"""Loading weights that others trained: reading them safely, renaming them and folding their batch norms."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.common.errors import InputError, first_few
from pretrain.common.files import reading

_NUMBER_TYPES = ("f2", "f4", "f8", "i4", "i8")

_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_NORM_EPSILON = 1e-5

Tensors = Mapping[str, Tensor]
Shapes = Mapping[str, tuple[int, ...]]


class _Dtype:
    """An unpickled type of plain numbers."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMBER_TYPES:
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """An unpickled array. It replaces NumPy's constructors, which would let a file forge pointers."""

    def __init__(self, *_: object) -> None:
        self.values: NDArray[np.float32] = np.empty(0, np.float32)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if is_fortran else "C").values


def _from_buffer(content: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _PickledArray:
    array = _PickledArray()
    raw = content.encode("latin1") if isinstance(content, str) else content
    array.values = np.frombuffer(raw, dtype.dtype).reshape(shape, order=order).astype(np.float32)
    return array


_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"): OrderedDict,
    # How protocol 2 spells bytes. They stay text until an array takes them.
    ("_codecs", "encode"): lambda text, _encoding: text,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _PickledArray,
    ("numpy.core.multiarray", "_reconstruct"): _PickledArray,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if allowed := _ALLOWED_GLOBALS.get((module.replace("numpy._core", "numpy.core"), name)):
            return allowed
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are read")


class ForeignLayer(NamedTuple):
    """The names that a foreign file gives one of our layers, and the batch norm that follows it there."""

    layer: str
    norm: str | None = None


def check_shapes(source: object, what: str, tensors: Tensors, wanted: Shapes) -> None:
    """Refuse tensors that are missing, left over or of another shape, and name them."""
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "without a place": [name for name in tensors if name not in wanted],
        "of another shape": [
            f"{name} is {list(tensor.shape)} for {list(wanted[name])}"
            for name, tensor in tensors.items()
            if name in wanted and tensor.shape != wanted[name]
        ],
    }
    listed = [f"{len(names)} {fault} ({first_few(names, 3)})" for fault, names in faults.items() if names]
    if listed:
        raise InputError(f"{source}: its tensors do not fit {what}: {'; '.join(listed)}")


def load_foreign(
    source: object, what: str, tensors: Tensors, model: nn.Module, places: Mapping[str, ForeignLayer]
) -> None:
    """Load each of the model's layers in `places` from `tensors`, which must hold those and nothing else."""
    wanted = {}
    for name, place in places.items():
        own = {part: tuple(tensor.shape) for part, tensor in model.get_submodule(name).state_dict().items()}
        if place.norm:
            wanted[f"{place.layer}.weight"] = own["weight"]
            wanted |= {f"{place.norm}.{part}": own["bias"] for part in _NORM_PARTS}
        else:
            wanted |= {f"{place.layer}.{part}": shape for part, shape in own.items()}
    # A batch norm's count of its batches is no weight.
    weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(".num_batches_tracked")}
    check_shapes(source, what, weights, wanted)

    for name, place in places.items():
        layer = model.get_submodule(name)
        if place.norm:
            gain, shift, mean, variance = (tensors[f"{place.norm}.{part}"].float() for part in _NORM_PARTS)
            scale = gain * (variance + _NORM_EPSILON).rsqrt()
            state = {"weight": tensors[f"{place.layer}.weight"], "scale": scale, "bias": shift - mean * scale}
        else:
            state = {part: tensors[f"{place.layer}.{part}"] for part in layer.state_dict()}
        layer.load_state_dict(state)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a .pkl of arrays or a PyTorch file, without running any code that it names."""
    is_pickle = path.suffix.lower() == ".pkl"
    with reading(path), path.open("rb") as file:
        try:
            if is_pickle:
                content = _Unpickler(file, encoding="latin1").load()
            else:
                content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # on damaged bytes, unpickling raises errors of any type
            # torch's own message is a page of advice on how to run the file's code after all.
            cause = error if is_pickle else "it is neither a .pkl nor a PyTorch file of tensors"
            raise InputError(f"{path}: cannot be read as weights: {cause}") from error
    if isinstance(content, Mapping):
        content = content.get("model", content)
    if not isinstance(content, Mapping):
        raise InputError(f"{path}: holds no named tensors")
    tensors = {}
    for name, value in content.items():
        tensors[str(name)] = torch.from_numpy(value.values) if isinstance(value, _PickledArray) else value
        if not isinstance(tensors[str(name)], Tensor):
            raise InputError(f"{path}: {name} is not a tensor")
    return tensors
