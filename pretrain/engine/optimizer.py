"""The optimizer and its learning rate."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import nn
from torch.optim import Adadelta, Adamax, AdamW, Optimizer

from pretrain.common.errors import InputError
from pretrain.engine.config import OptimizerConfig


def build_optimizer(module: nn.Module, config: OptimizerConfig) -> Optimizer:
    scales, members = _rate_scales(module, config.layer_decay), defaultdict(list)
    for parameter in module.parameters():
        members[scales.get(parameter, 1.0), parameter.ndim <= 1].append(parameter)
    # Biases and norms have no weight decay. The step multiplies the schedule's rate by `lr_scale`.
    groups: list[dict[str, Any]] = [
        {"params": members[scale, exempt], "lr_scale": scale, **({"weight_decay": 0.0} if exempt else {})}
        for scale, exempt in sorted(members)
    ]
    shared: dict[str, Any] = {
        "lr": config.learning_rate,
        "eps": config.epsilon,
        "weight_decay": config.weight_decay,
    }
    match config.name:
        case "adamw":
            return AdamW(groups, betas=(config.beta1, config.beta2), fused=True, **shared)
        case "adamax":
            return Adamax(groups, betas=(config.beta1, config.beta2), **shared)
        case "adadelta":
            return Adadelta(groups, rho=config.beta2, **shared)


def fused_adam(adamw: Optimizer) -> Optimizer:
    """Build apex's FusedAdam with `adamw`'s groups. It counts steps by group, and torch by parameter."""
    shared = ("params", "lr", "betas", "eps", "weight_decay", "lr_scale")
    groups = [{"step": 0, **{key: group[key] for key in shared}} for group in adamw.param_groups]
    return import_module("apex.optimizers").FusedAdam(groups, adam_w_mode=True)


def _rate_scales(module: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """Each parameter's share of the learning rate, by the depths in a network's `layers_from_top`."""
    networks: list[Any] = [part for part in module.modules() if hasattr(part, "layers_from_top")]
    if decay < 1 and not networks:
        raise InputError("optimizer.layer_decay: only ERNIE-ViL's layers have rates of their own")
    return {
        parameter: decay**depth
        for network in networks
        for layer, depth in network.layers_from_top().items()
        for parameter in layer.parameters()
    }


@dataclass(frozen=True)
class Schedule:
    """The learning rate of each step. It does not depend on the run's length, so a run can be extended."""

    config: OptimizerConfig
    steps_per_epoch: float

    def __call__(self, step: int) -> float:
        config = self.config
        after_warmup = math.sqrt(config.warmup_steps / step) if config.schedule == "noam" else 1.0
        ramp = min(step / max(1, config.warmup_steps), after_warmup)
        stair = (1 + self._count_passed(step, range(1, config.warmup_epochs + 1))) / (
            1 + config.warmup_epochs
        )
        decay = config.decay_factor ** self._count_passed(step, config.decay_epochs)
        return config.learning_rate * (ramp * stair * decay)

    def _count_passed(self, step: int, epochs: Iterable[float]) -> int:
        return sum(step - 1 >= epoch * self.steps_per_epoch for epoch in epochs)
