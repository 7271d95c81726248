"""Faster forms of two basic layers: a linear map padded for tensor cores, and a cheap dropout for CPUs."""

import torch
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
    """A linear layer whose sizes can be padded to multiples of 8, as tensor cores need."""

    padded_heads = False
    """The engine turns this on, where it has passed its self-check."""

    def forward(self, rows: Tensor) -> Tensor:
        return (aligned_linear if self.padded_heads else F.linear)(rows, self.weight, self.bias)


_LEVELS = 2**16


def dropped_out(rows: Tensor, rate: float) -> Tensor:
    """Apply dropout. A CPU cuts each 64-bit draw into four, which rounds the rate to a 65,536th."""
    if not (rate and rows.is_cpu) or torch.compiler.is_compiling():
        return F.dropout(rows, rate)
    bits = torch.empty(-(-rows.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    kept = bits.view(torch.int16)[: rows.numel()].view_as(rows) >= dropped - _LEVELS // 2
    return (rows * kept.view(torch.uint8)).mul_(_LEVELS / (_LEVELS - dropped))


class QuickDropout(nn.Dropout):
    """Dropout that draws fewer random numbers on a CPU."""

    def forward(self, rows: Tensor) -> Tensor:
        return dropped_out(rows, self.p) if self.training else rows
