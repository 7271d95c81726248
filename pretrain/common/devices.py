"""The device that this process computes on, and small copies to and from it that make neither side wait."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrain.common.environment import Launch, granted_gpus
from pretrain.common.errors import CommandError, InputError


def own_device(*, may_share: bool = False) -> torch.device:
    """Select this rank's GPU. Returns the CPU only if there is none, or with DS_ACCELERATOR=cpu."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()  # also those that the driver is too old to let torch use
    if not torch.cuda.is_available():
        if count or granted_gpus():
            raise _unusable("this job has a GPU, but torch finds none that it can use")
        return torch.device("cpu")

    index = Launch.from_environment().local_rank
    if index >= count and not may_share:
        advice = "; give srun --gpus-per-node, and not --gpus-per-task" if granted_gpus() else ""
        raise InputError(f"more ranks were started on this node than the {count} GPUs that they see{advice}")
    torch.cuda.set_device(device := torch.device("cuda", index % count))
    if torch.version.cuda and torch.version.cuda >= "13" and torch.cuda.get_device_capability() < (7, 5):
        raise _unusable(f"the {torch.cuda.get_device_name()} is too old for this build of torch")
    # cuDNN's attention, which torch prefers without dropout, builds a plan for every new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bf16. Without them, it is some twenty times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """Send a few numbers as fp32. From memory that is not pinned, CUDA may first wait for the stream."""
    on_host = torch.tensor(values, dtype=torch.float32, pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


class HostCopy:
    """An asynchronous copy of a tensor to the host, queued behind the device's pending work."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)  # into pinned memory
        self._arrival = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def receive(self) -> Tensor:
        if self._arrival and not self._arrival.query():
            self._arrival.synchronize()
        self._arrival = None
        return self._tensor


def _unusable(problem: str) -> CommandError:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return CommandError(
        f"{problem}. torch {torch.__version__} is built {build}; CUDA 13 needs driver 580 and a newer GPU"
        " than the V100. See nvidia-smi, CUDA_VISIBLE_DEVICES and docs/cluster.md, or set DS_ACCELERATOR=cpu"
    )
