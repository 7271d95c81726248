"""The watchdog: when one rank fails, dies or hangs, every rank ends, and says which it was.

Collectives cannot carry such news, so threads pass it through the key-value store that the ranks met at.
"""

import itertools
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from pretrain.common.commandline import report
from pretrain.common.environment import Launch
from pretrain.common.errors import CommandError, InputError, first_few, first_line

SILENCE_SECONDS = 60
"""A rank that sends no heartbeat for this long is dead."""

_TICK_SECONDS = 0.5
_SUSPECT_SECONDS = 5  # takes the place of the above once a connection has broken
_GRACE_SECONDS = 5
_OUR_PACKAGES = ("pretrain.", "finetune.")

_progress = threading.Event()


def note_progress(*_: object) -> None:
    """Tell the watchdog that this rank does not hang."""
    _progress.set()


class _ExitReason(NamedTuple):
    exit_status: int
    message: str


def _dead(name: str) -> _ExitReason:
    return _ExitReason(1, f"{name} has died, is frozen or is cut off; the same command resumes")


@contextmanager
def watched(program: str, timeout_seconds: int) -> Iterator[Callable[[], None]]:
    """Run a block under the watchdog. Among ranks, an error ends the process, as an exit would wait.

    Yields a barrier, for use before the ranks have a process group.
    """
    rank, count, *_ = Launch.from_environment()
    store = _meet(rank, count, timeout_seconds) if count > 1 else dist.HashStore()
    watchdog = _Watchdog(program, store, rank, count, timeout_seconds)
    passed = itertools.count(1)

    def barrier() -> None:
        everyone, arrived = count * next(passed), store.add("barrier", 1)
        while arrived < everyone:  # a blocking wait would hold up the heartbeat on this connection
            time.sleep(_TICK_SECONDS)
            arrived = store.add("barrier", 0)

    try:
        yield barrier
    except Exception as error:
        if count > 1:
            watchdog.fail(error)
        raise
    finally:
        watchdog.leave()


