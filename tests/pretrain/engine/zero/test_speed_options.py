"""The profiler, the compiler and apex, as a user asks for them."""

import gzip
import json
import sys
from importlib.util import find_spec

import pytest
import torch

from pretrain.engine.zero.layers import fuse_layer_norms
from tests.pretrain.engine import helpers
from tests.pretrain.engine.zero import like_apex
from tests.support import losses_of, needs_gpu, run_process

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("steps", [2, 30])
def test_profile_writes_a_trace_of_the_model_and_the_optimizer(train, pretrained, tmp_path, steps):
    done = train(tmp_path, "--profile", "--train.steps", steps)
    assert done.status == 0 and "trace.json.gz" in done.err
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    names = [event.get("name", "") for event in events]
    assert "aten::addmm" in names
    assert sum(name.startswith("Optimizer.step") for name in names) == min(3, steps)
    assert losses_of(tmp_path)[:6] == losses_of(pretrained)[:steps]


@pytest.mark.skipif(bool(find_spec("amp_C")), reason="apex is installed")
@pytest.mark.parametrize("key", ["apex_adam", "apex_layer_norm"])
def test_a_missing_apex_is_explained(train_here, tmp_path, key):
    train_here(tmp_path / "run", f"--train.{key}=true").refused(
        key, "github.com/NVIDIA/apex", "APEX_CUDA_EXT=1"
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--train.apex_adam=true", "--optimizer.name=adamax"], "adamax"),
        (["--train.apex_adam=true", "--train.offload_optimizer=true"], "offload_optimizer"),
        (["--train.compile=always", "--train.zero_stage=3"], "zero_stage 3"),
        (["--train.compile=true"], "'gpu'"),
    ],
)
def test_options_that_exclude_each_other(train_here, tmp_path, flags, cause):
    train_here(tmp_path / "run", *flags).refused(cause)


def test_fused_norms_take_over_the_parameters(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.normalization", like_apex)
    module = torch.nn.Sequential(torch.nn.Sequential(torch.nn.LayerNorm(3, eps=0.5)))
    before = dict(module.named_parameters())
    fuse_layer_norms(module)
    assert (type(module[0][0]), module[0][0].eps) == (like_apex.FusedLayerNorm, 0.5)
    assert all(before[name] is parameter for name, parameter in module.named_parameters())


def test_without_a_c_compiler_a_run_that_insists_is_refused(start, tmp_path):
    job = start(tmp_path, "--train.compile=always", prepare=helpers.lose_the_c_compiler)
    assert job.wait() == [2] and "train.compile is `always`" in job.err() and "C++ compiler" in job.err()


@needs_gpu
@pytest.mark.parametrize(
    "flags",
    [
        ["--train.compile=always"],
        ["--train.compile=always", "--train.precision=bf16"],
        ["--train.apex_adam=true", "--train.apex_layer_norm=true"],
    ],
    ids=["compiled", "compiled-bf16", "apex"],
)
def test_on_a_gpu_every_fast_path_draws_the_eager_curve(recipe, shards, pretrained, tmp_path, flags):
    if "apex" in flags[0]:
        pytest.importorskip("amp_C", reason="needs NVIDIA's apex")
    common = ["--recipe", recipe, "--data.shards", shards, "--out", tmp_path, "--train.micro_batch_size=4"]
    run_process("vil-pretrain", "train", *common, *flags, DS_ACCELERATOR="cuda")
    assert losses_of(tmp_path) == pytest.approx(losses_of(pretrained), rel=5e-3)
