"""The optimizer step as DeepSpeed takes it, with a hook on each parameter. It serves any task and layout."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Task
from pretrain.engine.totals import COUNT, loss_sums, target_counts, weighted_loss
from pretrain.engine.zero.flops import FlopCount
from pretrain.engine.zero.quiet_deepspeed import deepspeed

# Counting FLOPs slows Python down, so only the first steps are counted.
_COUNTED_STEPS = 8


def skip_per_parameter_work(optimizer: Any, ranks: Ranks) -> None:
    """Patch a ZeRO-1 or -2 optimizer so that it does no work per parameter after the backward pass.

    DeepSpeed checks each gradient for overflow, takes each one's norm, and points each parameter at the
    place where it already is: thousands of operator calls, for which a GPU with a small batch has to wait.
    Its other optimizers, and an offloaded one, are left as they are.
    """
    if type(optimizer) is not deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer:
        return
    if optimizer.cpu_offload:
        return
    divisor = 1.0

    def scaled_global_norm() -> float:
        """The step's one read from the device. DeepSpeed skips the step if it is not finite."""
        nonlocal divisor
        gradients = [gradient for group in optimizer.averaged_gradients.values() for gradient in group]
        squares = torch.stack(torch._foreach_norm(gradients, dtype=torch.float32)).square().sum()
        norm, limit = ranks.sum(squares).item() ** 0.5, optimizer.clip_grad
        divisor = max(optimizer.loss_scale, norm / limit if limit else 0.0)
        return norm

    def unscale_and_clip_grads(gradients: list[Tensor], _norm: float) -> None:
        if divisor != 1:
            torch._foreach_div_(gradients, divisor)

    optimizer.scaled_global_norm = scaled_global_norm
    optimizer.unscale_and_clip_grads = unscale_and_clip_grads
    optimizer.check_overflow = lambda partition_gradients: None
    optimizer._update_model_bit16_weights = lambda group: None


class HookedStep:
    """An optimizer step through the `backward` and `step` of DeepSpeed's `engine`, which holds the module."""

    def __init__(self, task: Task, engine: Any, clip_norm: float, ranks: Ranks, *, compiled: bool) -> None:
        self._task, self._engine, self._clip_norm, self._ranks = task, engine, clip_norm, ranks
        self._compiled, self._stage = compiled, engine.zero_optimization_stage()
        skip_per_parameter_work(engine.optimizer, ranks)
        # A lone rank would copy all its gradients into a bucket and back.
        engine.enable_backward_allreduce = bool(self._stage) or ranks.count > 1
        self._flops, self._steps_taken = FlopCount(), 0
        self._names = list(task.factors)
        # DeepSpeed averages gradients over the ranks; we want each sum divided by its global count.
        self._loss_weights = torch.tensor([*task.factors.values()], device=ranks.device) * ranks.count

    @property
    def forward_flops(self) -> float:
        """The FLOPs of this rank's forward passes in a usual step."""
        return self._flops.forward / min(self._steps_taken, _COUNTED_STEPS)

    def __call__(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, float]:
        """Take a step. Returns this rank's totals, and the gradient's norm: not finite if it was skipped."""
        task, engine, ranks = self._task, self._engine, self._ranks
        self._steps_taken += 1
        totals = torch.zeros(len(self._names), 3, device=ranks.device)
        totals[:, COUNT] = counts = target_counts(micro_batches, self._names, ranks.device)
        scales = self._loss_weights / ranks.sum(counts).clamp(min=1)
        counts_late = any(name not in micro_batches[0].batch.counts for name in task.weights)

        for micro_batch in micro_batches:
            sums = self._forward(micro_batch)
            if counts_late:  # later micro-batches are unknown, so each takes an equal part of such a loss
                late = ranks.sum(sums[:, COUNT].detach().clone()) * len(micro_batches)
                scales = self._loss_weights / (counts + late).clamp(min=1)
            engine.backward(weighted_loss(sums, scales), scale_wrt_gas=False)
            totals += sums.detach()
            if self._stage == 0 and engine.is_gradient_accumulation_boundary():
                return totals, self._step_unsharded()
            engine.step()
        return totals, float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.inf

    def _forward(self, micro_batch: MicroBatch) -> Tensor:
        forward = partial(loss_sums, self._task.losses, self._engine, micro_batch, self._names)
        if self._steps_taken > _COUNTED_STEPS:
            return forward()
        if not self._compiled:
            with self._flops:
                return forward()
        # Compiled layers hide their arithmetic, so a pass of its own counts it, and leaves dropout as it was.
        device = self._ranks.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad(), self._flops:
            forward()
        return forward()

    def _step_unsharded(self) -> float:
        """Clip and step at stage 0, where DeepSpeed neither reports the norm nor keeps a NaN out."""
        parameters, scaler = list(self._task.module.parameters()), self._engine.torch_autocast_z0_gradscaler
        loss_scale = scaler.get_scale() if scaler else 1.0
        norm = get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        skipped = not math.isfinite(value := norm.item())
        if skipped and not scaler:  # fp16's scaler must see the overflow, and skips by itself
            self._task.module.zero_grad()
        elif not skipped and 0 < self._clip_norm < value / loss_scale:
            clip_grads_with_norm_(parameters, self._clip_norm * loss_scale, norm)
        self._engine.step()
        return value / loss_scale
