import sys
import threading
from concurrent import futures
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.engine.metrics import dashboards


def run_in(folder, first_step=1, project=None):
    train = SimpleNamespace(timeout_seconds=2 if project else 480, wandb_project=project)
    return SimpleNamespace(
        folder=folder, first_step=first_step, settings={}, recipe=SimpleNamespace(train=train)
    )


def losses_on_board(folder):
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [(event.step, event.value) for event in board.Scalars("loss")]


def test_a_step_is_on_disk_at_once_and_a_resume_hides_those_that_it_repeats(tmp_path):
    with dashboards.dashboards(run_in(tmp_path)) as show:
        for step in (1, 2, 3):
            show(step, {"loss": 5.0})
        assert len(losses_on_board(tmp_path)) == 3
    with dashboards.dashboards(run_in(tmp_path, first_step=2)) as show:
        show(2, {"loss": 4.0})
    assert losses_on_board(tmp_path) == [(1, 5.0), (2, 4.0)]


@pytest.mark.parametrize("hanging", ["init", "log", "finish"])
def test_wandb_that_hangs_is_dropped(tmp_path, monkeypatch, hanging):
    heard, hangs, released = [], threading.Event(), threading.Event()

    def wait(outcomes, _seconds):
        """The time runs out only for the call that hangs, however slow the machine is."""
        while (waited := futures.wait(outcomes, 0.01)).not_done and not hangs.is_set():
            pass
        if waited.not_done:
            hangs.clear()
        return waited

    def call(name):
        return lambda *_, **__: (hangs.set(), released.wait()) if name == hanging else wandb

    wandb = SimpleNamespace(Settings=dict, **{name: call(name) for name in ("init", "log", "finish")})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(dashboards, "wait", wait)
    monkeypatch.setattr(dashboards.log, "warning", lambda text, *parts: heard.append(text % parts))
    with dashboards.dashboards(run_in(tmp_path, project="p")) as show:
        show(1, {"loss": 2.0})
        show(2, {"loss": 1.0})
    released.set()
    assert heard == ["going on without W&B: it did not answer within 0.5 s"]


def test_wandb_is_told_no_folder_of_this_machine(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    (run := run_in(tmp_path, project="p")).settings = {"data": {"shards": ["/home/alice/coco"]}}
    with dashboards.dashboards(run):
        assert wandb.init.call_args.kwargs["config"] == {"data": {"shards": ["coco"]}}
