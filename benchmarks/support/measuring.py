"""What the benchmarks of whole commands share. It stays light: a child's peak memory starts from ours."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import IO


def spread(values: Sequence[float]) -> dict[str, float]:
    return {
        name: round(of(values), 4) for name, of in [("median", statistics.median), ("min", min), ("max", max)]
    }


def cpu_seconds_of(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def run_module(*arguments: object, stderr: IO[bytes] | int | None = None) -> tuple[bytes, dict[str, float]]:
    """The output and the cost of `python -m ...` on one thread. The memory is its largest process's."""
    command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=stderr, env={**os.environ, "OMP_NUM_THREADS": "1"}
    ) as child:
        output = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return output, {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "wall_seconds": round(time.perf_counter() - start, 3),
        # Linux counts in KiB, and macOS in bytes.
        "peak_megabytes": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6),
    }
