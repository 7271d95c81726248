"""One optimizer step under DeepSpeed, with the same result at any ZeRO stage and on any number of ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from pretrain.engine.config import Precision, TrainConfig
from pretrain.engine.loader import MicroBatch, accumulation_steps
from pretrain.engine.precision import probe_precision
from pretrain.engine.quiet_deepspeed import deepspeed
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Task
from pretrain.engine.totals import COUNT, LOSS, loss_sums, target_counts
from pretrain.engine.zero_state import ZeroState
from pretrain.errors import InputError

# DeepSpeed's default of 5e8 elements allocates 2 GB twice, for a model that is smaller than one bucket.
_BUCKET_ELEMENTS = 30_000_000


class StepResult(NamedTuple):
    totals: Tensor
    """This rank's share, still on the device."""
    gradient_norm: Tensor
    skipped: bool


def deepspeed_config(
    stage: int, precision: Precision, accumulation: int, clip_norm: float, parameter_count: int
) -> dict[str, Any]:
    bucket = min(_BUCKET_ELEMENTS, parameter_count)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed wants it, but only for its own statistics
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip_norm if stage else 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device twice a pass
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": 2 * bucket,
        },
    }
    if stage in (1, 2):
        config["zero_optimization"]["parameter_alignment"] = True
    if precision == "fp32":
        return config
    if stage == 0:
        # Autocast keeps the weights in fp32. DeepSpeed's own stage-0 wrapper starts with a stray
        # Adam step, and waits for the device once per parameter.
        config["torch_autocast"] = {
            "enabled": True,
            "dtype": {"bf16": "bfloat16", "fp16": "float16"}[precision],
        }
    elif precision == "bf16":
        config["bf16"] = {"enabled": True, "check_grad_overflow": True}
    else:
        config["fp16"] = {"enabled": True}
    return config


class ZeroEngine:
    def __init__(self, task: Task, config: TrainConfig, clip_norm: float, ranks: Ranks) -> None:
        self.task, self.clip_norm, self.ranks = task, clip_norm, ranks
        self.accumulation = accumulation_steps(config.batch_size, config.micro_batch_size, ranks.count)
        lone_cpu = ranks.count == 1 and ranks.device.type == "cpu"
        self.stage = (0 if lone_cpu else 1) if config.zero_stage == "auto" else config.zero_stage
        self.precision = probe_precision(ranks.device) if config.precision == "auto" else config.precision
        if self.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            raise InputError("train.precision: this processor has no fp16; use auto, bf16 or fp32")

        weights = {name: parameter.detach() for name, parameter in task.module.named_parameters()}
        self.parameter_count = sum(weight.numel() for weight in weights.values())
        self.model, *_ = deepspeed.initialize(
            model=task.module.train(),
            optimizer=task.optimizer,
            config=deepspeed_config(
                self.stage, self.precision, self.accumulation, clip_norm, self.parameter_count
            ),
        )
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

    def step(self, micro_batches: Sequence[MicroBatch], learning_rate: float) -> StepResult:
        task, ranks = self.task, self.ranks
        for group in task.optimizer.param_groups:
            group["lr"] = learning_rate
        totals = torch.zeros(len(self._names), 3, device=ranks.device)
        totals[:, COUNT] = counts = target_counts(micro_batches, self._names, ranks.device)
        scales = self._loss_weights / ranks.sum(counts).clamp(min=1)
        counts_late = any(name not in micro_batches[0].batch.counts for name in task.weights)

        for micro_batch in micro_batches:
            sums = loss_sums(task.losses, self.model, micro_batch, self._names)
            if counts_late:  # later micro-batches are unknown, so each takes an equal part of such a loss
                late = ranks.sum(sums[:, COUNT].detach().clone()) * len(micro_batches)
                scales = self._loss_weights / (counts + late).clamp(min=1)
            self.model.backward((sums[:, LOSS] * scales).sum(), scale_wrt_gas=False)
            totals += sums.detach()
            if self.stage == 0 and self.model.is_gradient_accumulation_boundary():
                return StepResult(totals, *self._step_unsharded())
            self.model.step()
        norm = torch.as_tensor(self.model.get_global_grad_norm(), dtype=torch.float32, device=ranks.device)
        return StepResult(totals, norm, skipped=not self.model.was_step_applied())

    def _step_unsharded(self) -> tuple[Tensor, bool]:
        """At stage 0, DeepSpeed neither reports the norm nor keeps a NaN out of the weights."""
        parameters = list(self.task.module.parameters())
        loss_scale = self.state.loss_scale or 1.0
        norm = get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        skipped = not norm.isfinite()
        if skipped and self.precision != "fp16":  # fp16's scaler must see the overflow, and skips by itself
            self.task.module.zero_grad()
        elif not skipped and self.clip_norm:
            clip_grads_with_norm_(parameters, self.clip_norm * loss_scale, norm)
        self.model.step()
        return norm / loss_scale, skipped
