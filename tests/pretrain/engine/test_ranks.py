"""Real DeepSpeed ranks, held to one plain torch process."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pretrain.engine.run.checkpoints import checkpoint_of, list_checkpoints, read_state
from pretrain.engine.run.status import read_status
from tests.pretrain.engine.plain import plain_run
from tests.support import losses_of, metrics_of, run_on_ranks, write_json

pytestmark = pytest.mark.slow

STAGES = [0, 1, 2, 3]
CASES = Path(__file__).with_name("rank_cases.py")


@pytest.fixture(scope="module")
def common(recipe, shards):
    return [f"--recipe={recipe}", f"--data.shards={shards}", "--objectives.weights.region=0.5"]


@pytest.fixture(scope="module")
def reference(common, tmp_path_factory):
    return plain_run([*common, f"--out={tmp_path_factory.mktemp('plain')}"])


@pytest.fixture(scope="module")
def runs(common, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def case(name, stage, *flags, nan_passes=(), infinite_passes=()):
        own = [f"--out={folder / f'{name}-{stage}'}", f"--train.zero_stage={stage}"]
        return {
            "flags": [*common, *own, *flags],
            "nan_passes": nan_passes,
            "infinite_passes": infinite_passes,
        }

    validated = [
        f"--data.validation_shards={shards}",
        "--data.allow_overlap=true",
        "--train.validate_every=4",
    ]
    apex = ["--train.apex_adam=true", "--train.apex_layer_norm=true"]
    first = [
        made
        for stage in STAGES
        for made in [
            case("whole", stage, *validated),
            # Seven samples in eight slices: one is empty, and many have no masked target.
            case("accumulated", stage, "--train.micro_batch_size=1", f"--train.workers={stage % 2}"),
            case("moved", stage, "--train.steps=3", f"--train.offload_optimizer={stage in (1, 3)}"),
            case("apex", stage, *apex, "--train.steps=2"),
            case("apex", stage, "--train.steps=4"),
            case("apex", stage, *apex),
            case("dropout", stage, "--model.dropout=0.2"),
            case("dropout-resumed", stage, "--model.dropout=0.2", "--train.steps=3"),
            case("dropout-resumed", stage, "--model.dropout=0.2", "--train.activation_checkpointing=true"),
            case("bf16", stage, "--train.precision=bf16"),
            case("bf16-resumed", stage, "--train.precision=bf16", "--train.steps=3"),
            case("bf16-resumed", stage, "--train.precision=bf16"),
            case("fp16", stage, "--train.precision=fp16", "--train.steps=12", "--train.max_skipped_steps=1"),
            case("fp16", stage, "--train.precision=fp16", "--train.steps=16"),
            case("nan-fp32", stage, "--train.checkpoint_every=1", "--train.steps=3", nan_passes=[3]),
            case("nan-infinite", stage, "--train.checkpoint_every=1", "--train.steps=3", infinite_passes=[3]),
            case(
                "nan-bf16",
                stage,
                "--train.checkpoint_every=1",
                "--train.steps=3",
                "--train.precision=bf16",
                nan_passes=[3],
            ),
        ]
    ]
    compiled = ["--train.compile=always", "--train.activation_checkpointing=true"]
    first.append(case("compiled", 1, *validated, *compiled))
    diverging = ["--train.max_skipped_steps=3", "--train.checkpoint_every=1"]
    first.append(case("diverged", 2, *diverging, "--train.steps=4", nan_passes=[3, 4]))
    first.append(case("diverged", 2, *diverging, nan_passes=[1]))
    for name, steps in [("diverged-fp16", 40), ("untrained-fp16", 3)]:
        first.append(
            case(name, 1, "--train.precision=fp16", f"--train.steps={steps}", nan_passes=list(range(41)))
        )
    first.append(
        case("ends-in-nan-fp16", 1, "--train.precision=fp16", "--train.steps=12", nan_passes=[11, 12])
    )
    run_on_ranks(2, CASES, write_json(folder / "first.json", first))

    for stage in STAGES:
        shutil.move(folder / f"moved-{stage}", folder / f"arrived-{(stage + 1) % 4}")
    second = [case("arrived", stage, f"--train.offload_optimizer={stage > 1}") for stage in STAGES]
    for stage in STAGES:  # a branch saves what it has loaded, before it takes a step
        origin = checkpoint_of(folder / f"bf16-resumed-{(stage + 1) % 4}", 3)
        second.append(case("bf16-moved", stage, "--train.precision=bf16", f"--branch_from={origin}"))
    run_on_ranks(3, CASES, write_json(folder / "second.json", second))
    return folder


@pytest.mark.parametrize(
    ("name", "stage"), [*product(["whole", "accumulated", "arrived", "apex"], STAGES), ("compiled", 1)]
)
def test_every_layout_draws_the_plain_curve(runs, reference, name, stage):
    records = metrics_of(runs / f"{name}-{stage}")
    assert [record["step"] for record in records] == [1, 2, 3, 4, 5, 6]
    np.testing.assert_allclose(
        [(record["loss"], record["gradient_norm"]) for record in records], reference, atol=2e-4
    )


@pytest.mark.parametrize(("stage", "step"), [(0, "PPPPx+"), (1, "PPPPx+"), (2, "(Px+){4}")])
def test_only_stage_2_exchanges_gradients_inside_accumulation(runs, stage, step):
    assert re.fullmatch(f"({step}){{6}}", (runs / f"accumulated-{stage}/events-0.txt").read_text())


def test_validation_counts_each_pair_once_at_every_stage(runs, shards, vil_pretrain):
    alone = json.loads(vil_pretrain("evaluate", runs / "whole-0/model", "--shards", shards, "--json").out)
    for stage in STAGES:
        records = metrics_of(runs / f"whole-{stage}")
        assert [record["step"] for record in records if "validation_loss" in record] == [4, 6]
        for name in ("token_loss", "region_loss", "matching_loss"):
            assert records[-1][f"validation_{name}"] == pytest.approx(alone[name], abs=1e-3)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["dropout", "bf16"])
def test_a_resume_in_the_same_layout_is_exact(runs, reference, name, stage):
    """With dropout it also turns activation checkpointing on, which must draw the same masks twice."""
    unbroken, resumed = runs / f"{name}-{stage}", runs / f"{name}-resumed-{stage}"
    assert losses_of(resumed) == losses_of(unbroken)
    assert losses_of(resumed) != pytest.approx(reference[:, 0], abs=1e-4)
    weights = [load_file(run / "model/model.safetensors") for run in (unbroken, resumed)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_in_bf16_masters_and_optimizer_state_survive_another_layout_exactly(runs, stage):
    before = checkpoint_of(runs / f"bf16-resumed-{(stage + 1) % 4}", 3)
    after = checkpoint_of(runs / f"bf16-moved-{stage}", 3)
    for name in ("model", "optimizer.exp_avg", "optimizer.exp_avg_sq"):
        saved, reloaded = (load_file(path / f"{name}.safetensors") for path in (before, after))
        torch.testing.assert_close(saved, reloaded, atol=0, rtol=0)
        assert any(not tensor.equal(tensor.bfloat16().float()) for tensor in saved.values())
    assert read_state(after).optimizer_counters == {"step": 3}
    unbroken = losses_of(runs / f"bf16-{stage}")
    np.testing.assert_allclose(losses_of(runs / f"bf16-moved-{stage}"), unbroken[3:], rtol=5e-3)


def test_the_same_work_is_counted_at_every_stage_and_compiled(runs):
    last = [metrics_of(runs / name)[-1] for name in [*(f"whole-{stage}" for stage in STAGES), "compiled-1"]]
    per_sample = [record["tflops_per_rank"] / record["samples_per_second"] for record in last]
    assert per_sample[0] > 0 and per_sample == pytest.approx([per_sample[0]] * 5, rel=1e-4, abs=0)


@pytest.mark.parametrize("stage", STAGES)
def test_bf16_stays_near_fp32(runs, reference, stage):
    np.testing.assert_allclose(losses_of(runs / f"bf16-{stage}"), reference[:, 0], rtol=5e-3)


@pytest.mark.parametrize("stage", STAGES)
def test_fp16_finds_its_loss_scale_and_keeps_it_over_a_resume(runs, reference, stage):
    records = metrics_of(runs / f"fp16-{stage}")
    assert records[0]["skipped"] and records[0]["loss"] == pytest.approx(reference[0, 0], rel=1e-3)
    assert not records[12].get("skipped") and not (runs / f"fp16-{stage}/error-0.txt").exists()
    first_attempt = (runs / f"fp16-{stage}/log-0.txt").read_text().partition("/16 ")[0]
    assert first_attempt.count("skipped while fp16 finds its loss scale") == 1
    assert "not finite" not in first_attempt
    last_overflow = max(record["step"] for record in records if "skipped" in record)
    scaling = read_state(checkpoint_of(runs / f"fp16-{stage}", 16)).loss_scale
    assert scaling.steps_since_overflow == 16 - last_overflow
    assert 0.2 < records[12]["gradient_norm"] / reference[:, 1].mean() < 5
    assert records[-1]["token_loss"] < records[0]["token_loss"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", ["fp32", "bf16", "infinite"])
def test_a_nan_on_one_rank_skips_the_step_on_all(runs, kind, stage):
    run = runs / f"nan-{kind}-{stage}"
    assert [(record["loss"] is None, "skipped" in record) for record in metrics_of(run)][1:] == [
        (False, False),
        (True, True),
    ]
    before, after = (load_file(run / f"checkpoints/step-0000000{step}/model.safetensors") for step in (2, 3))
    torch.testing.assert_close(before, after, atol=0, rtol=0)


def test_too_many_skipped_steps_stop_every_rank_and_keep_the_last_sound_checkpoints(runs):
    """The count goes on over a resume."""
    run = runs / "diverged-2"
    assert all("3 steps in a row" in (run / f"error-{rank}.txt").read_text() for rank in (0, 1))
    assert list_checkpoints(run) == [checkpoint_of(run, step) for step in (1, 2, 3, 4)]
    assert read_status(run).state == "diverged"


def test_a_nan_loss_is_not_taken_for_an_overflow_of_the_loss_scale(runs):
    assert "not finite from step 11 to the last" in (runs / "ends-in-nan-fp16-1/error-0.txt").read_text()
    assert not (runs / "ends-in-nan-fp16-1/model").exists()


@pytest.mark.parametrize("name", ["diverged-fp16-1", "untrained-fp16-1"])
def test_an_fp16_run_that_never_recovers_exports_nothing(runs, name):
    assert "steps in a row" in (runs / name / "error-0.txt").read_text()
    assert len(metrics_of(runs / name)) < 40 and not (runs / name / "model").exists()
