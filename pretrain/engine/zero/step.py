"""One optimizer step under DeepSpeed, with the same result at any ZeRO stage and on any number of ranks."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pretrain.common.errors import CommandError, InputError
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.config import TrainConfig
from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.parallel import ParallelConfig
from pretrain.engine.precision import probe_precision
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Task
from pretrain.engine.totals import LOSS
from pretrain.engine.zero.apex import fuse_layer_norms, fused_adam
from pretrain.engine.zero.config import deepspeed_config
from pretrain.engine.zero.fast_paths import FastPaths
from pretrain.engine.zero.hooked_step import HookedStep
from pretrain.engine.zero.layers import compile_layers, compiler_works, recompute_in_backward, repeated_layers
from pretrain.engine.zero.quiet_deepspeed import deepspeed
from pretrain.engine.zero.state import ZeroState

log = logging.getLogger(__name__)


class StepResult:
    """What a step found. A GPU may still be at work on it: to ask for the norm is then to wait."""

    def __init__(self, totals: Tensor, norm: Tensor | float, finding_loss_scale: bool) -> None:
        self.totals = totals
        """This rank's share, still on the device."""
        self.finding_loss_scale = finding_loss_scale
        """fp16 could still lower its loss scale, so an overflow meant no harm."""
        self.is_late = isinstance(norm, Tensor)
        """The host did not learn during the step whether it was skipped."""
        self._norm, self._arrival = norm, None
        if isinstance(norm, Tensor) and norm.is_cuda:
            self._norm = norm.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream().record_event()

    @property
    def gradient_norm(self) -> float:
        if self._arrival and not self._arrival.query():
            self._arrival.synchronize()
        self._norm, self._arrival = float(self._norm), None
        return self._norm

    @property
    def has_finite_loss(self) -> bool:
        """On this rank, before any scaling: no lower loss scale would mend one that is not."""
        return bool(self.totals[:, LOSS].isfinite().all())

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)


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
    """A task's module and optimizer under ZeRO, on the fastest path that passes its self-check."""

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        clip_norm: float,
        ranks: Ranks,
        passed_through: dict[str, Any] | None = None,
        kernel_was_faster: bool | None = None,
    ) -> None:
        self.task, self.ranks = task, ranks
        layout = ParallelConfig.of(
            config, ranks.count, ranks.device.type == "cuda", probe_precision(ranks.device), task.group_size
        )
        self.stage, self.precision, self.accumulation = layout.stage, layout.precision, layout.accumulation
        if self.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise InputError("train.precision: this processor has no fp16; use auto, bf16 or fp32")
        required = config.compile == "always"
        wanted = required or (config.compile == "gpu" and ranks.device.type == "cuda" and self.stage < 3)
        self.compiled = wanted and compiler_works(ranks.device, required=required)
        _adapt_layers(task.module.train(), config, compiled=self.compiled)

        weights = {name: parameter.detach() for name, parameter in task.module.named_parameters()}
        self.parameter_count = sum(weight.numel() for weight in weights.values())
        settings = deepspeed_config(layout, clip_norm, self.parameter_count, passed_through or {})

        def partition(module: nn.Module, optimizer: Optimizer) -> tuple[Any, Optimizer]:
            self._optimizer = fused_adam(optimizer) if config.apex_adam else optimizer
            engine, *_ = deepspeed.initialize(model=module, optimizer=self._optimizer, config=settings)
            if self.stage and self.precision == "fp16":  # the loop ends such a run, with its metrics written
                engine.optimizer.loss_scaler.raise_error_at_min_scale = False
            self.state = ZeroState(engine, self._optimizer, ranks)
            if self.stage and self.precision != "fp32":
                self.state.set_weights(weights)  # DeepSpeed made its fp32 copies from the rounded weights
            return engine, self._optimizer

        self.fast = FastPaths(task, config, layout, ranks)
        self.fast.choose_kernels(kernel_was_faster)
        flat = self.fast.choose_flat_step(partition, clip_norm, tuned_by_hand=bool(passed_through))
        self.fast.choose_graphs(flat)
        self.model: Any = self.fast.model
        """The module as a task's losses and validation call it."""
        if not flat:
            for name, parameter in task.module.named_parameters():
                parameter.data = weights[name]  # as they were before any self-check
            self.model, _ = partition(task.module, task.optimizer)
        self._step = flat or HookedStep(task, self.model, clip_norm, ranks, compiled=self.compiled)

    @property
    def forward_flops(self) -> float:
        """Of this rank in a usual step."""
        return self._step.forward_flops if isinstance(self._step, HookedStep) else self.fast.forward_flops

    def step(self, micro_batches: Sequence[MicroBatch], learning_rate: float) -> StepResult:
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
