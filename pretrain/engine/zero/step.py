"""One optimizer step under DeepSpeed, with the same result at any ZeRO stage and on any number of ranks."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pretrain.common.devices import HostCopy
from pretrain.common.errors import CommandError, InputError
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.config import TrainConfig
from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.optimizer import fused_adam
from pretrain.engine.ranks import ParallelConfig, Ranks, probe_precision
from pretrain.engine.task import Task
from pretrain.engine.totals import LOSS
from pretrain.engine.zero.fast_paths import FastPaths
from pretrain.engine.zero.hooked_step import HookedStep
from pretrain.engine.zero.layers import (
    compile_layers,
    fuse_layer_norms,
    recompute_in_backward,
    repeated_layers,
)
from pretrain.engine.zero.quiet_deepspeed import deepspeed
from pretrain.engine.zero.setup import deepspeed_config
from pretrain.engine.zero.state import ZeroState

log = logging.getLogger(__name__)


class StepResult:
    """The outcome of a step. A GPU may still be at work on it, and to ask for the norm is then to wait."""

    def __init__(self, totals: Tensor, norm: Tensor | float, finding_loss_scale: bool) -> None:
        self.totals = totals
        """This rank's loss sums and counts, still on the device."""
        self.finding_loss_scale = finding_loss_scale
        """Whether fp16 could still lower its loss scale, so that an overflow meant no harm."""
        self.is_async = isinstance(norm, Tensor)
        """Whether the step returned before the host knew if it was skipped."""
        self._norm = HostCopy(norm) if isinstance(norm, Tensor) else norm

    @property
    def gradient_norm(self) -> float:
        if isinstance(self._norm, HostCopy):
            self._norm = float(self._norm.receive())
        return self._norm

    @property
    def has_finite_loss(self) -> bool:
        """Whether this rank's unscaled losses are all finite. If not, no lower loss scale would help."""
        return bool(self.totals[:, LOSS].isfinite().all())

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)


class ZeroEngine:
    """A task's module and optimizer under ZeRO, on the fastest paths that pass their self-check.

    `passed_through` is the recipe's `deepspeed` section. Every rank must build it, and call `step`, together.
    """

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        clip_norm: float,
        ranks: Ranks,
        passed_through: dict[str, Any] | None = None,
        kernel_was_faster: bool | None = None,
    ) -> None:
        self.task, self.ranks, self._config = task, ranks, config
        on_gpu, best_precision = ranks.device.type == "cuda", probe_precision(ranks.device)
        parallel = ParallelConfig.of(config, ranks.count, on_gpu, best_precision, task.group_size)
        self.stage, self.precision = parallel.stage, parallel.precision
        self.accumulation = parallel.accumulation
        if self.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise InputError("train.precision: this processor has no fp16; use auto, bf16 or fp32")
        compiles = compiles_layers(config, on_gpu=on_gpu, stage=self.stage)
        _adapt_layers(task.module.train(), config, compiles=compiles)

        # The self-check moves the parameters to the device and rounds them. These stay as they are.
        weights = {name: parameter.detach() for name, parameter in task.module.named_parameters()}
        self.parameter_count = sum(weight.numel() for weight in weights.values())
        settings = deepspeed_config(parallel, clip_norm, self.parameter_count, passed_through or {})
        partition = partial(self._partition, settings, weights)

        self.fast = FastPaths(task, config, parallel, ranks)
        self.fast.choose_kernels(kernel_was_faster)
        flat_step = self.fast.choose_flat_step(partition, clip_norm, has_own_settings=bool(passed_through))
        self.fast.choose_graphs(flat_step)
        self.fast.log_margins()
        self.compiled = self.fast.compiled
        self.model: Any = self.fast.model
        """The module as a task's losses and validation call it."""
        if not flat_step:
            for name, parameter in task.module.named_parameters():
                parameter.data = weights[name]
            self.model, _ = partition(task.module, task.optimizer)
        self._step = flat_step or HookedStep(task, self.model, clip_norm, ranks, compiled=self.compiled)

    @property
    def forward_flops(self) -> float:
        """The FLOPs of this rank's forward passes in a usual step."""
        return self._step.forward_flops

    def step(self, micro_batches: Sequence[MicroBatch], learning_rate: float) -> StepResult:
        """Run this rank's micro-batches and update the weights, unless the gradient is not finite."""
        note_progress()  # a CUDA graph calls none of the module's hooks
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1.0)
        finding_loss_scale = self.state.can_lower_loss_scale()
        try:
            totals, norm = self._step(micro_batches)
        except torch.OutOfMemoryError as error:
            raise CommandError(
                "out of GPU memory; lower train.micro_batch_size, or set train.activation_checkpointing"
            ) from error
        return StepResult(totals, norm, finding_loss_scale)

    def _partition(
        self, settings: dict[str, Any], weights: dict[str, Tensor], module: nn.Module, optimizer: Optimizer
    ) -> tuple[Any, Optimizer]:
        """Hand a module and its optimizer to DeepSpeed. Returns its engine and the optimizer in use."""
        self._optimizer = fused_adam(optimizer) if self._config.apex_adam else optimizer
        engine, *_ = deepspeed.initialize(model=module, optimizer=self._optimizer, config=settings)
        if self.stage and self.precision == "fp16":  # the loop ends such a run, with its metrics written
            engine.optimizer.loss_scaler.raise_error_at_min_scale = False
        self.state = ZeroState(engine, self._optimizer, self.ranks)
        if self.stage and self.precision != "fp32":
            self.state.scatter(weights)  # DeepSpeed made its fp32 copies from the rounded weights
        return engine, self._optimizer


def compiles_layers(config: TrainConfig, *, on_gpu: bool, stage: int) -> bool:
    return config.compile == "always" or (config.compile == "gpu" and on_gpu and stage < 3)


def _adapt_layers(module: nn.Module, config: TrainConfig, *, compiles: bool) -> None:
    """Apply apex's LayerNorm, compilation and activation checkpointing, in place."""
    if config.apex_layer_norm:
        if not fuse_layer_norms(module):
            log.warning("train.apex_layer_norm does nothing: this model has no plain LayerNorm")
        elif compiles:
            log.warning("compiled layers do not call apex's LayerNorm; to use it, set train.compile to never")
    if compiles:
        compile_layers(module)
    if config.activation_checkpointing:
        for layer in repeated_layers(module):
            recompute_in_backward(layer)
