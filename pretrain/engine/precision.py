"""The fastest precision that this processor really has."""

import torch

from pretrain.engine.config import Precision


def probe_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # torch runs bf16 on any CPU, but some twenty times slower where it has to emulate it.
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"


def fast_inference(device: torch.device) -> torch.autocast:
    """bf16 where a GPU has it. fp16 could overflow, with no loss scale to notice."""
    return torch.autocast(
        device.type, torch.bfloat16, device.type == "cuda" and probe_precision(device) == "bf16"
    )
