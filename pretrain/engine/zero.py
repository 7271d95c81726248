"""One optimizer step under DeepSpeed, with the same result at any ZeRO stage and on any number of ranks."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from pretrain.engine.config import TrainConfig
from pretrain.engine.deepspeed_config import deepspeed_config
from pretrain.engine.flops import FlopCount
from pretrain.engine.layout import Layout
from pretrain.engine.loader import MicroBatch
from pretrain.engine.precision import probe_precision
from pretrain.engine.quiet_deepspeed import deepspeed
from pretrain.engine.ranks import Ranks
from pretrain.engine.recompute import recompute_in_backward, repeated_layers
from pretrain.engine.task import Task
from pretrain.engine.totals import COUNT, LOSS, loss_sums, target_counts
from pretrain.engine.zero_state import ZeroState
from pretrain.errors import CommandError, InputError

# Counting slows Python down, so only the first steps are counted.
_COUNTED_STEPS = 8


class StepResult(NamedTuple):
    totals: Tensor
    """This rank's share, still on the device."""
    gradient_norm: Tensor
    skipped: bool
    finding_loss_scale: bool
    """fp16 could still lower its loss scale, so an overflow meant no harm."""


class ZeroEngine:
    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        clip_norm: float,
        ranks: Ranks,
        passed_through: dict[str, Any] | None = None,
    ) -> None:
        self.task, self.clip_norm, self.ranks = task, clip_norm, ranks
        layout = Layout.of(config, ranks.count, ranks.device.type == "cuda", probe_precision(ranks.device))
        self.stage, self.precision, self.accumulation = layout.stage, layout.precision, layout.accumulation
        if self.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise InputError("train.precision: this processor has no fp16; use auto, bf16 or fp32")
        if config.activation_checkpointing:
            for layer in repeated_layers(task.module):
                recompute_in_backward(layer)

        weights = {name: parameter.detach() for name, parameter in task.module.named_parameters()}
        self.parameter_count = sum(weight.numel() for weight in weights.values())
        self.model, *_ = deepspeed.initialize(
            model=task.module.train(),
            optimizer=task.optimizer,
            config=deepspeed_config(layout, clip_norm, self.parameter_count, passed_through or {}),
        )
        self._flops, self._steps_taken = FlopCount(), 0
        if self.stage and self.precision == "fp16":  # the loop ends such a run, with its metrics written
            self.model.optimizer.loss_scaler.raise_error_at_min_scale = False
        self.state = ZeroState(self.model, task.optimizer, ranks)
        if self.stage and self.precision != "fp32":
            self.state.set_weights(weights)  # DeepSpeed made its fp32 copies from the rounded weights
        self._names = [*task.weights, *task.tallies]
        loss_weights = torch.tensor(
            [task.weights.get(name, 0.0) for name in self._names], device=ranks.device
        )
        # DeepSpeed averages gradients over the ranks; we want each sum divided by its global count.
        self._loss_weights = loss_weights * ranks.count

    @property
    def forward_flops(self) -> float:
        """Of this rank in a usual step."""
        return self._flops.forward / min(self._steps_taken, _COUNTED_STEPS)

    def step(self, micro_batches: Sequence[MicroBatch], learning_rate: float) -> StepResult:
        self._steps_taken += 1
        for group in self.task.optimizer.param_groups:
            group["lr"] = learning_rate
        finding_loss_scale = self.state.can_lower_loss_scale()
        try:
            return StepResult(*self._accumulate_and_step(micro_batches), finding_loss_scale)
        except torch.OutOfMemoryError as error:
            raise CommandError(
                "out of GPU memory; lower train.micro_batch_size, or set train.activation_checkpointing"
            ) from error

    def _accumulate_and_step(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor, bool]:
        task, ranks = self.task, self.ranks
        totals = torch.zeros(len(self._names), 3, device=ranks.device)
        totals[:, COUNT] = counts = target_counts(micro_batches, self._names, ranks.device)
        scales = self._loss_weights / ranks.sum(counts).clamp(min=1)
        counts_late = any(name not in micro_batches[0].batch.counts for name in task.weights)

        for micro_batch in micro_batches:
            with self._flops if self._steps_taken <= _COUNTED_STEPS else nullcontext():
                sums = loss_sums(task.losses, self.model, micro_batch, self._names)
            if counts_late:  # later micro-batches are unknown, so each takes an equal part of such a loss
                late = ranks.sum(sums[:, COUNT].detach().clone()) * len(micro_batches)
                scales = self._loss_weights / (counts + late).clamp(min=1)
            loss = (sums[:, LOSS] * scales).sum()
            # The factor is 1, or NaN: an infinite loss can have a finite gradient, and must be skipped too.
            self.model.backward(loss * (1 + 0 * loss.detach()), scale_wrt_gas=False)
            totals += sums.detach()
            if self.stage == 0 and self.model.is_gradient_accumulation_boundary():
                return totals, *self._step_unsharded()
            self.model.step()
        norm = torch.as_tensor(self.model.get_global_grad_norm(), dtype=torch.float32, device=ranks.device)
        return totals, norm, not self.model.was_step_applied()

    def _step_unsharded(self) -> tuple[Tensor, bool]:
        """At stage 0, DeepSpeed neither reports the norm nor keeps a NaN out of the weights."""
        parameters = list(self.task.module.parameters())
        loss_scale = scaling.scale if (scaling := self.state.loss_scale) else 1.0
        norm = get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        skipped = not norm.isfinite()
        if skipped and self.precision != "fp16":  # fp16's scaler must see the overflow, and skips by itself
            self.task.module.zero_grad()
        elif not skipped and self.clip_norm:
            clip_grads_with_norm_(parameters, self.clip_norm * loss_scale, norm)
        self.model.step()
        return norm / loss_scale, skipped
