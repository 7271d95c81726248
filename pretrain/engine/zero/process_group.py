"""Joining the process group, whether `deepspeed`, `torchrun` or a plain shell started us."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist

from pretrain.common.devices import own_device
from pretrain.common.environment import Launch, keep_freed_memory
from pretrain.engine.ranks import Ranks
from pretrain.engine.zero.quiet_deepspeed import deepspeed

_START_SECONDS = 1800


@contextmanager
def joined_ranks(timeout_seconds: float = 0) -> Iterator[Ranks]:
    """Join the process group. Collectives outwait `timeout_seconds`, so that the watchdog speaks first."""
    launch, device, accelerator = Launch.from_environment(), own_device(), deepspeed.get_accelerator()
    os.environ["LOCAL_RANK"] = str(launch.local_rank)  # DeepSpeed demands it
    if accelerator.device_name() == "cpu":
        keep_freed_memory()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // launch.local_count))
        if interface := _interface_towards_rank_0():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    elif device.type != "cuda":  # another maker's accelerator
        device = torch.device(accelerator.device_name(launch.local_rank))
        accelerator.set_device(launch.local_rank)

    backend = accelerator.communication_backend_name()
    timeout = timedelta(seconds=max(_START_SECONDS, 2 * timeout_seconds))
    if not launch.launched:
        os.environ.pop("RANK", None)  # beside our LOCAL_RANK, a stray one would pass for a launcher's
    if launch.count == 1:
        # A store in memory needs no port, so runs of one rank on one machine cannot collide.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=timeout)
    # The group that carries the gradients. DeepSpeed would make it with NCCL's own timeout of ten minutes.
    deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=timeout)
    yield Ranks(launch.rank, launch.count, device)
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    if launch.count > 1:
        dist.barrier()
    dist.destroy_process_group()


def _interface_towards_rank_0() -> str | None:
    """Find the interface that reaches rank 0. Gloo would take that of this host's name, often loopback."""
    if "MASTER_ADDR" not in os.environ:
        return None
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], 1))  # sends nothing
        for interface, addresses in psutil.net_if_addrs().items():
            if probe.getsockname()[0] in (address.address for address in addresses):
                return interface
    return None
