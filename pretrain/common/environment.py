"""This process's place in a `deepspeed`, `torchrun` or Slurm job, its threads and allocator."""

import ctypes
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil  # type: ignore[import-untyped]

_CGROUP = Path("/sys/fs/cgroup")
# A container's quota and period, in cgroup v2 and v1.
_CPU_LIMIT_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

OPENMP_WAIT_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "KMP_LIBRARY")

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Launch(NamedTuple):
    """This process's rank and the number of ranks, as a launcher's environment variables give them."""

    rank: int = 0
    count: int = 1  # type: ignore[assignment]
    local_rank: int = 0
    local_count: int = 1
    """The ranks on this machine."""
    launched: bool = False

    @classmethod
    def from_environment(cls, *, meeting: bool = True) -> Self:
        """Read the launcher's variables. Without a launcher, this is the only rank.

        Some clusters set RANK and WORLD_SIZE for every job, so those alone prove no launcher. LOCAL_RANK
        does. So does MASTER_ADDR for ranks that are `meeting`, as they would miss an absent one.
        """
        rank, count = _number("RANK"), _number("WORLD_SIZE")
        proven = "LOCAL_RANK" in os.environ or (meeting and "MASTER_ADDR" in os.environ)
        if rank is None or not count or not proven:
            return cls()
        local_count = _number("LOCAL_WORLD_SIZE") or _number("LOCAL_SIZE") or 1
        return cls(rank, count, _number("LOCAL_RANK") or 0, local_count, launched=True)

    def cores(self) -> int:
        """This rank's share of the CPU cores that Slurm, a container or `taskset` granted the job."""
        visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # Slurm may have bound this rank to its share already, so what it sees is then not divided again.
        on_node = _number("SLURM_CPUS_ON_NODE") or visible
        for names in _CPU_LIMIT_FILES:
            with suppress(OSError, ValueError):
                quota, period = (word for name in names for word in (_CGROUP / name).read_text().split())
                if quota.isdecimal():  # without a limit, "max" or -1
                    on_node = min(on_node, int(quota) // int(period))
        return max(1, min(visible, on_node // self.local_count))


def start_time() -> float:
    """When this process began, which tells it from a later one with the same id."""
    return psutil.Process().create_time()


def is_running(pid: int, started: float) -> bool | None:
    """Whether the process that began at `started` is alive. None if its id cannot be shown to be its own."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and (abs(process.create_time() - started) < 2 or None)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def granted_gpus() -> int:
    """The number of GPUs that Slurm gave the job on this node."""
    listed = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return _number("SLURM_GPUS_ON_NODE") or (len(listed.split(",")) if listed else 0)


@contextmanager
def reserved_port() -> Iterator[int]:
    """Reserve a port for rank 0 to listen on. Linux gives it to no other socket meanwhile.

    One that was merely found free can go to any connection in the seconds that rank 0 takes to start.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # shares it, as long as we never listen
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def let_idle_threads_sleep() -> None:
    """Cut OpenMP's spinning short, unless the user has a setting. Call it before importing torch.

    Beside other jobs, a thread that spins takes the core from the one that it waits for.
    """
    if not any(os.environ.get(name) for name in OPENMP_WAIT_SETTINGS):
        # GNU's runtime then spins briefly before it sleeps: with no spin at all, idle cores lose a tenth.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="1000")


def keep_freed_memory() -> None:
    """Have malloc keep what is freed. Otherwise every pass faults its large tensors' pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
