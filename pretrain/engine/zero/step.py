"""One optimizer step under DeepSpeed, with the same result at any ZeRO stage and on any number of ranks."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from pretrain.engine.config import TrainConfig
from pretrain.engine.layout import Layout
from pretrain.engine.loader import MicroBatch
from pretrain.engine.precision import probe_precision
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Task
from pretrain.engine.totals import COUNT, LOSS, loss_sums, target_counts
from pretrain.engine.zero.apex import fuse_layer_norms, fused_adam
from pretrain.engine.zero.compilation import compile_layers, compiler_works
from pretrain.engine.zero.config import deepspeed_config
from pretrain.engine.zero.flops import FlopCount
from pretrain.engine.zero.patches import make_lean
from pretrain.engine.zero.quiet_deepspeed import deepspeed
from pretrain.engine.zero.recompute import recompute_in_backward, repeated_layers
from pretrain.engine.zero.state import ZeroState
from pretrain.errors import CommandError, InputError

log = logging.getLogger(__name__)

# Counting slows Python down, so only the first steps are counted.
_COUNTED_STEPS = 8


class StepResult(NamedTuple):
    totals: Tensor
    """This rank's share, still on the device."""
    gradient_norm: float
    skipped: bool
    finding_loss_scale: bool
    """fp16 could still lower its loss scale, so an overflow meant no harm."""


def _adapt_layers(module: nn.Module, config: TrainConfig, *, compiled: bool) -> None:
    if config.apex_layer_norm:
        if not fuse_layer_norms(module):
            log.warning("train.apex_layer_norm does nothing: this model has no plain LayerNorm")
        elif compiled:
            log.warning("compiled layers do not call apex's LayerNorm; to use it, set train.compile to never")
    if compiled:
        compile_layers(module)
    if config.activation_checkpointing:
        for layer in repeated_layers(module):
            recompute_in_backward(layer)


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
        required = config.compile == "always"
        wanted = required or (config.compile == "gpu" and ranks.device.type == "cuda" and self.stage < 3)
        self.compiled = wanted and compiler_works(ranks.device, required=required)
        _adapt_layers(task.module, config, compiled=self.compiled)

        weights = {name: parameter.detach() for name, parameter in task.module.named_parameters()}
        self.parameter_count = sum(weight.numel() for weight in weights.values())
        self._optimizer = fused_adam(task.optimizer) if config.apex_adam else task.optimizer
        self.model, *_ = deepspeed.initialize(
            model=task.module.train(),
            optimizer=self._optimizer,
            config=deepspeed_config(layout, clip_norm, self.parameter_count, passed_through or {}),
        )
        make_lean(self.model.optimizer, ranks)
        # A lone rank would copy all its gradients into a bucket and back.
        self.model.enable_backward_allreduce = bool(self.stage) or ranks.count > 1
        self._flops, self._steps_taken = FlopCount(), 0
        if self.stage and self.precision == "fp16":  # the loop ends such a run, with its metrics written
            self.model.optimizer.loss_scaler.raise_error_at_min_scale = False
        self.state = ZeroState(self.model, self._optimizer, ranks)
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
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1.0)
        finding_loss_scale = self.state.can_lower_loss_scale()
        try:
            return StepResult(*self._accumulate_and_step(micro_batches), finding_loss_scale)
        except torch.OutOfMemoryError as error:
            raise CommandError(
                "out of GPU memory; lower train.micro_batch_size, or set train.activation_checkpointing"
            ) from error

    def _accumulate_and_step(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, float, bool]:
        task, ranks = self.task, self.ranks
        totals = torch.zeros(len(self._names), 3, device=ranks.device)
        totals[:, COUNT] = counts = target_counts(micro_batches, self._names, ranks.device)
        scales = self._loss_weights / ranks.sum(counts).clamp(min=1)
        counts_late = any(name not in micro_batches[0].batch.counts for name in task.weights)

        for micro_batch in micro_batches:
            sums = self._forward(micro_batch)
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
        return totals, float(self.model.get_global_grad_norm()), not self.model.was_step_applied()

    def _forward(self, micro_batch: MicroBatch) -> Tensor:
        forward = partial(loss_sums, self.task.losses, self.model, micro_batch, self._names)
        if self._steps_taken > _COUNTED_STEPS:
            return forward()
        if not self.compiled:
            with self._flops:
                return forward()
        # Compiled layers hide their arithmetic, so a pass of its own counts it, and leaves dropout as it was.
        device = self.ranks.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad(), self._flops:
            forward()
        return forward()

    def _step_unsharded(self) -> tuple[float, bool]:
        """At stage 0, DeepSpeed neither reports the norm nor keeps a NaN out of the weights."""
        parameters = list(self.task.module.parameters())
        loss_scale = scaling.scale if (scaling := self.state.loss_scale) else 1.0
        norm = get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        skipped = not math.isfinite(value := norm.item())
        if skipped and self.precision != "fp16":  # fp16's scaler must see the overflow, and skips by itself
            self.task.module.zero_grad()
        elif not skipped and 0 < self.clip_norm < value / loss_scale:
            clip_grads_with_norm_(parameters, self.clip_norm * loss_scale, norm)
        self.model.step()
        return value / loss_scale, skipped
