import json
import sys

from tests.support import run_process


def test_the_step_benchmark_runs_without_a_network(recipe, tmp_path):
    arguments = ["--recipe", recipe, "--batch_size", 4, "--steps", 2, "--json"]
    done = run_process(
        sys.executable, "-m", "benchmarks.step", *arguments, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path)
    )
    result = json.loads(done.out)
    assert {"speedup_over_padded", "packed_seconds", "padded_seconds"} <= result.keys()
    assert (result["batch_size"], result["steps"]) == (4, 2)
