"""Signals: a rank notes them, its loader workers ignore them, and neither outlives what started it."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil  # type: ignore[import-untyped]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

_POLL_SECONDS = 0.5


@contextmanager
def catching_signals() -> Iterator[set[int]]:
    """Yield the set of the stop signals received. A second Ctrl-C ends the process at once."""
    received: set[int] = set()

    def note(number: int, _: FrameType | None) -> None:
        received.add(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    wanted = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    earlier = {number: signal.signal(number, note) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block the stop signals. Workers forked inside inherit the mask, so torch's handler cannot kill them."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def ignore_outside_signals(_worker: int) -> None:
    """Have a loader worker ignore all signals but its rank's, which needs it until the run is saved."""
    rank, parent = multiprocessing.parent_process(), os.getppid()
    assert rank

    def listen() -> None:
        while os.getppid() == parent and rank.is_alive():
            received = signal.sigtimedwait(STOP_SIGNALS, _POLL_SECONDS)
            if received and received.si_pid == rank.pid:
                break
        os._exit(0)

    if hasattr(signal, "sigtimedwait"):
        threading.Thread(target=listen, daemon=True).start()
    else:  # macOS
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def end_with_launcher() -> None:
    """Take the launcher's death for a SIGTERM. `deepspeed` dies of most signals without passing them on."""
    if not {"CROSS_RANK", "TORCHELASTIC_RUN_ID"} & os.environ.keys():  # set by deepspeed, and by torchrun
        return  # a shell may well exit before its job
    rank = psutil.Process()
    launchers = _intermediate_launchers(rank.parent())
    parents = {child: child.parent() for child in (rank, *launchers)}
    # The command may have died while the node's launcher was still importing torch.
    adopted = any(_is_init(parents[child]) for child in launchers)

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while not adopted and all(child.parent() == parent for child, parent in parents.items()):
                time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _intermediate_launchers(launcher: psutil.Process | None) -> list[psutil.Process]:
    """Find the node's launcher, and pdsh if that runs here. Each lives on when its own parent dies."""
    arguments = _command_line(launcher)
    if "deepspeed.launcher.launch" not in arguments:
        return []
    marks = {argument for argument in arguments if argument.startswith(("--world_info=", "--master_"))}
    pdshs = [process for process in psutil.process_iter(["name"]) if "pdsh" in str(process.info["name"])]
    ours = [process for process in pdshs if marks <= set(_command_line(process))]
    return [launcher, *ours] if len(ours) == 1 else [launcher]


def _is_init(process: psutil.Process | None) -> bool:
    """Whether this is the init process. In a container, process 1 may be `deepspeed` itself."""
    return process is not None and process.pid == 1 and "deepspeed" not in " ".join(_command_line(process))


def _command_line(process: psutil.Process | None) -> list[str]:
    try:
        return process.cmdline() if process else []
    except psutil.Error:
        return []
