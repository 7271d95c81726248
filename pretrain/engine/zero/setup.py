"""Setting DeepSpeed up: its process group under any launcher, and its configuration from the recipe."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist

from pretrain.common.devices import own_device
from pretrain.common.environment import Launch, keep_freed_memory
from pretrain.common.errors import InputError, did_you_mean
from pretrain.common.files import validating
from pretrain.engine.config import dotted, set_dotted
from pretrain.engine.ranks import ParallelConfig, Ranks
from pretrain.engine.zero.quiet_deepspeed import deepspeed

_START_SECONDS = 1800

# DeepSpeed's default of 5e8 elements allocates 2 GB twice, for a model that is smaller than one bucket.
BUCKET_ELEMENTS = 30_000_000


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


def deepspeed_config(
    parallel: ParallelConfig, clip_norm: float, parameter_count: int, passed_through: dict[str, Any]
) -> dict[str, Any]:
    bucket = min(BUCKET_ELEMENTS, parameter_count)
    zero: dict[str, Any] = {
        "stage": parallel.stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": 2 * bucket,
    }
    if parallel.stage in (1, 2):
        zero |= {"parameter_alignment": True, "overlap_comm": parallel.overlap}
    if parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed wants it, but only for its own statistics
        "gradient_accumulation_steps": parallel.accumulation,
        "gradient_clipping": clip_norm if parallel.stage else 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device twice a pass
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's is fused on a CPU too, and needs no compiler
        "zero_optimization": zero,
        **_precision_section(parallel),
    }
    for key, value in dotted(passed_through):
        set_dotted(config, key, value)
    if passed_through:
        _check(config, passed_through)
    return config


def _precision_section(parallel: ParallelConfig) -> dict[str, Any]:
    if parallel.precision == "fp32":
        return {}
    if parallel.stage == 0:
        # Autocast keeps the weights in fp32. DeepSpeed's own stage-0 wrapper starts with a stray
        # Adam step, and waits for the device once per parameter.
        dtype = {"bf16": "bfloat16", "fp16": "float16"}[parallel.precision]
        return {"torch_autocast": {"enabled": True, "dtype": dtype}}
    if parallel.precision == "bf16":
        return {"bf16": {"enabled": True, "check_grad_overflow": True}}
    return {"fp16": {"enabled": True}}


class _LookupRecorder(dict[str, Any]):
    """A dict that notes which keys were asked for."""

    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.looked_up: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.looked_up.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self.looked_up.add(str(key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.looked_up.add(key)
        return super().__getitem__(key)


def _check(config: dict[str, Any], passed_through: dict[str, Any]) -> None:
    """Refuse bad keys. DeepSpeed checks most sections, but ignores a top-level key that it does not know."""
    recorder = _LookupRecorder(config)
    with validating("the recipe's deepspeed section"):
        try:
            deepspeed.DeepSpeedConfig(recorder)
        except Exception as error:
            if hasattr(error, "errors"):
                raise
            raise InputError(f"the recipe's deepspeed section: {error}") from error
    for key in passed_through:
        if key not in recorder.looked_up:
            raise InputError(
                f"deepspeed.{key}: DeepSpeed has no such key{did_you_mean(key, recorder.looked_up)}"
            )
