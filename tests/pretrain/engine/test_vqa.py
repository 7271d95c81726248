"""The engine's promises hold for `vil-finetune train` too."""

import os
import shutil
import signal

import pytest
import yaml

from benchmarks.support.jobs import Job
from pretrain.engine.run.checkpoints import checkpoint_of, list_checkpoints, read_state
from pretrain.engine.run.status import read_status
from tests.finetune.vqa.small import SIZES, model_flags
from tests.pretrain.engine.helpers import ENDLESS, flip_a_bit, is_training
from tests.support import losses_of, write_questions

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flags(shards, tmp_path_factory):
    questions, annotations = write_questions(tmp_path_factory.mktemp("questions"), 20)
    flags = ["train", "--recipe", "mcan-small", *model_flags(SIZES["mcan"]), "--data.shards", shards]
    flags += ["--data.questions", questions, "--data.annotations", annotations, "--data.min_answer_count", 1]
    flags += ["--model.dropout", 0, "--head_dropout", 0, "--train.batch_size", 7, "--train.precision", "fp32"]
    return [*flags, "--optimizer.name", "adamax", "--optimizer.learning_rate", 0.01]


def finetune(*flags, ranks=1):
    return Job(flags, ranks, package="finetune")


def test_a_stopped_run_goes_on_in_another_layout(flags, tmp_path):
    frugal = [
        "--train.zero_stage=3",
        "--train.activation_checkpointing=true",
        "--train.offload_optimizer=true",
    ]
    with finetune(*flags, *ENDLESS, *frugal, "--out", tmp_path / "stopped", ranks=2) as job:
        job.wait_until(is_training(job))
        os.kill(job.ranks[1].pid, signal.SIGUSR1)
        job.finish()
    steps = read_status(tmp_path / "stopped").checkpoint_step + 3
    for name in ("stopped", "unbroken"):
        finetune(*flags, "--train.steps", steps, "--out", tmp_path / name).finish()
    assert losses_of(tmp_path / "stopped") == pytest.approx(losses_of(tmp_path / "unbroken"), abs=1e-3)


def test_a_dry_run(flags, vil_finetune, tmp_path):
    plan = yaml.safe_load(vil_finetune(*flags, "--out", tmp_path / "run", "--dry-run", "--gpus", 2).out)
    assert plan["batch"]["largest_micro_batch"] == 4 and plan["memory_per_gpu_gib"]["activations"] > 0
    assert not (tmp_path / "run").exists()


def test_the_best_model_outlasts_damage_to_the_newest_checkpoint_and_its_own_damage_is_named(flags, tmp_path):
    def model_in(folder):
        return (folder / "model.safetensors").read_bytes()

    run = tmp_path / "run"
    # At this rate no answer changes, so the first validation stays the best.
    flags = [*flags, "--optimizer.learning_rate", 1e-7, "--data.hold_out", 0.3, "--train.patience", 99]
    flags += ["--train.validate_every", 1, "--train.checkpoint_every", 1, "--train.steps", 5, "--out", run]
    finetune(*flags).finish()
    best, last = checkpoint_of(run, 1), checkpoint_of(run, 5)
    assert list_checkpoints(run) == [best, checkpoint_of(run, 4), last]

    shutil.rmtree(run / "model")
    flip_a_bit(last / "model.safetensors")
    assert "going back to" in finetune(*flags).finish().err()
    assert model_in(run / "model") == model_in(best) != model_in(last)
    assert read_state(last).progress.best.validations_since == 4

    exported = model_in(best)
    flip_a_bit(best / "model.safetensors")
    assert f"{best / 'model.safetensors'}: is damaged" in finetune(*flags).finish().err()
    assert model_in(run / "model") == exported
    shutil.rmtree(run / "model")
    finetune(*flags).finish()
    assert model_in(run / "model") == model_in(last)
