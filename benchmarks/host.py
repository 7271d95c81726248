"""Count what a training step asks of the host, by running `vil-pretrain train` over the null GPU.

The null GPU computes nothing, so none of this is a GPU's speed. The first run compiles for several minutes.
"""

import logging
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import null_gpu
from benchmarks.support import corpus
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.engine.fast.graphs import PROBED_BATCHES, FilledBatches, fits
from pretrain.model.packing import GPU_GRID_STEP
from pretrain.objectives.batches import PretrainingBatches
from pretrain.shards.reader import Shards

log = logging.getLogger("pretrain.benchmark")

LARGE_PRODUCT_FLOPS = 1e8

_SETTLING_STEPS = 10  # the optimizer's state is made in the first, and the hooked step counts FLOPs in eight
_LOG_EVERY = 50  # the default
_LOGGING_STEPS = 3  # a log line falls due in one step, is summed in the next, and is written in the third
_RANKS_OF_A_LARGE_RUN = 32


def usual_steps(trace: null_gpu.Trace) -> list[null_gpu.Span]:
    """The steps between log lines."""
    steps = enumerate(trace.steps, 1)
    return [step for n, step in steps if n > _SETTLING_STEPS and n % _LOG_EVERY >= _LOGGING_STEPS]


def logging_steps(trace: null_gpu.Trace) -> list[null_gpu.Span]:
    steps = enumerate(trace.steps, 1)
    return [step for n, step in steps if n > _SETTLING_STEPS and n % _LOG_EVERY < _LOGGING_STEPS]


def slow_products(trace: null_gpu.Trace) -> list[null_gpu.Product]:
    """The large products, of a usual step or any graph, that tensor cores cannot take at full speed."""
    products = usual_steps(trace)[0].products + [
        null_gpu.Product(name, *numbers) for kind, name, numbers in trace.start.captured if kind == "product"
    ]
    large = [product for product in products if product.flops >= LARGE_PRODUCT_FLOPS]
    return [product for product in large if product.alignment < 16 or product.dtype == "fp32"]


def counts_of(trace: null_gpu.Trace) -> dict[str, Any]:
    steps, with_a_log_line = usual_steps(trace), logging_steps(trace)
    return {
        "launches": statistics.median_high(len(step.launches) for step in steps),
        "waits": max(len(step.waits) for step in steps),
        "launches_with_a_log_line": max((len(step.launches) for step in with_a_log_line), default=None),
        "waits_with_a_log_line": max((len(step.waits) for step in with_a_log_line), default=None),
        "unpinned_copies": max(step.names["copy from pageable"] for step in steps + with_a_log_line),
        "host_ms": round(1e3 * statistics.median(step.cpu_seconds for step in steps), 2),
        "slow_products": len(slow_products(trace)),
        "steps": len(trace.steps),
        "steps_without_a_graph": sum(not step.kinds["graph"] for step in trace.steps),
        "later_compilations": sum(len(step.compilations) for step in trace.steps[1:]),
        "later_captures": sum(step.captures for step in trace.steps),
    }


def filler_of(batches: PretrainingBatches, pairs: int, count: int) -> dict[str, float]:
    """Measure the filler of `count` batches that the capacities were not taken from."""
    batches.grid_step = GPU_GRID_STEP
    capacities = FilledBatches(batches, [pairs]).capacities[pairs]
    real, filled, misfits = [], [], 0
    for number in range(PROBED_BATCHES, PROBED_BATCHES + count):
        sizes = batches[number * pairs + np.arange(pairs)].sizes()
        capacity = next((each for each in capacities if fits(sizes, each)), sizes)
        misfits += capacity is sizes
        real.append(sizes["text_rows"] + sizes["region_rows"])
        filled.append(capacity["text_rows"] + capacity["region_rows"])
    # For each batch, in the order of size: the chance that it is the fullest of so many, drawn at random.
    chances = np.diff(np.linspace(0, 1, count + 1) ** _RANKS_OF_A_LARGE_RUN)
    return {
        "batches": count,
        "share_that_fit_no_capacity": misfits / count,
        "filler_share": round(1 - sum(real) / sum(filled), 4),
        "fullest_of_32_ranks_above_the_mean": round(float(np.sort(filled) @ chances / np.mean(real)) - 1, 4),
    }


def measure(folder: Path, shards: Shards, steps: int, ranks: Sequence[int], batches: int) -> dict[str, Any]:
    common = corpus.training_flags("base", shards, folder / "text")
    result: dict[str, Any] = {}
    for count in ranks:
        for name, flags in {"as_shipped": [], "plain": corpus.PLAIN_FLAGS}.items():
            log.info("%d steps as rank 0 of %d, %s", steps, count, name.replace("_", " "))
            out = f"--out={folder / f'{name}-{count}'}"
            trace = null_gpu.run("pretrain", "train", *common, *flags, out, ranks=count, steps=steps)
            result[f"ranks_{count}_{name}"] = counts_of(trace)
    recipe = corpus.recipe_with("base", folder, {})
    source = PretrainingBatches(shards, corpus.tokenizer(), recipe.model, recipe.objectives, seed=0)
    return result | {"capacities_at_64_pairs": filler_of(source, 64, batches)}


def main() -> None:
    parser = Parser("python -m benchmarks.host", __doc__)
    parser.add_argument("--steps", type=positive_int, default=60, help="of each run")
    parser.add_argument(
        "--ranks", type=positive_int, nargs="*", default=[8], help="that share a step's pairs"
    )
    parser.add_argument("--batches", type=positive_int, default=1000, help="whose filler is measured")
    parser.add_argument("--images", type=positive_int, default=4096, help="with 10 to 36 random regions")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    with tempfile.TemporaryDirectory() as name:
        shards = corpus.random_shards(Path(name, "shards"), options.images, 10, 36)
        print_result(measure(Path(name), shards, options.steps, options.ranks, options.batches), options.json)


if __name__ == "__main__":
    main()
