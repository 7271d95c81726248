"""Which checkpoints are kept, what happens when they are damaged, and what else they are good for."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from pretrain import PretrainingModel
from pretrain.engine.run.checkpoints import checkpoint_of, damage_in, list_checkpoints, read_state
from pretrain.engine.run.status import read_status
from tests.pretrain.engine.helpers import contents, flip_a_bit, limit_file_size
from tests.support import losses_of, metrics_of


def steps_kept(run):
    return [read_state(checkpoint).progress.step for checkpoint in list_checkpoints(run)]


def test_the_last_few_and_the_milestones_are_kept(train, tmp_path):
    train(tmp_path, "--train.checkpoint_every", 1, "--train.milestone_every", 2, "--train.steps", 7)
    assert steps_kept(tmp_path) == [2, 4, 6, 7]
    (checkpoint_of(tmp_path, 7) / "notes.txt").write_text("mine")
    train(tmp_path, "--train.checkpoint_every", 1, "--train.keep_checkpoints", 1, "--train.steps", 9)
    assert steps_kept(tmp_path) == [2, 4, 6, 9]
    assert (tmp_path / "checkpoints/kept-step-00000007/notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_the_clock_also_calls_for_checkpoints(start, tmp_path):
    start(tmp_path, "--train.checkpoint_minutes", 1e-9, "--train.keep_checkpoints", 9, ranks=2).finish()
    assert steps_kept(tmp_path) == [1, 2, 3, 4, 5, 6]


def test_any_flipped_bit_or_cut_is_found_and_named(pretrained, tmp_path):
    @given(st.data())
    def check(data):
        checkpoint = shutil.copytree(
            checkpoint_of(pretrained, 6), tmp_path / str(len(list(tmp_path.iterdir())))
        )
        path = data.draw(st.sampled_from(sorted(checkpoint.iterdir())))
        place = data.draw(st.integers(0, path.stat().st_size - 2))
        if data.draw(st.booleans()):
            flip_a_bit(path, place)
        else:
            path.write_bytes(path.read_bytes()[:place])
        assert damage_in(checkpoint).startswith(f"{path}: is damaged")

    assert damage_in(checkpoint_of(pretrained, 6)) is None
    check()


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(train, pretrained, copied_run):
    path = checkpoint_of(copied_run, 6) / "optimizer.exp_avg.safetensors"
    flip_a_bit(path)
    done = train(copied_run)
    assert f"{path}: is damaged" in done.err and f"resuming from {checkpoint_of(copied_run, 3)}" in done.err
    assert losses_of(copied_run) == losses_of(pretrained)
    assert damage_in(checkpoint_of(copied_run, 6)) is None
    assert (copied_run / "checkpoints/damaged-step-00000006").is_dir()


def test_a_run_does_not_start_again_when_its_checkpoints_are_damaged_or_gone(train_here, copied_run):
    shutil.rmtree(copied_run / "model")
    first, second = checkpoint_of(copied_run, 3) / "state.json", checkpoint_of(copied_run, 6) / "config.json"
    flip_a_bit(first, 40)
    second.unlink()
    before = contents(copied_run)
    train_here(copied_run).refused("every checkpoint is damaged", first, second)
    assert contents(copied_run) == before
    shutil.rmtree(copied_run / "checkpoints")
    train_here(copied_run).refused("had reached step 6")


def test_a_save_that_runs_out_of_room_ends_every_rank_and_loses_no_checkpoint(start, pretrained, copied_run):
    shutil.rmtree(checkpoint_of(copied_run, 6))
    job = start(copied_run, "--train.checkpoint_every", 4, ranks=2, prepare=limit_file_size)
    assert job.wait() == [1, 1]
    for rank in (0, 1):
        assert "Traceback" not in job.err(rank)
        message = job.err(rank).splitlines()[-1]
        assert "step-00000004: could not be saved: File too large" in message and "from step 3" in message
    assert [path.name for path in (copied_run / "checkpoints").iterdir()] == ["step-00000003"]
    start(copied_run).finish()
    assert losses_of(copied_run) == losses_of(pretrained)


def test_a_model_is_exported_from_any_whole_checkpoint(vil_pretrain, copied_run, tmp_path):
    early = checkpoint_of(copied_run, 3)
    flip_a_bit(early / "optimizer.exp_avg.safetensors")
    assert vil_pretrain("export", early, "--out", tmp_path / "a/early").out == f"{tmp_path / 'a/early'}\n"
    exported = PretrainingModel.from_pretrained(tmp_path / "a/early").state_dict()
    torch.testing.assert_close(dict(exported), load_file(early / "model.safetensors"), atol=0, rtol=0)
    vil_pretrain("export", copied_run, "--out", tmp_path / "last")
    assert sorted(contents(tmp_path / "last").values()) == sorted(contents(copied_run / "model").values())

    vil_pretrain("export", early, "--out", tmp_path / "last").refused("not empty")
    vil_pretrain("export", checkpoint_of(copied_run, 4), "--out", tmp_path / "b").refused(
        "choose among", early
    )
    flip_a_bit(early / "model.safetensors")
    vil_pretrain("export", early, "--out", tmp_path / "b").refused("model.safetensors: is damaged")


def test_a_branch_goes_on_as_its_origin_did_and_outlives_it(train, pretrained, copied_run, tmp_path):
    flags = ["--branch_from", checkpoint_of(copied_run, 3)]
    train(tmp_path / "branch", *flags, "--train.steps", 4)
    shutil.rmtree(copied_run)
    train(tmp_path / "branch", *flags)
    assert [record["step"] for record in metrics_of(tmp_path / "branch")] == [4, 5, 6]
    assert losses_of(tmp_path / "branch") == losses_of(pretrained)[3:]
    assert read_status(tmp_path / "branch").state == "finished"


def test_a_branch_takes_other_settings_and_skips_data(train, pretrained, tmp_path):
    def objectives(record):
        return {key for key in record if key.endswith("_loss")}

    flags = ["--branch_from", checkpoint_of(pretrained, 3), "--train.steps", 4]
    train(tmp_path / "dropout", *flags, "--model.dropout", 0.5, "--optimizer.learning_rate", 0.02)
    [record], theirs = metrics_of(tmp_path / "dropout"), metrics_of(pretrained)[3]
    assert record["learning_rate"] == pytest.approx(2 * theirs["learning_rate"])
    assert record["loss"] != theirs["loss"] and objectives(record) == objectives(theirs)
    assert PretrainingModel.from_pretrained(tmp_path / "dropout/model").config.dropout == 0.5

    # Steps at a vanishing rate read the data and leave the weights, as skipping should.
    train(tmp_path / "idle", *flags, "--train.steps", 6, "--optimizer.learning_rate", 1e-30)
    train(tmp_path / "skipped", *flags, "--skip_steps", 2)
    assert losses_of(tmp_path / "skipped") == losses_of(tmp_path / "idle")[2:]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.co_heads=4", "has model.co_heads = 5, not 4"),
        ("--optimizer.name=adamax", "has optimizer.name = AdamW, not Adamax"),
        ("--train.steps=3", "leaves none of the 3 steps"),
    ],
)
def test_a_branch_that_does_not_fit_is_refused(train, pretrained, tmp_path, flag, message):
    train(tmp_path / "branch", "--branch_from", checkpoint_of(pretrained, 3), flag).refused(message)
    assert not (tmp_path / "branch").exists()
