"""TensorBoard and Weights & Biases. One that fails or hangs is dropped: neither is worth losing a run for."""

import importlib
import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.utils.tensorboard import SummaryWriter

from pretrain.common.files import atomic_write, read_text
from pretrain.common.model_card import without_paths
from pretrain.engine.run.folder import Run

log = logging.getLogger(__name__)

WANDB_ID_FILE = "wandb-id.txt"
LONGEST_WAIT_SECONDS = 60

Show = Callable[[int, Mapping[str, float]], None]


class _DashboardCallbacks(NamedTuple):
    show: Show
    close: Callable[[], None]


@contextmanager
def dashboards(run: Run) -> Iterator[Show]:
    """Open the run's dashboards. Yields a function that shows a step's metrics on each."""
    seconds = min(LONGEST_WAIT_SECONDS, run.recipe.train.timeout_seconds / 4)  # or the watchdog ends the run
    wanted = {"TensorBoard": partial(_tensorboard, run)}
    if run.recipe.train.wandb_project:
        wanted["W&B"] = partial(_wandb, run, seconds)
    failed = set[str]()

    def call(name: str, action: Callable[[], Any]) -> Any:
        try:
            return _within(seconds, action)
        except Exception as error:
            failed.add(name)
            log.warning("going on without %s: %s", name, error)

    def show(step: int, values: Mapping[str, float]) -> None:
        for name in opened.keys() - failed:
            call(name, partial(opened[name].show, step, values))

    opened = {name: dashboard for name, start in wanted.items() if (dashboard := call(name, start))}
    try:
        yield show
    finally:
        for name, dashboard in opened.items():
            call(name, dashboard.close)


def _within(seconds: float, action: Callable[[], Any]) -> Any:
    """Run `action` with a time limit, in a daemon thread: Python would wait for an executor's at exit."""
    outcome = Future[Any]()

    def act() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    if wait([outcome], seconds).not_done:
        raise TimeoutError(f"it did not answer within {seconds:g} s")
    return outcome.result()


def _tensorboard(run: Run) -> _DashboardCallbacks:
    writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.first_step)

    def show(step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)
        writer.flush()

    return _DashboardCallbacks(show, writer.close)


def _wandb(run: Run, seconds: float) -> _DashboardCallbacks:
    wandb = importlib.import_module("wandb")
    id_file = run.folder / WANDB_ID_FILE
    if not id_file.exists():
        with atomic_write(id_file) as temporary:
            temporary.write_text(f"{secrets.token_hex(8)}\n", encoding="utf-8")
    settings = wandb.Settings(
        console="off",
        silent=True,
        x_disable_meta=True,  # it would hold the command line, where a URL may carry a token
        init_timeout=seconds,
        finish_timeout=seconds / 2,  # also bounds W&B's own wait when Python exits
        finish_timeout_raises=True,
    )
    session = wandb.init(
        project=run.recipe.train.wandb_project,
        id=read_text(id_file).strip(),
        resume="allow",
        name=run.folder.name,
        dir=run.folder,
        config=without_paths(run.settings),
        allow_val_change=True,
        settings=settings,
    )
    # W&B keeps the steps that a killed attempt logged past its checkpoint, and drops their repeats.
    return _DashboardCallbacks(
        lambda step, values: session.log(dict(values), step=step, commit=True), session.finish
    )
