"""The fastest precision that this processor really has."""

import torch

from pretrain.common.devices import has_bf16
from pretrain.engine.config import Precision


def probe_precision(device: torch.device) -> Precision:
    if has_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def fast_inference(device: torch.device) -> torch.autocast:
    """bf16 where a GPU has it. fp16 could overflow, with no loss scale to notice."""
    return torch.autocast(
        device.type, torch.bfloat16, device.type == "cuda" and probe_precision(device) == "bf16"
    )
