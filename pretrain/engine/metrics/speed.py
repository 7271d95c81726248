"""How fast a run goes, what holds it back and when it will end; and a profiler trace of a few steps."""

import logging
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import profile, schedule
from tqdm import tqdm

from pretrain.common.devices import to_device
from pretrain.common.files import writing
from pretrain.engine.config import TrainConfig
from pretrain.engine.zero.flops import measured_peak, published_peak
from pretrain.engine.zero.step import ZeroEngine
from pretrain.shards.storage.reading import Traffic, total_traffic

log = logging.getLogger(__name__)

TRACE_FILE = "trace.json.gz"

_SETTLING_STEPS, _TRACED_STEPS = 20, 3
_PASSES_PER_FORWARD = 3  # a backward pass costs two forward ones


class Speed(NamedTuple):
    """A run's throughput and memory over one logging interval, saving and validation included."""

    samples_per_second: float
    tflops_per_rank: float
    mfu: float
    data_wait: float
    """The share of the time that the worst-fed rank waited for its batches."""
    peak_memory_gib: float
    """What torch has reserved on the fullest GPU, or on a CPU the memory of the largest rank."""
    seconds_left: float
    fetched_bytes: int
    """What all ranks read from the shards' own storage."""
    cache_hit_rate: float | None
    """The share of the reads that the nodes' caches served. None without a cache."""
    gpus: int

    def __str__(self) -> str:
        end = datetime.now() + timedelta(seconds=min(self.seconds_left, 1e10))
        return (
            f"{self.samples_per_second:.1f} samples/s  MFU {self.mfu:.1%}  data wait {self.data_wait:.0%}"
            f"  memory {self.peak_memory_gib:.1f} GiB  {tqdm.format_interval(self.seconds_left)} left,"
            f" ends {end:%Y-%m-%d %H:%M}"
        )


class SpeedMeter:
    """Times the logging intervals, and turns what the ranks measured in each into a `Speed`."""

    def __init__(self, engine: ZeroEngine, config: TrainConfig) -> None:
        self._engine, self._ranks, self._batch_size = engine, engine.ranks, config.batch_size
        known = config.peak_tflops or published_peak(self._ranks.device, engine.precision)
        self._peak = known or measured_peak(self._ranks.device, engine.precision)
        log.info("MFU is against %s%.3g TFLOP/s per rank", "" if known else "a measured ", self._peak)
        if self._ranks.device.type == "cuda":  # what only the start needed does not count
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self._since, self._waited = time.perf_counter(), 0.0
        self._traffic = total_traffic()
        self._is_warm, self._warm_seconds, self._warm_steps = False, 0.0, 0

    def add_wait(self, seconds: float) -> None:
        self._waited += seconds

    def end_interval(self) -> tuple[float, Tensor]:
        """Return its seconds, and a table to sum over the ranks, which is zero but for this rank's row."""
        own = [self._waited, _peak_memory(self._ranks.device) / 2**30, self._engine.forward_flops / 1e12]
        before, self._traffic = self._traffic, total_traffic()
        own += [now - then for now, then in zip(self._traffic, before, strict=True)]
        table = [own if rank == self._ranks.rank else [0.0] * len(own) for rank in range(self._ranks.count)]
        now = time.perf_counter()
        seconds, self._since, self._waited = now - self._since, now, 0.0
        return seconds, to_device(table, self._ranks.device)

    def of(self, table: Tensor, seconds: float, steps: int, steps_left: int) -> Speed:
        """The speed over an interval, from the sum of its tables. Call it once for each, in their order."""
        waits, memories, teraflops, *counts = table.view(self._ranks.count, -1).T.tolist()
        traffic = Traffic(*(round(sum(each)) for each in counts))
        if self._is_warm:  # the first interval holds the start-up
            self._warm_seconds, self._warm_steps = self._warm_seconds + seconds, self._warm_steps + steps
        usual_step = self._warm_seconds / self._warm_steps if self._is_warm else seconds / steps
        self._is_warm = True
        tflops = _PASSES_PER_FORWARD * sum(teraflops) / self._ranks.count * steps / seconds
        return Speed(
            samples_per_second=self._batch_size * steps / seconds,
            tflops_per_rank=tflops,
            mfu=tflops / self._peak,
            data_wait=min(1.0, max(waits) / seconds),
            peak_memory_gib=max(memories),
            seconds_left=usual_step * steps_left,
            fetched_bytes=traffic.fetched_bytes,
            cache_hit_rate=traffic.hits / reads if (reads := traffic.hits + traffic.misses) else None,
            gpus=self._ranks.count * (self._ranks.device.type == "cuda"),
        )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)  # the CUDA graphs' pool does not count as allocated
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def traced(folder: Path, steps: int) -> Iterator[Callable[[], None]]:
    """Profile steps 21 to 23, or the last three of fewer `steps`. Yields what to call after each step."""

    def write(profiler: profile) -> None:
        with writing(folder / TRACE_FILE):
            profiler.export_chrome_trace(str(folder / TRACE_FILE))
        log.info("wrote %s; open it at ui.perfetto.dev", folder / TRACE_FILE)

    untraced = min(_SETTLING_STEPS, max(0, steps - _TRACED_STEPS))
    plan = schedule(wait=max(0, untraced - 1), warmup=min(1, untraced), active=_TRACED_STEPS, repeat=1)
    with profile(schedule=plan, on_trace_ready=write, record_shapes=True) as profiler:
        yield profiler.step
