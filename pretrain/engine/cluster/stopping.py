"""The vote by which all ranks save, or save and stop, after the same step."""

import signal
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]
import torch

from pretrain.engine.ranks import Ranks
from pretrain.engine.run.status import STOP_FILE, State


class Stop(NamedTuple):
    cause: str
    state: State
    exit_status: int


class Stopped(Exception):
    """Raised on every rank, once the step is safely on disk."""

    def __init__(self, stop: Stop, step: int) -> None:
        super().__init__(f"stopped by {stop.cause} after step {step}, which is saved")
        self.exit_status = stop.exit_status


class Decision(NamedTuple):
    saves: bool
    fails: bool
    stop: Stop | None


_BY_FILE = Stop("the stop file", "stopped", 0)
_BY_CLOCK = Stop("the time limit", "interrupted", 0)
# Shells and schedulers expect 128 + N of a process that they ended. SIGUSR1 is a mere request.
_BY_SIGNAL: dict[int, Stop] = {
    number: Stop(number.name, "interrupted", 0 if number == signal.SIGUSR1 else 128 + number)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
}


class StopCheck:
    def __init__(self, run: Path, minutes: float | None, signals: Collection[int], ranks: Ranks) -> None:
        self._stop_file, self._signals, self._ranks = run / STOP_FILE, signals, ranks
        self._deadline = psutil.Process().create_time() + 60 * minutes if minutes else None

    def vote(self, *, saves: bool, fails: bool) -> Callable[[], Decision]:
        """Cast before a step and counted after it, so that no GPU ever idles for the vote."""
        wishes = {
            _BY_FILE: self._ranks.is_main and self._stop_file.exists(),
            **{stop: number in self._signals for number, stop in _BY_SIGNAL.items()},
            _BY_CLOCK: self._deadline is not None and time.time() >= self._deadline,
        }
        device = self._ranks.device
        ballot = torch.tensor([saves, fails, *wishes.values()], dtype=torch.int32)
        votes = self._ranks.sum(ballot.to(device, non_blocking=True)).to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

        def count() -> Decision:
            if arrival:
                arrival.synchronize()
            save_votes, failures, *stop_votes = votes.tolist()
            stop = next((stop for stop, voters in zip(wishes, stop_votes, strict=True) if voters), None)
            return Decision(bool(save_votes or failures or stop), bool(failures), stop)

        return count
