"""ZeRO-1 and -2 without their work per parameter between the backward pass and the next forward pass.

DeepSpeed checks each gradient for overflow, then takes each one's norm, and at last points each parameter at
the place where it already is: thousands of operator calls, for which a GPU with a small batch has to wait.
"""

from typing import Any

import torch
from torch import Tensor

from pretrain.engine.ranks import Ranks
from pretrain.engine.zero.quiet_deepspeed import deepspeed


def make_lean(optimizer: Any, ranks: Ranks) -> None:
    """In place. DeepSpeed's other optimizers, and an offloaded one, keep their own ways."""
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
