"""Joining the process group, whether `deepspeed`, `torchrun` or a plain shell started us."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist

from pretrain.allocator import keep_freed_memory
from pretrain.engine.ranks import Ranks
from pretrain.engine.zero.quiet_deepspeed import deepspeed
from pretrain.errors import InputError

_START_SECONDS = 1800


@contextmanager
def joined_ranks(timeout_seconds: float = 0) -> Iterator[Ranks]:
    """Collectives wait longer than `timeout_seconds`, so that the watchdog speaks first."""
    accelerator = deepspeed.get_accelerator()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if accelerator.device_name() == "cpu":
        device = torch.device("cpu")
        keep_freed_memory()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", 1))))
        if interface := _interface_towards_rank_0():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    else:
        if local_rank >= accelerator.device_count():
            raise InputError(
                f"more ranks were started on this node than its {accelerator.device_count()} GPUs"
            )
        device = torch.device(accelerator.device_name(local_rank))
        accelerator.set_device(local_rank)

    backend = accelerator.communication_backend_name()
    if "RANK" not in os.environ:
        # A store in memory needs no port, so lone runs on one machine cannot collide.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    timeout = timedelta(seconds=max(_START_SECONDS, 2 * timeout_seconds))
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=timeout)
    yield Ranks(dist.get_rank(), dist.get_world_size(), device)
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.barrier()
    dist.destroy_process_group()


def _interface_towards_rank_0() -> str | None:
    """Gloo would offer the address of this host's name, which is often a loopback one."""
    if "MASTER_ADDR" not in os.environ:
        return None
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], 1))  # sends nothing
        for interface, addresses in psutil.net_if_addrs().items():
            if probe.getsockname()[0] in (address.address for address in addresses):
                return interface
    return None
