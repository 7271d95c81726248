"""A run's folder, through the real commands."""

import shutil
import sys

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.common.errors import InputError
from pretrain.engine.config import OptimizerConfig
from pretrain.engine.optimizer import Schedule
from pretrain.engine.run.checkpoints import read_state, write_state
from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from tests.pretrain.engine.helpers import contents
from tests.support import losses_of, make_shards, metrics_of, run_on_ranks, run_process, scene_captions

OBJECTIVES = ["object", "attribute", "relationship", "token", "region", "matching"]


@pytest.mark.slow
def test_the_literal_launch_command_draws_the_single_process_curve(pretrained, recipe, shards, tmp_path):
    flags = ["--recipe", recipe, "--data.shards", shards, "--train.zero_stage", 2, "--out", tmp_path]
    done = run_on_ranks(2, "launch/pretrain.sh", *flags)
    assert losses_of(tmp_path) == pytest.approx(losses_of(pretrained), abs=2e-4)
    assert "2 x cpu, ZeRO stage 2" in done.err and "KL divergence" in done.err


def test_each_objective_has_its_loss_and_accuracy_in_both_logs(pretrained):
    expected = {f"{name}_{figure}" for name in OBJECTIVES for figure in ("loss", "accuracy")}
    assert expected <= {key for record in metrics_of(pretrained) for key in record}
    board = EventAccumulator(str(pretrained / "tensorboard")).Reload()
    assert expected <= set(board.Tags()["scalars"])
    assert [event.step for event in board.Scalars("loss")] == [2, 3, 4, 6]


def test_a_run_killed_inside_a_save_resumes_with_each_step_once(train, pretrained, copied_run):
    shutil.rmtree(copied_run / "model")
    (copied_run / "checkpoints/step-00000006").rename(copied_run / "checkpoints/.step-00000006.draft")
    with (copied_run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    assert "resuming from" in train(copied_run).err
    assert losses_of(copied_run) == losses_of(pretrained)
    assert sorted(path.name for path in (copied_run / "checkpoints").iterdir()) == [
        "step-00000003",
        "step-00000006",
    ]
    assert (copied_run / "model/model.safetensors").read_bytes() == (
        pretrained / "model/model.safetensors"
    ).read_bytes()


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_log(recipe, shards, tmp_path):
    command = 'vil-pretrain train --recipe "$1" --data.shards "$2" --out "$3" 2>&1 | head -1'
    run_process("sh", "-c", command, "sh", recipe, shards, tmp_path)
    assert (tmp_path / "model/model.safetensors").exists()


def test_another_runs_folder_is_refused_untouched(train, train_here, copied_run, tmp_path):
    before = contents(copied_run)
    other = make_shards(tmp_path / "other", scene_captions(20), seed=1)
    train_here(copied_run, "--train.seed", 1).refused("train.seed = 0, not 1")
    train(copied_run, "--train.steps", 2).refused("already at step 6")
    train(copied_run, data=other).refused("other data", "data.shards")
    train_here(copied_run / "model").refused("not empty")
    assert contents(copied_run) == before


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--optimizer.learning_rate=0.02", "optimizer.learning_rate = 0.01, not 0.02"),
        ("--train.batch_size=8", "train.batch_size = 7, not 8"),
        ("--deepspeed.communication_data_type=bf16", "deepspeed.communication_data_type = None, not bf16"),
        ("--branch_from=/elsewhere", "branch_from = None, not /elsewhere"),
    ],
)
def test_a_setting_that_would_alter_the_curve_is_named(train_here, copied_run, flag, message):
    train_here(copied_run, flag).refused(message)


def test_an_edited_config_is_held_to_the_checkpoints(vil_pretrain, copied_run):
    config = copied_run / "config.yaml"
    assert yaml.safe_load(config.read_text())["task"] == "pretraining"
    config.write_text(config.read_text().replace("batch_size: 7", "batch_size: 32"))
    vil_pretrain("train", "--recipe", config, "--out", copied_run).refused("train.batch_size = 7, not 32")


def test_a_key_that_an_earlier_release_lacked_must_be_at_its_default(recipe, shards, copied_run):
    last = copied_run / "checkpoints/step-00000006"
    settings, state = yaml.safe_load((last / "recipe.yaml").read_text()), read_state(last)
    del settings["task"], settings["objectives"]["node_rate"]
    (last / "recipe.yaml").write_text(yaml.safe_dump(settings))
    (last / "state.json").unlink()
    write_state(last, state)
    flags = ["--recipe", recipe, "--data.shards", shards, "--out", copied_run]
    assert Run(read_recipe(PRETRAINING, flags)).checkpoint == last
    with pytest.raises(InputError, match=r"objectives\.node_rate = None, not 0\.2"):
        Run(read_recipe(PRETRAINING, [*flags, "--objectives.node_rate", 0.2]))


def test_the_start_model_may_move_but_not_be_another(train, train_here, pretrained, tmp_path):
    run, model = tmp_path / "run", shutil.copytree(pretrained / "model", tmp_path / "model")
    assert train(run, "--init", model, "--train.steps", 1).status == 0
    moved = model.rename(tmp_path / "moved")
    assert "resuming" in train(run, "--init", moved, "--train.steps", 2).err
    shutil.rmtree(moved)
    run = run.rename(tmp_path / "moved-run")
    assert "resuming" in train(run, "--init", tmp_path / "nowhere", "--train.steps", 3).err
    train_here(run, "--init", pretrained / "checkpoints/step-00000003").refused(f"init = {moved}, not")
    train_here(run).refused("init", "not None")


def test_a_damaged_sample_met_by_a_worker_ends_the_run_with_one_line(train, shards, tmp_path):
    damaged = shutil.copytree(shards.folders[0], tmp_path / "damaged")
    tar = damaged / "shard-00000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"circle", b"cirque"))
    train(tmp_path / "run", "--train.workers", 1, data=damaged).refused(f"{tar}: image ", "is damaged")


def test_shards_that_do_not_fit_are_refused(train_here, vil_pretrain, pretrained, tmp_path):
    other = make_shards(tmp_path / "other", scene_captions(3), identity="other")
    train_here(tmp_path / "run", data=make_shards(tmp_path / "mute", [[]])).refused("no captions")
    train_here(tmp_path / "run", "--init", pretrained / "model", data=other).refused("'random'", "'other'")
    evaluate = ["evaluate", pretrained / "model", "--shards", other]
    vil_pretrain(*evaluate).refused("--allow_other_extractor")
    assert vil_pretrain(*evaluate, "--allow_other_extractor").status == 0
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_exported_model_loads_without_deepspeed_or_transformers(pretrained):
    script = (
        "import sys; from pretrain import PretrainingModel; PretrainingModel.from_pretrained(sys.argv[1]);"
        "print({'deepspeed', 'transformers'} & sys.modules.keys())"
    )
    assert run_process(sys.executable, "-c", script, pretrained / "model").out == "set()\n"


def test_the_noam_schedule():
    schedule = Schedule(OptimizerConfig(learning_rate=1e-4, warmup_steps=100), steps_per_epoch=50)
    assert [schedule(step) for step in (1, 50, 100, 400)] == pytest.approx([1e-6, 5e-5, 1e-4, 5e-5])


def test_the_rate_drops_after_whole_epochs():
    config = OptimizerConfig(learning_rate=1, schedule="constant", warmup_steps=1, decay_epochs=[6, 9])
    schedule = Schedule(config, steps_per_epoch=10)
    assert [schedule(step) for step in (60, 61, 90, 91)] == pytest.approx([1, 0.1, 0.1, 0.01])
