"""Weights that others trained, under their names and with their batch norms."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from pretrain.errors import InputError, first_few

_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_NORM_EPSILON = 1e-5

Shapes = Mapping[str, tuple[int, ...]]


class Place(NamedTuple):
    """What a file calls one of our layers, and the batch norm that follows it there."""

    layer: str
    norm: str | None = None


def check_shapes(source: object, what: str, tensors: Mapping[str, Tensor], wanted: Shapes) -> None:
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
    if found := [f"{len(names)} {fault} ({first_few(names, 3)})" for fault, names in faults.items() if names]:
        raise InputError(f"{source}: its tensors do not fit {what}: {'; '.join(found)}")


def shapes_at(model: nn.Module, places: Mapping[str, Place]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, place in places.items():
        own = {part: tuple(tensor.shape) for part, tensor in model.get_submodule(name).state_dict().items()}
        if place.norm:
            shapes[f"{place.layer}.weight"] = own["weight"]
            shapes |= {f"{place.norm}.{part}": own["bias"] for part in _NORM_PARTS}
        else:
            shapes |= {f"{place.layer}.{part}": shape for part, shape in own.items()}
    return shapes


def without_counters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A batch norm's count of its batches is no weight."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".num_batches_tracked")}


def take_weights(model: nn.Module, places: Mapping[str, Place], tensors: Mapping[str, Tensor]) -> None:
    for name, place in places.items():
        layer = model.get_submodule(name)
        if place.norm:
            gain, shift, mean, variance = (tensors[f"{place.norm}.{part}"].float() for part in _NORM_PARTS)
            scale = gain * (variance + _NORM_EPSILON).rsqrt()
            state = {"weight": tensors[f"{place.layer}.weight"], "scale": scale, "bias": shift - mean * scale}
        else:
            state = {part: tensors[f"{place.layer}.{part}"] for part in layer.state_dict()}
        layer.load_state_dict(state)