def _meet(rank: int, count: int, timeout_seconds: int) -> dist.Store:
    place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    try:
        store, *_ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_seconds)))
    except (dist.DistError, ValueError) as error:
        raise CommandError(f"the {count} ranks could not meet at {place}: {first_line(error)}") from error
    store = dist.PrefixStore(f"watchdog/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    # Where two jobs share a port, this one has reached the other's store, and must not disturb it.
    if store.compare_set("count", "", str(count)) != str(count).encode() or store.add(f"seat/{rank}", 1) > 1:
        raise InputError(f"{place} is in use by another job; give the launcher another --master_port")
    return store


def _is_lost_connection(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "/gloo/" in str(error))


def _main_threads_place() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not frame.f_globals.get("__name__", "").startswith(_OUR_PACKAGES):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "an unknown place"


class _Watchdog:
    """Two threads that send this rank's heartbeat, and end the process when any rank fails or hangs.

    Time is counted in their own sleeps, so suspending a whole job does not end it.
    """

    def __init__(self, program: str, store: dist.Store, rank: int, count: int, timeout_seconds: int) -> None:
        self._program, self._store, self._rank, self._count = program, store, rank, count
        self._name = f"rank {rank} on {socket.gethostname()}"
        self._store_is_lost = _dead(f"rank 0 on {os.environ.get('MASTER_ADDR')}")
        self._timeout = timeout_seconds
        self._longest_silence = timeout_seconds  # reading a large file at the start can stall our threads
        self._unanswered, self._suspicious = 0.0, False
        self._exit_reason: _ExitReason | None = None
        self._own_failure: _ExitReason | None = None
        self._leaving, self._left = threading.Event(), threading.Event()
        self._ending = threading.Lock()
        _progress.clear()
        self._heartbeat = threading.Thread(target=self._run_heartbeat, daemon=True)
        self._enforcer = threading.Thread(target=self._exit_when_told, daemon=True)
        self._heartbeat.start()
        self._enforcer.start()

    def leave(self) -> None:
        """End both threads. One that used or freed the store while Python exits would abort the process."""
        self._leaving.set()
        self._heartbeat.join(2 * _GRACE_SECONDS)
        self._left.set()
        self._enforcer.join()

    def fail(self, error: Exception) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher would cut the message off
        if _is_lost_connection(error):
            self._suspicious = True
            self._heartbeat.join(6 * _SUSPECT_SECONDS)
            self._end(
                self._exit_reason or _ExitReason(1, f"{self._name} lost the others: {first_line(error)}")
            )
        if isinstance(error, CommandError | OSError):
            reason = _ExitReason(getattr(error, "exit_status", 1), str(error))
        else:
            traceback.print_exception(error)
            reason = _ExitReason(1, f"{type(error).__name__}: {first_line(error)}")
        self._own_failure = reason._replace(message=f"{self._name}: {reason.message}")
        self._heartbeat.join(2 * _GRACE_SECONDS)
        self._end(reason)

    def _end(self, reason: _ExitReason) -> NoReturn:
        with self._ending:
            report(self._program, reason.message)
            os._exit(reason.exit_status)

    def _exit_when_told(self) -> None:
        """End the process once it has a reason. This has its own thread, as a dead store may block."""
        while not self._exit_reason:
            if self._left.wait(_TICK_SECONDS):
                return
            self._unanswered += _TICK_SECONDS
            if self._unanswered > self._longest_silence and not self._leaving.is_set():
                self._exit_reason = self._store_is_lost
        if not self._left.wait(_GRACE_SECONDS):  # for the main thread to tidy up, if it is not stuck
            self._end(self._exit_reason)

    def _run_heartbeat(self) -> None:
        try:
            self._watch()
            self._store.add("gone", 1)
            # The store goes with rank 0, so that one leaves last.
            deadline = time.monotonic() + _GRACE_SECONDS / 2
            while not self._rank and self._store.add("gone", 0) < self._count and time.monotonic() < deadline:
                time.sleep(_TICK_SECONDS / 10)
        except dist.DistError:
            if not self._leaving.is_set():
                self._exit_reason = self._exit_reason or self._store_is_lost

    def _watch(self) -> None:
        """Watch the next rank's heartbeat, and the progress of this rank's main thread."""
        neighbour, last_beat = (self._rank + 1) % self._count, ""
        ticks, silent, idle = 0, 0.0, None
        while not self._exit_reason and not self._leaving.wait(_TICK_SECONDS if ticks else 0):
            ticks += 1
            self._store.set(f"beat/{self._rank}", f"{ticks}\t{self._name}\t{_main_threads_place()}")
            beat = self._beat_of(neighbour)
            silent, last_beat = silent + _TICK_SECONDS if beat == last_beat else 0.0, beat
            if _progress.is_set():
                _progress.clear()
                self._longest_silence, idle = min(self._longest_silence, SILENCE_SECONDS), 0.0
            elif idle is not None:  # not before the ranks are joined: a download may take any time
                idle += _TICK_SECONDS

            if self._suspicious:  # only the dead rank's neighbour can name it, and may have noticed nothing
                self._store.set("suspicion", "")
            if self._store.check(["suspicion"]):
                self._longest_silence = _SUSPECT_SECONDS
            if self._own_failure:
                self._announce(self._own_failure)
            elif silent > self._longest_silence:
                self._announce(_dead(beat.split("\t")[1]))
            elif idle and idle > self._timeout:
                self._announce(self._stall())
            if self._store.check(["verdict"]):
                exit_status, _, message = self._store.get("verdict").decode().partition("\t")
                self._exit_reason = _ExitReason(int(exit_status), message)
            self._unanswered = 0.0

    def _beat_of(self, rank: int) -> str:
        key = f"beat/{rank}"
        return self._store.get(key).decode() if self._store.check([key]) else f"0\trank {rank}\tthe start"

    def _announce(self, reason: _ExitReason) -> None:
        """Tell all ranks why they must end, unless another has done so already."""
        self._store.compare_set("verdict", "", f"{reason.exit_status}\t{reason.message}")

    def _stall(self) -> _ExitReason:
        names_at = defaultdict(list)
        for rank in range(self._count):
            _, name, place = self._beat_of(rank).split("\t")
            names_at[place].append(name)
        # The odd ones out first: the others are waiting for them.
        groups = sorted(names_at.items(), key=lambda group: len(group[1]))
        places = "; ".join(f"{first_few(names, 3)} in {place}" for place, names in groups)
        return _ExitReason(1, f"no progress for {self._timeout} s (train.timeout_seconds): {places}")
