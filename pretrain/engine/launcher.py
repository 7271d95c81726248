"""Joining the process group, whether `deepspeed`, `torchrun` or a plain shell started us."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from pretrain.allocator import keep_freed_memory
from pretrain.engine.quiet_deepspeed import deepspeed
from pretrain.engine.ranks import Ranks


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    accelerator = deepspeed.get_accelerator()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if accelerator.device_name() == "cpu":
        device = torch.device("cpu")
        keep_freed_memory()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", 1))))
    else:
        device = torch.device(accelerator.device_name(local_rank))
        accelerator.set_device(local_rank)

    backend = accelerator.communication_backend_name()
    if "RANK" not in os.environ:
        # A store in memory needs no port, so lone runs on one machine cannot collide.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    yield Ranks(dist.get_rank(), dist.get_world_size(), device)
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.barrier()
    dist.destroy_process_group()
