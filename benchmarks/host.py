"""Count what a step asks of the host, which sets a GPU's pace at small batches: calls, reads and graphs.

The counts depend on how many layers there are, not on their widths, so a narrow `base` runs on any CPU.
"""

import copy
import tempfile
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import corpus
from pretrain.commandline import Parser, positive_int, print_result
from pretrain.engine.fit import train
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.engine.zero.process_group import joined_ranks
from pretrain.model.packing import GPU_GRID_STEP
from pretrain.shards.reader import Shards

# Each stream has its own sizes, as in `base`, where that makes each a graph of its own.
NARROW = {
    **{"model.text_width": 24, "model.text_heads": 3, "model.text_ffn": 56},
    **{"model.visual_width": 32, "model.visual_heads": 2, "model.visual_ffn": 32},
    **{"model.co_width": 32, "model.co_heads": 2},
    "deepspeed.zero_optimization.reduce_bucket_size": 130_000,  # eight buckets, as `base` has
}
PER_GPU = {"train.batch_size": 16, "train.zero_stage": 1, "train.log_every": 1000}
USUAL_STEPS = range(10, 13)  # after those whose FLOPs the engine counts


class Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["views" if operator.is_view else "operator_calls"] += 1
        self.counts["scalar_reads"] += operator is torch.ops.aten._local_scalar_dense.default
        return operator(*args, **(kwargs or {}))


def _at_each_step(task: Task, read: Callable[[], Any]) -> list[Any]:
    """Fills as the task is trained."""
    readings, losses = [], task.losses

    def reading_losses(model: Any, batch: Any) -> Any:
        if torch.is_grad_enabled():
            readings.append(read())
        return losses(model, batch)

    task.losses = reading_losses
    return readings


def count_calls(folder: Path, shards: Shards, ranks: Ranks) -> dict[str, Any]:
    """A whole turn of the real loop in bf16, less a plain forward and backward pass of the model."""
    settings = {"train.precision": "bf16", "train.steps": USUAL_STEPS.stop + 1, "train.workers": 1}
    recipe = corpus.recipe_with("base", folder, NARROW | PER_GPU | settings | {"train.compile": "never"})
    task = corpus.random_task(recipe, shards)
    model, batch = copy.deepcopy(task.module).bfloat16(), task.batches[np.arange(recipe.train.batch_size)]
    with Calls() as plain:
        sum(term.loss for term in task.losses(model, batch).values()).backward()

    with Calls() as calls:
        readings = _at_each_step(task, calls.counts.copy)
        train(task, Run(recipe), ranks)
    turns = [after - before for before, after in pairwise(readings[USUAL_STEPS.start :])]
    own = {name: max(turn[name] for turn in turns) - count for name, count in plain.counts.items()}
    return {"engine": own, "model": dict(plain.counts), "parameter_tensors": len(list(model.parameters()))}


def count_graphs(folder: Path, shards: Shards, steps: int, ranks: Ranks) -> dict[str, Any]:
    settings = {"train.precision": "fp32", "train.steps": steps, "train.compile": "always"}
    recipe = corpus.recipe_with("base", folder, NARROW | PER_GPU | settings)
    task = corpus.random_task(recipe, shards)
    task.batches.grid_step = GPU_GRID_STEP
    readings = _at_each_step(task, lambda: counters["stats"]["unique_graphs"])
    train(task, Run(recipe), ranks)
    before, first, *_ = readings
    return {
        "batches": steps,
        "in_the_first_step": first - before,
        "added_later": counters["stats"]["unique_graphs"] - first,
        "breaks": counters["graph_break"].total(),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.host", __doc__)
    parser.add_argument("--batches", type=int, default=200, help="through the compiled layers; 0 for none")
    parser.add_argument("--backend", help="such as aot_eager, which traces alike but builds no kernels")
    parser.add_argument("--images", type=positive_int, default=1024)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    torch.compiler.set_stance(force_backend=options.backend)
    with joined_ranks() as ranks, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shards = corpus.random_shards(folder / "shards", options.images, 10, 36)
        result = count_calls(folder / "calls", shards, ranks)
        if options.batches:
            result["graphs"] = count_graphs(folder / "graphs", shards, options.batches, ranks)
        print_result(result, options.json)


if __name__ == "__main__":
    main()
