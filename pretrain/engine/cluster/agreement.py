"""What all ranks must agree on: that they work on the same run, and after which step to save or to stop."""

import math
import signal
import socket
import time
from collections.abc import Collection, Mapping
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from pretrain.common.devices import HostCopy, to_device
from pretrain.common.environment import start_time
from pretrain.common.errors import InputError, first_few
from pretrain.engine.cluster.signals import STOP_SIGNALS
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.lease import Lease
from pretrain.engine.run.status import STOP_FILE, State

_NFS_LAG_SECONDS = 60


def check_same_view(view: Mapping[str, object], ranks: Ranks) -> None:
    """Refuse ranks that have read different things. The keys of `view` name each as an error should."""
    views = ranks.gather((_name(ranks), view))
    for subject, value in views[0][1].items():
        if others := [name for name, other in views if other.get(subject) != value]:
            raise InputError(
                f"{subject} differs between {views[0][0]} and {first_few(others)};"
                " every node needs the same files at the same paths"
            )


def check_same_folder(lease: Lease, timeout_seconds: float, ranks: Ranks) -> None:
    """Refuse a run's folder that is not shared: it does not show the token that the main rank just wrote."""
    deadline = time.monotonic() + min(_NFS_LAG_SECONDS, timeout_seconds / 4)
    while not (visible := lease.is_visible()) and time.monotonic() < deadline:
        time.sleep(0.25)
    if blind := [name for name, sees in ranks.gather((_name(ranks), visible)) if not sees]:
        raise InputError(
            f"{lease.path.parent}: is another folder for {first_few(blind)} than for rank 0;"
            " --out must be on a file system that all nodes share"
        )


def _name(ranks: Ranks) -> str:
    return f"rank {ranks.rank} on {socket.gethostname()}"


class Stop(NamedTuple):
    """A reason to stop early, with the state and the exit status that it leaves."""

    cause: str
    state: State
    exit_status: int


class Stopped(Exception):
    """The run was asked to stop. Every rank raises this, once the step is safely on disk."""

    def __init__(self, stop: Stop, step: int) -> None:
        super().__init__(f"stopped by {stop.cause} after step {step}, which is saved")
        self.exit_status = stop.exit_status


class Decision(NamedTuple):
    """The outcome of a vote: what all ranks do after this step."""

    saves: bool
    fails: bool
    stop: Stop | None


# In the order of a ballot. Shells and schedulers expect 128 + N of a process that they ended, but SIGUSR1 is
# a mere request.
_STOPS = (
    Stop("the stop file", "stopped", 0),
    *(Stop(each.name, "interrupted", 0 if each == signal.SIGUSR1 else 128 + each) for each in STOP_SIGNALS),
    Stop("the time limit", "interrupted", 0),
)


class StopCheck:
    """Looks for a stop file, a signal or the time limit, and has the ranks vote, so all stop together."""

    def __init__(self, run: Path, minutes: float | None, signals: Collection[int], ranks: Ranks) -> None:
        self._stop_file, self._signals, self._ranks = run / STOP_FILE, signals, ranks
        self._deadline = start_time() + 60 * minutes if minutes else math.inf

    def vote(self, *, saves: bool, fails: bool) -> HostCopy:
        """Cast this rank's vote before a step. Count it after launching the step, and no GPU idles."""
        stops = [
            self._ranks.is_main and self._stop_file.exists(),
            *(number in self._signals for number in STOP_SIGNALS),
            time.time() >= self._deadline,
        ]
        return HostCopy(self._ranks.sum(to_device([saves, fails, *stops], self._ranks.device)))

    def count(self, ballot: HostCopy) -> Decision:
        saves, fails, *stops = ballot.receive().tolist()
        stop = next(compress(_STOPS, stops), None)
        return Decision(bool(saves or fails or stop), bool(fails), stop)
