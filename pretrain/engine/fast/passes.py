"""A task's forward and backward pass outside DeepSpeed's hooks, with the gradients returned."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.task import Task
from pretrain.engine.totals import loss_sums, weighted_loss


class Autocast(nn.Module):
    """A module as a task calls it: under autocast if there is a `dtype`, and else as it is."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.module, self._device_type, self._dtype = module, device.type, dtype

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if not self._dtype:
            return self.module(*inputs, **options)
        # A cached cast would be left out of a CUDA graph, and so go stale with the first update.
        with torch.autocast(self._device_type, self._dtype, cache_enabled=False):
            return self.module(*inputs, **options)


class PassResult(NamedTuple):
    sums: Tensor  # [losses and tallies, 3]
    gradients: tuple[Tensor, ...]


class Pass:
    def __init__(self, task: Task, model: Autocast) -> None:
        self.task, self.model = task, model
        self.names = [*task.weights, *task.tallies]
        self.parameters = {name: each for name, each in task.module.named_parameters() if each.requires_grad}

    def __call__(self, micro_batch: MicroBatch, scales: Tensor) -> PassResult:
        """`scales` has a factor for each of `names`. The gradients are in the order of `parameters`."""
        sums = loss_sums(self.task.losses, self.model, micro_batch, self.names)
        parameters = list(self.parameters.values())
        gradients = torch.autograd.grad(weighted_loss(sums, scales), parameters, materialize_grads=True)
        return PassResult(sums.detach(), gradients)
