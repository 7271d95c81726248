from types import SimpleNamespace

import pytest

from pretrain.engine.run.results import export_run, mark_finished
from pretrain.engine.run.status import write_status


def finish(folder):
    export_run(SimpleNamespace(folder=folder, best_if_intact=lambda best: best))
    mark_finished(folder)


def state_of(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in [folder, *folder.rglob("*")]}


@pytest.fixture
def model(copied_run):
    """With a user's own files in it."""
    (copied_run / "model/vqa").mkdir()
    (copied_run / "model/vqa/weights").write_text("mine")
    (copied_run / "model/README.md").write_text("my card")
    return copied_run / "model"


def test_finishing_again_changes_nothing_in_the_model(model):
    with (model / "config.json").open("a") as config:
        config.write("\n")
    before = state_of(model)
    finish(model.parent)
    assert state_of(model) == before


def test_finishing_again_restores_a_missing_file(model):
    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").unlink()
    finish(model.parent)
    assert (model / "model.safetensors").read_bytes() == weights


def test_a_longer_run_replaces_the_weights_and_keeps_the_users_files(model):
    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(b"those of step 3")
    write_status(model.parent, "running", 6)
    finish(model.parent)
    assert (model / "model.safetensors").read_bytes() == weights
    assert [(model / name).read_text() for name in ("README.md", "vqa/weights")] == ["my card", "mine"]
