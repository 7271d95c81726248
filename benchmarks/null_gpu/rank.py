"""The process on the null GPU: it marks the steps in the trace, and plays the ranks that are not there.

    rank.py TRACE STEPS PROGRAM [ARGUMENT ...]

A script with a loop of its own calls `begin("step")` before each turn.
"""

import ctypes
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

_library = ctypes.CDLL(None)


def begin(span: str) -> None:
    _library.null_begin(span.encode())


def _mark_steps(limit: int) -> None:
    """The training loop takes one item from its `Prefetcher` in each turn."""
    from pretrain.engine.data.loader import Prefetcher

    unmarked = Prefetcher.__iter__

    def marked(feed: Prefetcher) -> Any:
        try:
            for taken, micro_batches in enumerate(unmarked(feed)):
                if limit and taken == limit:
                    _exit_at_once()
                begin("step")
                yield micro_batches
        finally:
            begin("end")

    Prefetcher.__iter__ = marked


def _exit_at_once() -> None:
    begin("end")
    sys.stdout.flush()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch would report the workers' death
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


def _play_other_ranks(count: int) -> None:
    """They meet rank 0 in its own memory, stay alive, and have always read what it has read."""
    store = dist.HashStore()
    watchdog = dist.PrefixStore("watchdog/0", store)
    watchdog.add("gone", count - 1)

    def beat() -> None:
        while threading.main_thread().is_alive():
            watchdog.set("beat/1", f"{time.monotonic()}\trank 1\tthe null GPU")
            threading.main_thread().join(1)

    def meet(*_: Any, **__: Any) -> Any:
        # ZeRO-3 compares a list with rank 0's, and would read back zeros.
        if zero_3 := sys.modules.get("deepspeed.runtime.zero.partitioned_param_coordinator"):
            zero_3.assert_ints_same_as_other_ranks = lambda ints: None
        yield store, 0, count

    def all_gather_object(values: list[Any], own: Any, *_: Any, **__: Any) -> None:
        dist.all_reduce(token := torch.empty((), device="cuda"))
        token.item()  # it still counts as a collective and a wait
        values[:] = [own] * count

    # Not a daemon: one that returns from torch's C++ while Python exits aborts the process.
    threading.Thread(target=beat).start()
    _rendezvous_handlers["env"] = meet
    dist.all_gather_object = all_gather_object


def _skip_what_no_value_needs() -> None:
    for name in ("normal_", "trunc_normal_", "kaiming_uniform_"):
        setattr(torch.nn.init, name, lambda tensor, *_, **__: tensor)
    torch._inductor.config.triton.autotune_pointwise = False


def main(trace: str, steps: str, program: str, *arguments: str) -> None:
    _library.null_open_trace(trace.encode())
    begin("start")
    torch.backends.cudnn.enabled = False
    torch._dynamo.on_compile_start(lambda *_: _library.null_note_compilation(b"torch.compile"))
    _skip_what_no_value_needs()
    _mark_steps(int(steps))
    if (count := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        _play_other_ranks(count)
    sys.argv = [program, *arguments]
    try:
        (runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
    finally:
        begin("end")


if __name__ == "__main__":
    main(*sys.argv[1:])
