"""The figures that tell how a run is doing, and those that a dry run tells beforehand."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pretrain.engine import dry_run
from pretrain.engine.run.folder import Run
from pretrain.engine.zero.flops import FlopCount
from pretrain.engine.zero.layers import recompute_in_backward, repeated_layers
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.shards.storage.cache import ShardCache
from pretrain.task import pretraining_task
from tests.pretrain.engine import helpers
from tests.pretrain.engine.helpers import contents
from tests.support import metrics_of


@pytest.fixture
def task(recipe, shards, tmp_path):
    flags = [f"--recipe={recipe}", f"--data.shards={shards}", f"--out={tmp_path}", "--model.text_init=none"]
    settings = read_recipe(PRETRAINING, flags)
    return pretraining_task(settings, Run(settings))


@pytest.fixture
def plan(train_here, tmp_path):
    def plan(*flags):
        done = train_here(tmp_path / "run", "--dry-run", "--model.text_init=none", *flags)
        assert done.status == 0, done.err
        return yaml.safe_load(done.out)

    return plan


def test_flops_are_those_that_torch_counts(task):
    batch = task.batches[np.arange(7)]
    with FlopCount() as ours:
        task.losses(task.module, batch)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as theirs:
        task.losses(task.module, batch)
    assert ours.forward == theirs.get_total_flops() > 0


@pytest.mark.parametrize(("kind", "gates"), [(nn.GRU, 3), (nn.LSTM, 4)])
def test_flops_of_recurrent_layers(kind, gates):
    with FlopCount() as padded:
        kind(5, 7)(torch.zeros(3, 2, 5))
    with FlopCount() as packed:
        kind(5, 7)(nn.utils.rnn.pack_sequence([torch.zeros(3, 5), torch.zeros(1, 5)]))
    assert (padded.forward, packed.forward) == (6 * 2 * gates * 7 * 12, 4 * 2 * gates * 7 * 12)


def test_checkpointed_layers_run_twice_and_give_the_same_gradient(task):
    def gradients():
        task.module.zero_grad()
        sum(term.loss for term in task.losses(task.module, task.batches[np.arange(7)]).values()).backward()
        return {name: parameter.grad for name, parameter in task.module.named_parameters()}

    plain, calls, layers = gradients(), [], list(repeated_layers(task.module))
    for layer in layers:
        recompute_in_backward(layer)
    task.module.backbone.text_layers[0].qkv.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(), plain, atol=0, rtol=0)
    assert (len(layers), len(calls)) == (3 + 2 + 2, 2)


@pytest.mark.slow
def test_job_logs_are_plain_lines_with_the_health_of_the_worst_rank(start, tmp_path):
    flags = ["--train.peak_tflops", 0.5, "--train.log_every", 3]
    job = start(tmp_path, *flags, ranks=2, prepare=helpers.slow_the_last_ranks_loader).finish()
    middle, last = (record for record in metrics_of(tmp_path) if "mfu" in record)
    assert last["mfu"] == pytest.approx(last["tflops_per_rank"] / 0.5, rel=1e-5) and last["mfu"] > 0
    assert middle["seconds_left"] == pytest.approx(21 / middle["samples_per_second"], rel=1e-5)
    assert last["data_wait"] * 21 / last["samples_per_second"] >= 2 * helpers.SLOW_READ_SECONDS
    assert last["peak_memory_gib"] > 0.05 and last["seconds_left"] == 0
    [line] = [line for line in job.err().splitlines() if line.startswith("step 3/6")]
    assert all(word in line for word in ("samples/s", "MFU", "data wait", "GiB", "left, ends"))
    assert "\r" not in job.err() and job.err(1) == ""


def test_wandb_goes_on_with_the_same_run_after_a_resume(train, tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    run = tmp_path / "run"
    for steps in (2, 6):
        done = train(run, "--train.wandb_project", "scenes", "--train.steps", steps, **offline)
        assert done.status == 0 and "going on without" not in done.err, done.err
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert [path.name for path in files] == [f"run-{(run / 'wandb-id.txt').read_text().strip()}.wandb"] * 2
    assert [helpers.steps_in_wandb_file(path) for path in files] == [[2], [4, 6]]


def test_a_missing_extra_is_named(train_here, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train_here(tmp_path, "--train.wandb_project", "scenes").refused("the wandb extra")


def test_a_dry_run_prints_the_recipe_and_the_arithmetic_and_writes_nothing(plan, tmp_path):
    planned = plan(
        "--gpus", 32, "--train.batch_size", 500, "--train.micro_batch_size", 6, "--train.precision=auto"
    )
    assert planned["recipe"]["train"]["batch_size"] == 500
    assert (planned["batch"]["accumulation"], planned["batch"]["largest_micro_batch"]) == (3, 6)
    assert (planned["run"]["precision"], planned["run"]["zero_stage"]) == ("bf16", 1)
    assert not (tmp_path / "run").exists()


def test_a_dry_run_gives_each_nodes_share_of_the_storage_and_the_hours(plan, shards, tmp_path):
    order = ["--data.lanes=4", "--data.block_pairs=1", "--data.window_pairs=8", "--data.cache", tmp_path]
    planned = plan("--gpus", 4, "--nodes", 4, "--train.batch_size", 16, *order)
    time, storage = planned["time"], planned["storage"]
    size, pairs = sum(shard.about.tar_bytes for shard in shards.sets[0]) / 1e9, shards.caption_count
    assert "estimate for 4 x H100" in time["basis"]
    assert time["hours"] == pytest.approx(6 * 16 / time["samples_per_second"] / 3600, rel=0.01)
    assert storage["gb_per_second"] == pytest.approx(time["samples_per_second"] * size / pairs, rel=0.02)
    assert storage["without_a_cache"]["requests_per_second"] == pytest.approx(
        2 * time["samples_per_second"], rel=0.02
    )
    assert storage["cache_per_node_gb"]["to_fetch_nothing_twice"] == pytest.approx(size / 4, rel=0.01)
    assert storage["cache_per_node_gb"]["needed"] == pytest.approx(size / 4 * 2 * 8 / pairs, rel=0.01)


def test_a_dry_run_counts_a_cache_on_the_runs_own_disk(plan, train_here, shards, tmp_path, monkeypatch):
    size, alone = sum(path.stat().st_size for path in shards.folders[0].glob("*.tar")), plan()["disk_gib"]
    room = SimpleNamespace(free=int(alone["needed"] * 2**30) + size // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    flags = ["--train.workers", 0, "--data.cache", tmp_path / "cache"]
    (folder := ShardCache(tmp_path / "cache", None).folder).mkdir(0o700, parents=True)
    (folder / "listed").symlink_to("just deleted by another job")
    assert alone["cache"] == 0 and not plan(*flags, "--data.cache_gb", 1e-9)["disk_gib"]["short"]
    short = train_here(tmp_path / "run", "--dry-run", "--model.text_init=none", *flags)
    assert short.status == 2 and "data.cache_gb" in short.err
    assert 0.5 * size < yaml.safe_load(short.out)["disk_gib"]["cache"] * 2**30 < 1.01 * size


def test_a_dry_run_prefers_the_speed_that_gpus_have_measured(train_here, copied_run):
    with (copied_run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "gpus": 8, "samples_per_second": 0.5}\n')
    time = yaml.safe_load(train_here(copied_run, "--dry-run", "--gpus", 8).out)["time"]
    assert (time["samples_per_second"], time["basis"]) == (0.5, "measured by this run on 8 GPUs")
    train_here(copied_run, "--dry-run", "--gpu_name", "abacus").refused("--gpu_name abacus")


def test_each_setting_that_saves_memory_shows_in_the_estimate(plan):
    def memory(*flags):
        return plan("--gpus", 8, *flags)["memory_per_gpu_gib"]

    usual, third = memory("--train.flat_parameters=never"), memory("--train.zero_stage", 3)
    assert third["weights"] == pytest.approx(usual["weights"] / 8, rel=0.01)
    assert third["gradients"] == pytest.approx(usual["gradients"] / 8, rel=0.01)
    frugal = memory("--train.offload_optimizer", "true", "--train.activation_checkpointing", "true")
    assert frugal["optimizer"] == 0 < usual["optimizer"]
    assert 0 < frugal["activations"] < usual["activations"] / 2


def test_the_flat_step_is_estimated_to_hold_whole_gradients_at_stage_2(plan):
    flat, hooked = (
        plan("--gpus", 8, "--train.zero_stage", 2, *flags)
        for flags in ([], ["--deepspeed.steps_per_print=9"])
    )
    assert flat["run"]["flat_parameters"] and not hooked["run"]["flat_parameters"]
    assert "cuda_graph" in flat["memory_per_gpu_gib"].keys() - hooked["memory_per_gpu_gib"].keys()
    for planned, copies in [(flat, 2), (hooked, 1 / 8)]:
        memory = planned["memory_per_gpu_gib"]
        assert memory["gradients"] == pytest.approx(copies * memory["weights"], rel=0.01)


def test_a_dry_run_refuses_what_the_run_would(train_here, copied_run, shards, tmp_path, monkeypatch):
    def dry(*flags, **options):
        return train_here(copied_run, "--dry-run", *flags, **options)

    before = contents(copied_run)
    assert yaml.safe_load(dry("--train.steps", 9).out)["run"]["first_step"] == 7
    dry("--train.seed", 1).refused("train.seed")
    dry("--deepspeed.steps_per_prnt=1", "--out", tmp_path / "new").refused("did you mean steps_per_print")
    dry("--deepspeed.zero_optimization.overlap=1", "--out", tmp_path / "new").refused("overlap")
    incomplete = shutil.copytree(shards.folders[0], tmp_path / "incomplete")
    (incomplete / "shard-00001.tar").unlink()
    dry(data=incomplete).refused("shard-00001.tar")

    def disk_usage(folder):
        return SimpleNamespace(free=1000 if folder == dry_run.SHARED_MEMORY else 10**12)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    assert dry("--train.workers", 0).status == 0
    short = dry()
    assert short.status == 2 and "/dev/shm: has " in short.err and "train.workers" in short.err
    assert contents(copied_run) == before
