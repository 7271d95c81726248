"""TensorBoard and Weights & Biases. Neither is worth losing a run for."""

import importlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pretrain.engine.run.folder import Run
from pretrain.files import published, read_text

log = logging.getLogger(__name__)

WANDB_ID_FILE = "wandb-id.txt"

Show = Callable[[int, Mapping[str, float]], None]


@contextmanager
def dashboards(run: Run) -> Iterator[Show]:
    wanted = {"TensorBoard": _tensorboard, **({"W&B": _wandb} if run.recipe.train.wandb_project else {})}
    working: dict[str, Show] = {}

    @contextmanager
    def dropped_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            working.pop(name, None)
            log.warning("going on without %s: %s", name, error)

    def show(step: int, values: Mapping[str, float]) -> None:
        for name, show_there in list(working.items()):
            with dropped_on_failure(name):
                show_there(step, values)

    def close(name: str, dashboard: AbstractContextManager[Show]) -> None:
        with dropped_on_failure(name):
            dashboard.__exit__(None, None, None)

    with ExitStack() as opened:
        for name, open_dashboard in wanted.items():
            with dropped_on_failure(name):
                dashboard = open_dashboard(run)
                working[name] = dashboard.__enter__()
                opened.callback(close, name, dashboard)
        yield show


@contextmanager
def _tensorboard(run: Run) -> Iterator[Show]:
    """Without SummaryWriter's thread, whose last two minutes a kill would lose."""
    folder = run.folder / "tensorboard"
    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():.6f}").open("wb") as file:

        def write(**fields: object) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        def show(step: int, values: Mapping[str, float]) -> None:
            scalars = [Summary.Value(tag=key, simple_value=value) for key, value in values.items()]
            write(step=step, summary=Summary(value=scalars))

        write(file_version="brain.Event:2")
        write(step=run.first_step, session_log=SessionLog(status=SessionLog.START))  # hides replayed steps
        yield show


@contextmanager
def _wandb(run: Run) -> Iterator[Show]:
    wandb = importlib.import_module("wandb")
    id_file = run.folder / WANDB_ID_FILE
    if not id_file.exists():
        with published(id_file) as draft:
            draft.write_text(f"{secrets.token_hex(8)}\n", encoding="utf-8")
    session = wandb.init(
        project=run.recipe.train.wandb_project,
        id=read_text(id_file).strip(),
        resume="allow",
        name=run.folder.name,
        dir=run.folder,
        config=run.settings,
        allow_val_change=True,
        # Its metadata would hold the command line, where a URL may carry a token.
        settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),
    )
    try:
        # W&B keeps the steps that a killed life logged past its checkpoint, and drops their repeats.
        yield lambda step, values: session.log(dict(values), step=step, commit=True)
    finally:
        session.finish()
