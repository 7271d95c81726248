"""Estimates of what a GPU will hold, made on a CPU."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pretrain.engine.data.transfer import PackedBatch, map_parts
from pretrain.engine.parallel import ParallelConfig
from pretrain.engine.task import Batch, Task
from pretrain.engine.zero.config import BUCKET_ELEMENTS
from pretrain.engine.zero.layers import repeated_layers


def state_bytes(
    parameters: int, parallel: ParallelConfig, rank_count: int, *, flat: bool = False
) -> dict[str, float]:
    """The bytes of a GPU's training state, as in the ZeRO paper, for an optimizer with two states."""
    width = 4.0 if parallel.precision == "fp32" or parallel.stage == 0 else 2.0
    if parallel.stage == 0:
        autocast_copy = 0 if parallel.precision == "fp32" else 2
        weights, gradients, optimizer = width + autocast_copy, width, 8.0
    else:
        weights = width / (rank_count if parallel.stage == 3 else 1)
        gradients = width / (rank_count if parallel.stage >= 2 else 1)
        # A rank's part of the fp32 weights, of the two states, and in the step of the fp32 gradient.
        optimizer = 0.0 if parallel.offload else 16 / rank_count
    # ZeRO-3 keeps what it has gathered until a billion elements are live.
    gathered = min(parameters, 10**9) if parallel.stage == 3 else 0
    communication = width * (2 * min(parameters, BUCKET_ELEMENTS) + gathered)
    if flat:  # at any stage, the whole gradient: that of a pass, and the step's sum
        gradients = 2 * width
        communication = width * parameters / rank_count if parallel.stage and rank_count > 1 else 0
    return {
        "weights": weights * parameters,
        "gradients": gradients * parameters,
        "optimizer": optimizer * parameters,
        "communication": communication,
    }


def batch_bytes(batch: Batch) -> int:
    return PackedBatch.of(batch).buffer.nbytes


def activation_bytes(task: Task, batch: Batch, parallel: ParallelConfig, recomputed: bool) -> float:
    """What a real forward pass keeps for its backward pass, scaled to the run's precision."""
    seen = {parameter.untyped_storage().data_ptr() for parameter in task.module.parameters()}
    alive: list[Tensor] = []  # or a freed address could come again
    outside, layers = [0.0], []
    current = outside

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            alive.append(tensor)
            halved = parallel.precision != "fp32" and tensor.is_floating_point() and tensor.itemsize == 4
            current[0] += storage.nbytes() / (2 if halved else 1)
        return tensor.detach()

    def enter(_: Any, inputs: tuple[Any, ...]) -> None:
        nonlocal current
        map_parts(list(inputs), Tensor, keep)
        current = [0.0]
        layers.append(current)

    def leave(*_: Any) -> None:
        nonlocal current
        current = outside

    with ExitStack() as hooks, saved_tensors_hooks(keep, lambda tensor: tensor):
        for layer in repeated_layers(task.module) if recomputed else ():
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
        task.losses(task.module.train(), batch)
    return outside[0] + max((size for (size,) in layers), default=0.0)
