"""Dropout that is cheap on a CPU, where torch draws a whole random number for every element."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def dropped_out(rows: Tensor, rate: float) -> Tensor:
    """Cuts each 64-bit draw into four, which rounds the rate to a 65,536th. A GPU has a fused kernel."""
    if not (rate and rows.is_cpu) or torch.compiler.is_compiling():
        return F.dropout(rows, rate)
    bits = torch.empty(-(-rows.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    kept = bits.view(torch.int16)[: rows.numel()].view_as(rows) >= dropped - _LEVELS // 2
    return (rows * kept.view(torch.uint8)).mul_(_LEVELS / (_LEVELS - dropped))


class QuickDropout(nn.Dropout):
    def forward(self, rows: Tensor) -> Tensor:
        return dropped_out(rows, self.p) if self.training else rows
