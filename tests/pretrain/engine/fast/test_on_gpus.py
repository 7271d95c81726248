"""Training on real GPUs, with the heads and the dropout of `base`, held to one plain process on the CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

from pretrain.common.environment import reserved_port
from tests.pretrain.engine.helpers import PATHS, log_of, paths_of
from tests.pretrain.engine.plain import plain_run
from tests.support import ROOT, losses_of, metrics_of, needs_gpu, run_process, write_json

pytestmark = needs_gpu

ALL_PATHS = {*PATHS, "attention_kernel"}
# Heads of 64 and 128, and weights so large that attention matters.
MODEL = {"text_width": 128, "text_heads": 2, "visual_width": 128, "visual_heads": 1, "co_width": 128}
MODEL |= {"co_heads": 1, "text_init": "none", "init_scale": "fan_in"}
KERNEL, BF16, DROPOUT = "--train.attention_kernel=always", "--train.precision=bf16", "--model.dropout=0.1"
PLAIN = [f"--train.{key}=never" for key in sorted(ALL_PATHS)]
CASES = [
    ("fp32", []),
    ("bf16", [BF16, KERNEL, "--train.compile=always"]),
    ("accumulated", [BF16, KERNEL, "--train.micro_batch_size=4", "--train.zero_stage=2"]),
    ("without-kernel", [BF16, "--train.attention_kernel=never"]),
    ("plain", [BF16, *PLAIN]),
    ("stage-3", [BF16, KERNEL, "--train.zero_stage=3"]),
    ("plain-dropout", [BF16, *PLAIN, DROPOUT]),
    ("dropout", [BF16, KERNEL, DROPOUT]),
    ("as-shipped", [BF16, KERNEL, DROPOUT, "--train.compile=always"]),
    ("timed", [BF16, "--train.compile=gpu"]),
    ("fp16", ["--train.precision=fp16", KERNEL, "--train.steps=20"]),
    ("resumed", [BF16, KERNEL, DROPOUT, "--train.steps=3"]),
    ("resumed", [BF16, KERNEL, DROPOUT]),
]


@pytest.fixture(scope="module")
def common(recipe, shards):
    flags = [f"--recipe={recipe}", f"--data.shards={shards}", "--train.batch_size=16", "--train.workers=2"]
    return [*flags, "--optimizer.learning_rate=3e-4", *(f"--model.{key}={MODEL[key]}" for key in MODEL)]


@pytest.fixture(scope="module")
def reference(common, tmp_path_factory):
    return plain_run([*common, f"--out={tmp_path_factory.mktemp('plain')}"])


@pytest.fixture(scope="module", params=[1, 2], ids=["one-gpu", "two-gpus"])
def runs(request, common, tmp_path_factory):
    if torch.cuda.device_count() < request.param or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip(f"needs {request.param} GPUs of sm_80 or later")
    folder = tmp_path_factory.mktemp("runs")
    cases = [{"flags": [*common, f"--out={folder / name}", *flags]} for name, flags in CASES]
    script, listed = Path(__file__).with_name("cases.py"), write_json(folder / "cases.json", cases)
    with reserved_port() as port:
        # Not `deepspeed`, which ignores CUDA_VISIBLE_DEVICES when it is given a number of GPUs.
        launcher = ["torchrun", "--nproc-per-node", request.param, "--master-port", port]
        run_process(*launcher, script, listed, DS_ACCELERATOR="cuda", PYTHONPATH=str(ROOT))
    return folder


@pytest.mark.parametrize(
    ("name", "paths", "tolerance"),
    [
        ("fp32", set(PATHS), 1e-4),
        ("bf16", ALL_PATHS, 5e-3),
        ("accumulated", ALL_PATHS, 5e-3),
        ("without-kernel", set(PATHS), 5e-3),
        ("plain", {"none"}, 5e-3),
        ("stage-3", {"padded_heads", "attention_kernel"}, 5e-3),
    ],
)
def test_each_path_passes_its_self_check_and_draws_the_cpus_curve(runs, reference, name, paths, tolerance):
    assert paths_of(runs / name) == paths, log_of(runs / name)
    losses, norms = np.array([(step["loss"], step["gradient_norm"]) for step in metrics_of(runs / name)]).T
    np.testing.assert_allclose(losses, reference[:, 0], rtol=tolerance)
    np.testing.assert_allclose(norms, reference[:, 1], rtol=10 * tolerance)


@pytest.mark.parametrize("name", ["plain-dropout", "dropout", "as-shipped"])
def test_dropout_moves_the_curve_a_little(runs, reference, name):
    assert losses_of(runs / name) != pytest.approx(losses_of(runs / "plain"), rel=3e-3)
    assert losses_of(runs / name) == pytest.approx(reference[:, 0], rel=0.05)


@pytest.mark.parametrize("name", ["as-shipped", "timed", "fp16"])
def test_no_self_check_fails_with_the_compiler_or_in_fp16(runs, name):
    assert "self-check" not in log_of(runs / name) and paths_of(runs / name) >= set(PATHS)
    assert (", compiled" in log_of(runs / name)) == (name != "fp16")


def test_a_resume_repeats_dropout_under_replay(runs):
    """Not bit for bit: a GPU adds the embeddings' gradients in any order."""
    assert paths_of(runs / "resumed") == paths_of(runs / "dropout") == ALL_PATHS
    assert losses_of(runs / "resumed") == pytest.approx(losses_of(runs / "dropout"), rel=2e-3)
