"""Linear maps of odd sizes, such as 30,522 tokens, padded so that a GPU's tensor cores can take them."""

import torch.nn.functional as F
from torch import Tensor, nn

_MULTIPLE = 8


def aligned_linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear, on padded operands. The padding lasts for this call, so nothing stored changes."""
    more_outputs, more_inputs = (-size % _MULTIPLE for size in weight.shape)
    if not (more_outputs or more_inputs):
        return F.linear(rows, weight, bias)
    rows = F.pad(rows, (0, more_inputs)) if more_inputs else rows
    outputs = F.linear(rows, F.pad(weight, (0, more_inputs, 0, more_outputs)), F.pad(bias, (0, more_outputs)))
    return outputs[..., : len(bias)] if more_outputs else outputs


class AlignedLinear(nn.Linear):
    padded_heads = False
    """The engine turns this on, where it has passed its self-check."""

    def forward(self, rows: Tensor) -> Tensor:
        return (aligned_linear if self.padded_heads else F.linear)(rows, self.weight, self.bias)
