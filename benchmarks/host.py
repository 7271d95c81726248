"""Count what a training step asks of the host, by running `vil-pretrain train` over the null GPU.

The null GPU computes nothing, so none of this is a GPU's speed. The first run compiles for several minutes.
"""

import logging
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import null_gpu
from benchmarks.support import corpus
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.engine.fast.capacities import PROBED_BATCHES, FilledBatches, fits
from pretrain.model.packing import GPU_GRID_STEP
from pretrain.objectives.batches import PretrainingBatches
from pretrain.shards.reader import Shards

log = logging.getLogger("pretrain.benchmark")

RELEASE = "c2a4c91"
LARGE_PRODUCT_FLOPS = 1e8

_SETTLING_STEPS = 10  # the optimizer's state is made in the first, and the hooked step counts FLOPs in eight
_TIMED_STEPS = 30
_LOG_EVERY = 50  # the default


def usual_steps(trace: null_gpu.Trace) -> list[null_gpu.Span]:
    """Those between log lines."""
    steps = enumerate(trace.steps, 1)
    return [step for number, step in steps if number > _SETTLING_STEPS and number % _LOG_EVERY]


def slow_products(trace: null_gpu.Trace) -> list[null_gpu.Product]:
    """Large ones that tensor cores cannot take at full speed: those of a usual step, or of any graph."""
    products = usual_steps(trace)[0].products + [
        null_gpu.Product(name, *numbers) for kind, name, numbers in trace.start.captured if kind == "product"
    ]
    large = [product for product in products if product.flops >= LARGE_PRODUCT_FLOPS]
    return [product for product in large if product.alignment < 16 or product.dtype == "fp32"]


def counts_of(trace: null_gpu.Trace) -> dict[str, Any]:
    steps = usual_steps(trace)
    return {
        "launches": statistics.median_high(len(step.launches) for step in steps),
        "waits": max(len(step.waits) for step in steps),
        "host_ms": round(1e3 * statistics.median(step.cpu_seconds for step in steps), 2),
        "slow_products": len(slow_products(trace)),
        "steps": len(trace.steps),
        "steps_without_a_graph": sum(not step.kinds["graph"] for step in trace.steps),
        "later_compilations": sum(len(step.compilations) for step in trace.steps[1:]),
        "later_captures": sum(step.captures for step in trace.steps),
    }


def filler_of(batches: PretrainingBatches, pairs: int, count: int) -> dict[str, float]:
    """Over batches that the capacities were not taken from."""
    batches.grid_step = GPU_GRID_STEP
    capacities = FilledBatches(batches, [pairs]).capacities[pairs]
    real = filled = misfits = 0
    for number in range(PROBED_BATCHES, PROBED_BATCHES + count):
        sizes = batches[number * pairs + np.arange(pairs)].sizes()
        capacity = next((each for each in capacities if fits(sizes, each)), sizes)
        misfits += capacity is sizes
        real += sizes["text_rows"] + sizes["region_rows"]
        filled += capacity["text_rows"] + capacity["region_rows"]
    return {
        "batches": count,
        "share_that_fit_no_capacity": misfits / count,
        "filler_share": 1 - real / filled,
    }


def _checkout_of(commit: str, folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "archive", commit], cwd=Path(__file__).parents[1], capture_output=True, check=True
    )
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def measure(
    folder: Path, shards: Shards, steps: int, pairs: Sequence[int], baseline: str | None
) -> dict[str, Any]:
    text = corpus.text_checkpoint(folder / "text")

    def train(ranks: int, steps: int, *flags: str, **options: Any) -> dict[str, Any]:
        log.info("%d steps as rank 0 of %d %s", steps, ranks, " ".join([*flags, *map(str, options.values())]))
        with tempfile.TemporaryDirectory() as out:
            arguments = ["--recipe=base", f"--data.shards={shards.folders[0]}", f"--out={out}", *flags]
            arguments += [f"--model.text_checkpoint={text}", "--model.text_init=none"]
            return counts_of(
                null_gpu.run("pretrain", "train", *arguments, ranks=ranks, steps=steps, **options)
            )

    result: dict[str, Any] = {}
    release = baseline and _checkout_of(baseline, folder / "baseline")
    for ranks in (1, 8):
        result[f"ranks_{ranks}"] = ours = train(ranks, _SETTLING_STEPS + _TIMED_STEPS)
        if release:
            theirs = train(ranks, _SETTLING_STEPS + _TIMED_STEPS, checkout=release)
            ours["baseline"] = {key: theirs[key] for key in ("launches", "waits", "host_ms", "slow_products")}
            ours["host_time_against_baseline"] = round(ours["host_ms"] / theirs["host_ms"], 3)
    for size in pairs:
        result[f"pairs_{size}"] = train(
            8, steps, f"--train.batch_size={8 * size}", f"--train.micro_batch_size={size}"
        )
    recipe = corpus.recipe_with("base", folder, {})
    batches = PretrainingBatches(shards, corpus.tokenizer(), recipe.model, recipe.objectives, seed=0)
    return result | {"capacities_at_64_pairs": filler_of(batches, 64, 5 * steps)}


def main() -> None:
    parser = Parser("python -m benchmarks.host", __doc__)
    parser.add_argument("--batches", type=positive_int, default=200, help="steps at each of --pairs")
    parser.add_argument("--pairs", type=positive_int, nargs="*", default=[64, 213, 512], help="on each GPU")
    parser.add_argument("--baseline", default=RELEASE, help="a commit to time in the same run; '' for none")
    parser.add_argument("--images", type=positive_int, default=4096, help="with 10 to 36 random regions")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    with tempfile.TemporaryDirectory() as name:
        shards = corpus.random_shards(Path(name, "shards"), options.images, 10, 36)
        print_result(
            measure(Path(name), shards, options.batches, options.pairs, options.baseline), options.json
        )


if __name__ == "__main__":
    main()
