"""A trace of a few steps, for ui.perfetto.dev or chrome://tracing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile, schedule

from pretrain.common.files import writing

log = logging.getLogger(__name__)

TRACE_FILE = "trace.json.gz"

_SETTLING_STEPS, _TRACED_STEPS = 20, 3


@contextmanager
def traced(folder: Path, steps: int) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. Of fewer than 23 `steps`, the last three are traced."""

    def write(profiler: profile) -> None:
        with writing(folder / TRACE_FILE):
            profiler.export_chrome_trace(str(folder / TRACE_FILE))
        log.info("wrote %s; open it at ui.perfetto.dev", folder / TRACE_FILE)

    untraced = min(_SETTLING_STEPS, max(0, steps - _TRACED_STEPS))
    plan = schedule(wait=max(0, untraced - 1), warmup=min(1, untraced), active=_TRACED_STEPS, repeat=1)
    with profile(schedule=plan, on_trace_ready=write, record_shapes=True) as profiler:
        yield profiler.step
