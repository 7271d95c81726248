"""Time a training step of the packed model, of the padded reference and of a large product, in turns.

With --sweep, instead train at each batch size with the fast paths and without, and end with a summary.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from operator import truediv
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.support import corpus, sweep
from benchmarks.support.measuring import spread
from benchmarks.support.sides import MAX_REGIONS, Side, seconds_of
from benchmarks.support.useful_flops import useful_flops
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.engine.ranks import DTYPES, Ranks
from pretrain.engine.zero.setup import joined_ranks
from pretrain.objectives.batches import PretrainingBatches
from pretrain.recipes.schema import PretrainingRecipe

MIN_REGIONS, IMAGES = 10, 1024


@dataclass
class Turns:
    """The measurements of a comparison, with one entry for each batch."""

    seconds: dict[str, list[float]]
    flops: list[float]
    matmul_rates: list[float]

    def speedups(self, side: str) -> list[float]:
        return list(map(truediv, self.seconds["padded"], self.seconds[side]))

    def rates(self, side: str) -> list[float]:
        return list(map(truediv, self.flops, self.seconds[side]))

    def summary(self) -> dict[str, Any]:
        shares = spread(list(map(truediv, self.rates("packed"), self.matmul_rates)))
        return {
            **({"speedup_over_padded": spread(self.speedups("packed"))} if "padded" in self.seconds else {}),
            "share_of_matmul_peak": shares,
            "matmul_gflops": spread([rate / 1e9 for rate in self.matmul_rates]),
            **{f"{side}_seconds": spread(seconds) for side, seconds in self.seconds.items()},
        }


def take_turns(
    sides: dict[str, Side], batches: PretrainingBatches, size: int, warm_up: int, steps: int
) -> Turns:
    """Time every side on each batch, so that a machine's changes of pace fall on all of them alike."""
    first = next(iter(sides.values()))
    device, precision = first.device, first.engine.precision
    width = 8192 if device.type == "cuda" else 2048 if first.engine.parameter_count > 10**8 else 512
    matrix = torch.randn(width, width, device=device).to(DTYPES[precision])

    def matmul_seconds() -> float:
        return seconds_of(lambda: matrix @ matrix, device)

    turns = Turns({name: [] for name in sides}, [], [])
    for step in range(warm_up + steps):
        batch = batches[step * size + np.arange(size)]
        products, seconds = [matmul_seconds(), matmul_seconds()], {}
        for name, side in sides.items():
            seconds[name] = side.seconds(batch)
            products += [matmul_seconds(), matmul_seconds()] if side is first else []
        if step >= warm_up:
            turns.flops.append(useful_flops(first.model, batch))
            turns.matmul_rates.append(2 * width**3 / statistics.median(products))
            for name in sides:
                turns.seconds[name].append(seconds[name])
    return turns


def measure(recipe: PretrainingRecipe, steps: int, ranks: Ranks) -> dict[str, Any]:
    size, on_gpu = recipe.train.batch_size, ranks.device.type == "cuda"
    # A GPU's kernels and allocator need many steps to settle on the varying shapes.
    warm_up = 12 if on_gpu else 1
    shards, fixed_shards = (
        corpus.random_shards(recipe.out / str(fewest), min(IMAGES, size * 64), fewest, MAX_REGIONS)
        for fewest in (MIN_REGIONS, MAX_REGIONS)
    )

    def side(*, padded: bool = False, **settings: Any) -> Side:
        return Side(replace(recipe, train=replace(recipe.train, **settings)), shards, ranks, padded=padded)

    # A CUDA graph would hold one size of batch, from one corpus. The sweep times those.
    packed, padded = side(cuda_graph="never"), side(padded=True, **corpus.PLAIN)
    both, engine, varying = {"packed": packed, "padded": padded}, packed.engine, packed.engine.task.batches
    fixed = PretrainingBatches(fixed_shards, varying.tokenizer, varying.model, varying.objectives, seed=0)
    main_case = take_turns(both, varying, size, warm_up + 1, steps).summary()
    fixed_case = take_turns(both, fixed, size, warm_up if on_gpu else 0, steps).summary()
    larger_case = take_turns({"packed": packed}, varying, 4 * size, warm_up, -(-steps // 2)).summary()
    peaks = {name: side.peak_bytes(varying[np.arange(2 * size)]) for name, side in both.items()}
    return {
        "speedup_over_padded": main_case["speedup_over_padded"]["median"],
        "share_of_matmul_peak": main_case["share_of_matmul_peak"]["median"],
        "speedup_with_36_regions": fixed_case["speedup_over_padded"]["median"],
        "memory_share_of_padded": round(peaks["packed"] / peaks["padded"], 4),
        f"batch_{size}": main_case,
        f"batch_{size}_with_36_regions": fixed_case,
        f"batch_{4 * size}": larger_case,
        f"batch_{2 * size}_peak_gib": {name: round(peak / 2**30, 3) for name, peak in peaks.items()},
        "parameters": engine.parameter_count,
        "steps": steps,
        "precision": engine.precision,
        "zero_stage": engine.stage,
        "compiled": engine.compiled,
        "fast_paths": engine.fast.on,
        "device": torch.cuda.get_device_name() if on_gpu else f"cpu, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
    }


def report_sweep(options: argparse.Namespace) -> None:
    chosen = {"precision": options.precision, "compile": options.compile}
    flags = [f"--train.{key}={value}" for key, value in chosen.items() if value]
    summary = sweep.versions() + (sweep.outcome_of_tests(options.test_report) if options.test_report else [])
    summary += sweep.sweep(options.recipe, options.sweep, flags, options.steps or 50)
    if options.json:
        print_result({"summary": summary}, options.json)
    else:
        print("== Summary", *summary, sep="\n")
    if any("failed with status" in line for line in summary):
        sys.exit(1)


def main() -> None:
    parser = Parser("python -m benchmarks.step", __doc__)
    parser.add_argument("--recipe", default="base")
    parser.add_argument("--batch_size", type=positive_int, default=16, help="twice and four times it run too")
    parser.add_argument("--steps", type=positive_int, help="per timing: 7, on a GPU 20, in a sweep 50")
    parser.add_argument("--precision", help="by default fp32 on a CPU, and the best that a GPU has")
    parser.add_argument("--compile", help="by default as in the recipe")
    parser.add_argument("--threads", type=positive_int, default=1)
    parser.add_argument("--sweep", type=positive_int, nargs="+", metavar="PAIRS", help="batch sizes")
    parser.add_argument("--test_report", type=Path, help="pytest's --junitxml, for the sweep's summary")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.sweep:
        report_sweep(options)
        return

    with joined_ranks() as ranks, tempfile.TemporaryDirectory() as folder:
        torch.set_num_threads(options.threads)
        precision, steps = ("auto", 20) if ranks.device.type == "cuda" else ("fp32", 7)
        settings = {f"train.{key}": options.batch_size for key in ("batch_size", "micro_batch_size")}
        settings["train.precision"] = options.precision or precision
        settings |= {"train.compile": options.compile} if options.compile else {}
        recipe = corpus.recipe_with(options.recipe, Path(folder), settings)
        print_result(measure(recipe, options.steps or steps, ranks), options.json)


if __name__ == "__main__":
    main()
