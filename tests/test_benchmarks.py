import itertools
import json
import re
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import bulk, loader
from benchmarks.support.useful_flops import useful_flops
from pretrain.model.config import ModelConfig
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.shards.reader import Shards
from tests.support import MICRO_MODEL, run_process


def benchmark(name, *arguments, **environment):
    return json.loads(
        run_process(sys.executable, "-m", f"benchmarks.{name}", *arguments, "--json", **environment).out
    )


@pytest.mark.slow
def test_the_step_benchmark_runs_without_a_network(recipe, tmp_path):
    arguments = ["--recipe", recipe, "--batch_size", 2, "--steps", 2, "--compile", "always"]
    result = benchmark(
        "step", *arguments, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), TORCH_COMPILE_DISABLE="1"
    )
    assert {"speedup_over_padded", "share_of_matmul_peak"} <= result.keys()
    assert 0 < result["memory_share_of_padded"] < 1


@pytest.mark.slow
def test_the_gpu_benchmark_ends_with_a_summary(recipe, tmp_path):
    report, fast = tmp_path / "tests.xml", tmp_path / "fast.yaml"
    report.write_text(
        "<testsuite><testcase/><testcase><skipped/></testcase>"
        '<testcase classname="a" name="b"><error/></testcase></testsuite>'
    )
    fast.write_text(f"extends: {recipe}\ntrain: {{flat_parameters: always}}")
    flags = ["--recipe", fast, "--sweep", 2, "--steps", 1, "--test_report", report]
    done = run_process(sys.executable, "-m", "benchmarks.step", *flags)
    summary, row = done.out, r"fast (as shipped|plain), 2 pairs: \d+ pairs/s, MFU .* GiB"
    assert re.findall(row, done.err) == re.findall(row, summary) == ["as shipped", "plain"]
    assert f"torch {version('torch')}" in summary and "1 passed, 1 failed, 1 skipped\n  a::b" in summary
    assert summary.count("fast paths: flat_parameters") == summary.count("limits: flat_parameters 0.00") == 1


def test_the_loader_benchmark_reads_the_same_shards_on_both_sides(shards, monkeypatch):
    ours, stock = [], []

    def read(self, *arguments):
        pairs = usual_read(self, *arguments)
        ours.extend(regions.features.tobytes() for regions, _ in pairs)
        return pairs

    def noting(extension, decode):
        return usual_handler(
            extension, lambda content: stock.append(decode(content)["features"].tobytes()) or 1
        )

    usual_read, usual_handler = Shards.pairs_or_none, loader.webdataset.handle_extension
    monkeypatch.setattr(Shards, "pairs_or_none", read)
    monkeypatch.setattr(loader.webdataset, "handle_extension", noting)
    seconds = itertools.cycle([0.25, 1])  # the two sides take turns, ours first
    monkeypatch.setattr(loader, "cpu_seconds_of", lambda work: (work(), next(seconds))[1])
    result = loader.measure(shards, size=16, rounds=20)
    assert len(ours) == len(stock) + 30 * 16 == 51 * 16  # three more turns are built to compare a worker with
    assert set(ours) == set(stock) and len(set(ours)) == shards.image_count
    assert (result["pairs_per_cpu_second"], result["webdataset_pairs_per_cpu_second"]) == (64, 16)
    assert result["speedup_over_webdataset"] == 4


def test_useful_flops_are_those_of_each_pair_alone(shards, tokenizer):
    """Alone, a pair has no padding, so all that torch counts is useful."""
    model = PretrainingModel(ModelConfig(**MICRO_MODEL), tokenizer, shards.extractor)
    batches = PretrainingBatches(shards, tokenizer, model.config, ObjectivesConfig(), seed=0)
    batches.grid_step = 1
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for position in np.arange(6)[:, None]:
            batch = batches[position]
            sum(map(torch.sum, model(batch.text, batch.regions)[:3])).backward()
    assert useful_flops(model, batches[np.arange(6)]) == counter.get_total_flops()


def test_the_bulk_benchmark_scores_the_same_pairs_on_both_sides(recipe, tmp_path):
    figures = bulk.against_the_bare_pass(tmp_path, str(recipe), rows=10, rounds=1)
    assert figures["largest_difference_from_single_calls"] < 1e-4
    assert len((tmp_path / "100.csv").read_text().splitlines()) == 101
