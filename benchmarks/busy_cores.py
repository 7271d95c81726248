"""Time `vil-pretrain train` on idle cores, and beside as many busy processes as there are cores.

Two runs take turns: one as shipped, and one whose OpenMP threads spin as they do by libgomp's own default.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.support import corpus
from benchmarks.support.fixtures import metrics_of
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.environment import OPENMP_WAIT_SETTINGS, Launch

LIBGOMP_SPINS = 300_000


def start(processes: ExitStack, *arguments: object, **variables: str) -> subprocess.Popen:
    inherited = os.environ.keys() - {"OMP_NUM_THREADS", *OPENMP_WAIT_SETTINGS}
    environment = {name: os.environ[name] for name in inherited} | variables
    command = [sys.executable, *map(str, arguments)]
    process = processes.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
    processes.callback(process.kill)
    return process


def rates_of_a_turn(process: subprocess.Popen, run: Path, steps: int) -> list[float]:
    """Let a suspended run take `steps` whole steps, and return the samples per second of each."""

    def logged() -> list[dict[str, float]]:
        return metrics_of(run) if (run / "metrics.jsonl").exists() else []

    first = len(logged()) + 2  # these two may include the pause
    process.send_signal(signal.SIGCONT)
    while len(records := logged()) < first + steps:
        if process.poll() is not None:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        time.sleep(0.2)
    process.send_signal(signal.SIGSTOP)
    return [record["samples_per_second"] for record in records[first:]]


def measure(folder: Path, recipe: str, turns: int, spins: int) -> dict[str, float]:
    flags = corpus.training_flags(
        recipe, corpus.random_shards(folder / "shards", 256, 10, 36), folder / "text"
    )
    flags += ["--train.steps=100000", "--train.log_every=1"]
    with ExitStack() as processes:
        runs = {}
        for name, variables in {"shipped": {}, "spinning": {"GOMP_SPINCOUNT": str(spins)}}.items():
            command = ["-m", "pretrain", "train", *flags, f"--out={folder / name}"]
            runs[name] = start(processes, *command, DS_ACCELERATOR="cpu", **variables)

        def median_rates(turns: int, steps: int) -> dict[str, float]:
            rates: dict[str, list[float]] = {name: [] for name in runs}
            for name in turns * [*runs]:
                rates[name] += rates_of_a_turn(runs[name], folder / name, steps)
            return {name: statistics.median(values) for name, values in rates.items()}

        median_rates(1, steps=8)  # the start-up
        idle = median_rates(turns, steps=8)
        for _ in range(cores := Launch().cores()):
            start(processes, "-c", "while True: pass")
        busy = median_rates(1, steps=3)
    return {
        "cores": cores,
        **{f"{name}_idle_samples_per_second": round(idle[name], 1) for name in runs},
        **{f"{name}_busy_against_idle": round(busy[name] / idle[name], 3) for name in runs},
        "shipped_against_spinning_when_idle": round(idle["shipped"] / idle["spinning"], 3),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.busy_cores", __doc__)
    parser.add_argument("--recipe", default="tiny")
    parser.add_argument("--turns", type=positive_int, default=3, help="of each run, on the idle cores")
    parser.add_argument("--spins", type=positive_int, default=LIBGOMP_SPINS, help="of the run that spins")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_result(measure(Path(folder), options.recipe, options.turns, options.spins), options.json)


if __name__ == "__main__":
    main()
