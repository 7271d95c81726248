"""AdamW and its learning rate."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import AdamW

from pretrain.engine.config import OptimizerConfig


def build_optimizer(module: nn.Module, config: OptimizerConfig) -> AdamW:
    matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    biases_and_norms = [parameter for parameter in module.parameters() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": biases_and_norms, "weight_decay": 0.0}]
    return AdamW(
        groups,
        lr=config.learning_rate,
        betas=(config.beta1, config.beta2),
        eps=config.epsilon,
        weight_decay=config.weight_decay,
        fused=True,
    )


@dataclass(frozen=True)
class Schedule:
    """It does not depend on the length of the run, so a finished run can be given more steps."""

    config: OptimizerConfig
    steps_per_epoch: float

    def __call__(self, step: int) -> float:
        config = self.config
        after_warmup = math.sqrt(config.warmup_steps / step) if config.schedule == "noam" else 1.0
        decays = sum(step - 1 >= epoch * self.steps_per_epoch for epoch in config.decay_epochs)
        share = min(step / config.warmup_steps, after_warmup) * config.decay_factor**decays
        return config.learning_rate * share
