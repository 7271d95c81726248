"""Counting a forward pass's FLOPs, and the processor's peak rate, for MFU."""

import re
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pretrain.engine.config import Precision
from pretrain.engine.ranks import DTYPES

# Dense 16-bit tensor-core TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {
    "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989,
    "A100": 312, r"V100-SXM\d": 125, "L40S": 362, "Tesla T4": 65,
}  # fmt: skip


def _product(result: Tensor, left: Tensor, *_: Any) -> int:
    return 2 * result.numel() * left.shape[-1]


def _attention(result: Tensor, queries: Tensor, keys: Tensor, *_: Any) -> int:
    return 2 * (queries.numel() + result.numel()) * keys.shape[-2]


def _convolution(result: Tensor, _inputs: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * result.numel() * weight.shape[1:].numel()


def _recurrence(_: Any, inputs: Tensor, *rest: Any) -> int:
    *_, weights = (argument for argument in rest if isinstance(argument, list | tuple))
    return 2 * inputs.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)


_FORMULAS: dict[Callable[..., Any], Callable[..., int]] = {
    **dict.fromkeys([F.linear, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.bmm], _product),
    torch.addmm: lambda result, _bias, left, *_: _product(result, left),  # ZeRO-3's form of F.linear
    F.scaled_dot_product_attention: _attention,
    F.conv2d: _convolution,
    torch.gru: _recurrence,
    torch.lstm: _recurrence,
}


class FlopCount(TorchFunctionMode):
    """Counts the FLOPs of products. torch's own counter decomposes operators, which may change results."""

    forward = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if len(args) > 1 and func in _FORMULAS:
            self.forward += _FORMULAS[func](result, *args)
        return result


def published_peak(device: torch.device, precision: Precision) -> float | None:
    """The data sheet's TFLOP/s, or None for an unknown GPU and for a MIG slice, which is only part of one."""
    if device.type != "cuda" or precision == "fp32":
        return None
    return peak_of(torch.cuda.get_device_name(device))


def peak_of(name: str) -> float | None:
    known = (peak for model, peak in _PEAKS.items() if re.search(rf"\b{model}\b", name, re.IGNORECASE))
    return None if "MIG" in name else next(known, None)


def measured_peak(device: torch.device, precision: Precision) -> float:
    """The TFLOP/s of a large matrix product, at the best of a few tries."""
    size = 8192 if device.type == "cuda" else 512 if precision == "fp32" else 256
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(DTYPES[precision])
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e12
