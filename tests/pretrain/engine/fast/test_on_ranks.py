"""The fast paths on real CPU ranks, held to one plain torch process."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pretrain.engine.run.checkpoints import checkpoint_of, read_state
from pretrain.engine.run.status import read_status
from tests.pretrain.engine.helpers import PATHS, log_of, paths_of
from tests.pretrain.engine.plain import plain_run
from tests.support import losses_of, metrics_of, run_on_ranks, write_json

FAST = [f"--train.{key}=always" for key in PATHS]
# The kernel takes heads of 64, and runs here in Triton's interpreter.
WIDE = ["--model.visual_width=64", "--model.visual_heads=1", "--model.co_width=64", "--model.co_heads=1"]
WIDE += ["--model.init_scale=fan_in", "--train.steps=2"]
KERNEL = [*WIDE, "--train.attention_kernel=always", "--train.cuda_graph=never"]
STAGES = [0, 1, 2]
COMPILER_FAULTS = {"compiler": "no C compiler", "backend": "is wrong, by"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def common(recipe, shards):
    return [f"--recipe={recipe}", f"--data.shards={shards}", "--objectives.weights.region=0.5"]


@pytest.fixture(scope="module")
def reference(common, tmp_path_factory):
    return plain_run([*common, f"--out={tmp_path_factory.mktemp('plain')}"])


@pytest.fixture(scope="module")
def runs(common, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def case(name, *flags, stage=1, **more):
        return {"flags": [*common, f"--out={folder / name}", f"--train.zero_stage={stage}", *flags], **more}

    half, bf16, fp16 = "--train.steps=3", "--train.precision=bf16", "--train.precision=fp16"
    cases = [
        made
        for stage in STAGES
        for made in [
            # Seven samples in four slices of 2, 2, 2 and 1.
            case(f"accumulated-{stage}", *FAST, "--train.micro_batch_size=2", stage=stage),
            case(f"there-and-back-{stage}", *FAST, "--train.steps=2", stage=stage),
            case(f"there-and-back-{stage}", "--train.steps=4", stage=3 - stage),
            case(f"there-and-back-{stage}", *FAST, stage=stage),
        ]
    ]
    cases += [
        case("idle-rank", *FAST, "--train.micro_batch_size=1", "--train.workers=1"),
        case(
            "validated",
            *FAST,
            f"--data.validation_shards={shards}",
            "--data.allow_overlap=true",
            "--train.validate_every=3",
        ),
        case("compiled", *FAST, "--train.compile=always", "--train.activation_checkpointing=true"),
        case("apex", *FAST, "--train.apex_adam=true"),
        case("adamax", *FAST, "--optimizer.name=adamax"),
        case("offloaded", *FAST, "--train.offload_optimizer=true"),
        case("kernel", *FAST, *KERNEL),
        case("bf16-0", *FAST, bf16, stage=0),
        case("dropout", *FAST, bf16, "--model.dropout=0.2"),
        case("dropout-resumed", *FAST, bf16, "--model.dropout=0.2", half),
        case("dropout-resumed", *FAST, bf16, "--model.dropout=0.2"),
        case("fp16", *FAST, fp16, "--train.steps=12", "--train.max_skipped_steps=1"),
        case("fp16", *FAST, fp16, "--train.steps=16"),
        # The two steps overflow at scales a factor of two apart, so their curves are compared below both.
        case("fp16-low", *FAST, fp16, "--deepspeed.fp16.initial_scale_power=8"),
        case("fp16-hooked", fp16, "--deepspeed.fp16.initial_scale_power=8"),
        case("nan", *FAST, "--train.checkpoint_every=1", "--train.keep_checkpoints=6", nan_steps=[3]),
        case("diverged", *FAST, "--train.log_every=99", "--train.max_skipped_steps=2", nan_steps=[2, 3]),
        case("ends-skipped", *FAST, nan_steps=[5, 6]),
        case("ends-skipped", *FAST),
        *(case(f"broken-{key}", *FAST, fault=key) for key in PATHS),
        case("broken-attention_kernel", *FAST, *KERNEL, fault="attention_kernel"),
        case("broken-seed", *KERNEL, "--model.dropout=0.1", "--train.steps=1", fault="backward_seed"),
        *(case(f"broken-{fault}", *FAST, "--train.compile=gpu", fault=fault) for fault in COMPILER_FAULTS),
        case("insists", "--train.compile=always", fault="compiler"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        run_on_ranks(2, Path(__file__).with_name("cases.py"), write_json(folder / "cases.json", cases))
    return folder


def assert_curve(run, reference):
    curve = [(record["loss"], record["gradient_norm"]) for record in metrics_of(run)]
    np.testing.assert_allclose(curve, reference, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}-{stage}" for name in ("accumulated", "there-and-back") for stage in STAGES),
        *("idle-rank", "validated", "compiled", "apex"),
    ],
)
def test_the_fast_paths_draw_the_plain_curve(runs, reference, name):
    assert paths_of(runs / name) == set(PATHS)
    assert_curve(runs / name, reference)


def test_an_optimizer_without_a_fused_kernel(runs, common, tmp_path):
    assert paths_of(runs / "adamax") == set(PATHS)
    assert_curve(runs / "adamax", plain_run([*common, "--optimizer.name=adamax", f"--out={tmp_path}"]))


def test_offload_keeps_deepspeeds_step_and_says_so(runs, reference):
    assert paths_of(runs / "offloaded") == {"padded_heads", "filler"}
    assert "no flat parameters" in log_of(runs / "offloaded")
    assert_curve(runs / "offloaded", reference)


def test_the_kernel_draws_the_plain_curve_and_a_wrong_one_is_dropped(runs, common, tmp_path):
    reference = plain_run([*common, *WIDE, f"--out={tmp_path}"], steps=2)
    for name, paths in [("kernel", {*PATHS, "attention_kernel"}), ("broken-attention_kernel", set(PATHS))]:
        assert paths_of(runs / name) == paths - {"cuda_graph"}
        assert_curve(runs / name, reference)


@pytest.mark.parametrize(
    ("key", "cause", "lost_with_it"),
    [
        ("padded_heads", "no kernel", []),
        ("flat_parameters", "the gradient of", ["cuda_graph"]),
        ("filler", "the loss", ["cuda_graph"]),
        ("cuda_graph", "is wrong, by", []),
    ],
)
def test_a_path_that_is_broken_on_one_rank_is_dropped_by_all(runs, reference, key, cause, lost_with_it):
    run = runs / f"broken-{key}"
    assert paths_of(run) == set(PATHS) - {key, *lost_with_it}
    assert_one_warning(run, key, cause)
    assert_curve(run, reference)


def assert_one_warning(run, key, cause):
    for rank in (0, 1):
        (warning,) = (line for line in log_of(run, rank).splitlines() if "self-check" in line)
        assert warning.startswith(f"train.{key} ") and "on rank 1, " in warning and cause in warning


@pytest.mark.parametrize(("fault", "cause"), COMPILER_FAULTS.items())
def test_a_compiler_that_is_broken_on_one_rank_is_dropped_by_all(runs, reference, fault, cause):
    run = runs / f"broken-{fault}"
    assert paths_of(run) == set(PATHS) and ", compiled" not in log_of(run)
    assert ", compiled" in log_of(runs / "compiled")
    assert_one_warning(run, "compile", cause)
    assert_curve(run, reference)


def test_a_run_that_insists_on_a_broken_compiler_is_refused(runs):
    assert_one_warning(runs / "insists", "compile", "is `always`")
    assert not (runs / "insists/model").exists()


def test_a_backward_kernel_with_another_dropout_seed_is_dropped(runs):
    assert_one_warning(runs / "broken-seed", "attention_kernel", "gradient of queries with dropout")
    assert read_status(runs / "broken-seed").state == "finished"


def test_a_log_line_that_is_written_a_step_later_is_that_of_its_own_step(runs):
    assert [record["step"] for record in metrics_of(runs / "validated") if "mfu" in record] == [2, 3, 4, 6]


def test_validation_sees_the_updated_weights(runs):
    first, last = (record for record in metrics_of(runs / "validated") if "validation_loss" in record)
    assert last["validation_token_loss"] < first["validation_token_loss"]


def test_autocast_stays_near_fp32(runs, reference):
    assert paths_of(runs / "bf16-0") == set(PATHS)
    np.testing.assert_allclose(losses_of(runs / "bf16-0"), reference[:, 0], rtol=5e-3)


def test_a_resume_repeats_dropout_and_keeps_the_fp32_masters(runs, reference):
    unbroken, resumed = runs / "dropout", runs / "dropout-resumed"
    assert paths_of(resumed) == set(PATHS)
    assert losses_of(resumed) == losses_of(unbroken) != pytest.approx(reference[:, 0], abs=1e-3)
    weights = [load_file(run / "model/model.safetensors") for run in (unbroken, resumed)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert any(not tensor.equal(tensor.bfloat16().float()) for tensor in weights[0].values())


def test_fp16_lowers_its_scale_until_a_step_passes_and_keeps_it_on_a_resume(runs):
    run = runs / "fp16"
    skipped = [line["step"] for line in metrics_of(run) if line.get("skipped")]
    assert paths_of(run) == set(PATHS) and skipped[0] == 1 and skipped[-1] < 12
    assert read_state(checkpoint_of(run, 16)).loss_scale.scale == 2 ** (17 - len(skipped))  # one is forgiven


def test_fp16_draws_the_curve_of_deepspeeds_step(runs):
    flat, hooked = runs / "fp16-low", runs / "fp16-hooked"
    assert paths_of(flat) == set(PATHS) and not any(line.get("skipped") for line in metrics_of(flat))
    np.testing.assert_allclose(losses_of(flat), losses_of(hooked), rtol=5e-3)


def test_a_nan_on_one_rank_skips_the_step_on_all(runs):
    run = runs / "nan"
    assert [record["step"] for record in metrics_of(run) if "skipped" in record] == [3]
    for name in ("model", "optimizer.exp_avg_sq"):
        before, after = (load_file(checkpoint_of(run, step) / f"{name}.safetensors") for step in (2, 3))
        torch.testing.assert_close(before, after, atol=0, rtol=0)
    assert read_state(checkpoint_of(run, 6)).optimizer_counters == {"step": 5}
    assert read_state(checkpoint_of(run, 6)).progress.updates == 5


def test_a_run_that_diverges_between_log_lines_is_stopped_at_the_right_step(runs):
    assert "step 3: the loss or the gradient was not finite in 2 steps" in log_of(runs / "diverged", 1)
    assert len(metrics_of(runs / "diverged")) == 3 and read_status(runs / "diverged").state == "diverged"


def test_a_run_that_skipped_its_last_steps_exports_nothing_even_when_run_again(runs):
    run = runs / "ends-skipped"
    assert "not finite from step 5 to the last" in log_of(run)
    assert read_status(run).state == "diverged" and not (run / "model").exists()
