"""Real ranks of a command on this machine's CPU, forked from a process that has done the slow imports."""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from pretrain.common.environment import reserved_port

_PRELOADED = ["pretrain.engine.fit", "pretrain.task", "transformers.models.bert.modeling_bert"]
_PRELOADED += [
    "deepspeed.runtime.zero.muon.muon_optimizer"
]  # `initialize` imports it, and with it a compiler
_PATIENCE_SECONDS = 900


def _rank(
    package: str,
    arguments: list[str],
    environment: dict[str, str],
    logs: tuple[Path, Path],
    prepare: Callable[[], None] | None,
) -> None:
    import torch

    os.environ.update(environment)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if prepare:
        prepare()
    sys.exit(importlib.import_module(f"{package}.cli").main(arguments))


class Job:
    """No launcher stands over the ranks, so each has to find its own end."""

    def __init__(
        self,
        arguments: Sequence[object],
        ranks: int = 1,
        *,
        package: str = "pretrain",
        prepare: Callable[[], None] | None = None,
        **environment: str,
    ) -> None:
        """`prepare` runs in each rank before the command."""
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._logs = tempfile.TemporaryDirectory()
        self._reservation = ExitStack()
        self.port = environment.get("MASTER_PORT") or str(self._reservation.enter_context(reserved_port()))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port, "WORLD_SIZE": str(ranks)}
        shared |= {"LOCAL_SIZE": str(ranks), "OMP_NUM_THREADS": "1", **environment}
        self.ranks = []
        for rank in range(ranks):
            logs = self._log("out", rank), self._log("err", rank)
            for path in logs:
                path.touch()
            own = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(
                target=_rank, args=(package, [*map(str, arguments)], own, logs, prepare)
            )
            process.start()
            self.ranks.append(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def out(self, rank: int = 0) -> str:
        return self._log("out", rank).read_text()

    def err(self, rank: int = 0) -> str:
        return self._log("err", rank).read_text()

    def wait_until(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or not all(rank.is_alive() for rank in self.ranks):
                raise RuntimeError("\n".join(["the job did not get that far:", *self._errors()]))
            time.sleep(pause)

    def wait(self) -> list[int | None]:
        """The exit statuses."""
        for rank in self.ranks:
            rank.join(_PATIENCE_SECONDS)
        statuses = [rank.exitcode for rank in self.ranks]
        self.kill()
        return statuses

    def finish(self) -> Self:
        if any(status != 0 for status in self.wait()):
            raise RuntimeError("\n".join(["the job failed:", *self._errors()]))
        return self

    def kill(self) -> None:
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()
        self._reservation.close()

    def _errors(self) -> list[str]:
        return [self.err(rank)[-3000:] for rank in range(len(self.ranks))]

    def _log(self, stream: str, rank: int) -> Path:
        return Path(self._logs.name) / f"{stream}-{rank}"
