"""Train one recipe in every layout, in fp32 without dropout, and compare the loss curves."""

import sys
import tempfile
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.support.fixtures import (
    losses_of,
    make_shards,
    scene_captions,
    write_recipe,
    write_text_checkpoint,
)
from benchmarks.support.jobs import Job
from pretrain.common.commandline import Parser, print_result
from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.task import pretraining_task

TOLERANCE = 1e-3
STEPS, BATCH_SIZE = 20, 16


class Layout(NamedTuple):
    ranks: int
    stage: int
    accumulates: bool
    workers: int


# Every number of ranks with every stage. Each of those also meets all four ways of loading.
LAYOUTS = [
    Layout(ranks, stage, accumulates=(ranks + stage) % 2 == 0, workers=2 * ((ranks + stage) // 2 % 2))
    for ranks, stage in product(range(1, 5), range(4))
]


def _steps_with_an_idle_rank(flags: list[str], ranks: int) -> int:
    """Those in which one rank has no masked token and no masked region, and another has."""
    recipe = read_recipe(PRETRAINING, flags)
    batches = pretraining_task(recipe, Run(recipe)).batches

    def has_targets(share: np.ndarray) -> bool:
        counts = batches[share].counts
        return any(counts[name] for name in ("object", "attribute", "relationship", "token", "region"))

    steps = np.arange(STEPS * BATCH_SIZE).reshape(STEPS, BATCH_SIZE)
    return sum(len(set(map(has_targets, np.array_split(step, ranks)))) == 2 for step in steps)


def measure(folder: Path, layouts: Iterable[Layout]) -> dict[str, Any]:
    recipe = write_recipe(folder / "recipe.yaml", write_text_checkpoint(folder / "bert"))
    flags = [f"--recipe={recipe}", f"--data.shards={make_shards(folder / 'shards', scene_captions(100))}"]
    flags += [f"--train.steps={STEPS}", f"--train.batch_size={BATCH_SIZE}", "--model.text_init=none"]
    flags += ["--objectives.negative_rate=0.75"]  # negatives have no targets, so whole ranks go without

    def curve(layout: Layout) -> np.ndarray:
        run = folder / "-".join(map(str, layout))
        own = [f"--train.zero_stage={layout.stage}", f"--train.workers={layout.workers}", f"--out={run}"]
        micro_batch = 1 + BATCH_SIZE // (2 * layout.ranks) if layout.accumulates else BATCH_SIZE
        Job(["train", *flags, *own, f"--train.micro_batch_size={micro_batch}"], layout.ranks).finish()
        return np.array(losses_of(run))

    plain, differences = curve(Layout(1, 0, accumulates=False, workers=0)), []
    for layout in layouts:
        differences.append(float(np.abs(curve(layout) - plain).max()))
        print(f"{layout}: {differences[-1]:.1e}", file=sys.stderr)
    unused = [*flags, f"--out={folder / 'unused'}"]
    return {
        "layouts": len(differences),
        "steps": len(plain),
        "steps_with_an_idle_rank": {
            f"of_{ranks}": _steps_with_an_idle_rank(unused, ranks) for ranks in (2, 3, 4)
        },
        "largest_loss_difference": max(differences),
        "passed": all(difference <= TOLERANCE for difference in differences),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.layouts", __doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = measure(Path(folder), LAYOUTS)
    print_result(result, options.json)
    sys.exit(0 if result["passed"] else 1)


if __name__ == "__main__":
    main()
