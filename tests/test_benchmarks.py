import json
import sys

from tests.support import run_process


def test_the_step_benchmark_runs_without_a_network(recipe, tmp_path):
    arguments = ["--recipe", recipe, "--batch_size", 4, "--steps", 2, "--json"]
    done = run_process(
        sys.executable, "-m", "benchmarks.step", *arguments, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path)
    )
    result = json.loads(done.out)
    spread = result["speedup_per_step"]
    assert 0 < spread["min"] <= result["speedup_over_padded"] <= spread["max"]
