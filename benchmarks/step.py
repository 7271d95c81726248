"""Time a training step of the packed model and of the padded reference, in turns, through the engine."""

import copy
import statistics
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import corpus
from pretrain.commandline import Parser, positive_int, print_result
from pretrain.engine.launcher import joined_ranks
from pretrain.engine.loader import MicroBatch, load_steps
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Task
from pretrain.engine.zero import ZeroEngine
from pretrain.model.packing import Indices
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.losses import pretraining_losses
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PretrainingRecipe
from tests.padded import PaddedBatch, PaddedModel, pad, padded_losses

MIN_REGIONS, MAX_REGIONS = 10, 36


class _PaddedBatches:
    def __init__(self, packed: PretrainingBatches) -> None:
        self.packed = packed

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, positions: Indices) -> PaddedBatch:
        return pad(
            self.packed[positions],
            corpus.EXTRACTOR.class_count,
            self.packed.model.max_tokens,
            1 + MAX_REGIONS,
        )


def _tasks(recipe: PretrainingRecipe, images: int) -> dict[str, Task]:
    """The same weights, samples, masks and optimizer on both sides."""
    shards = corpus.random_shards(recipe.data.shards[0], images, MIN_REGIONS, MAX_REGIONS)
    model = PretrainingModel(recipe.model, corpus.tokenizer(), corpus.EXTRACTOR)
    batches = PretrainingBatches(shards, model.tokenizer, model.config, recipe.objectives, seed=0)
    packed = Task(
        module=model,
        batches=batches,
        losses=pretraining_losses,
        weights=asdict(recipe.objectives.weights),
        optimizer=build_optimizer(model, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, images / recipe.train.batch_size),
        fingerprints={},
        describe=model.describe,
    )
    reference = PaddedModel(copy.deepcopy(model))
    padded = replace(
        packed,
        module=reference,
        batches=_PaddedBatches(batches),
        losses=padded_losses,
        optimizer=build_optimizer(reference, recipe.optimizer),
    )
    return {"packed": packed, "padded": padded}


def _timed_step(engine: ZeroEngine, step: int, micro_batches: list[MicroBatch]) -> float:
    wait = torch.cuda.synchronize if engine.ranks.device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    result = engine.step(micro_batches, engine.task.schedule(step))
    wait()
    if result.skipped and engine.precision != "fp16":
        raise RuntimeError("a gradient was not finite, so this step did less work than a real one")
    return time.perf_counter() - start


def _summary(values: list[float]) -> dict[str, float]:
    return {
        name: round(of(values), 4) for name, of in [("median", statistics.median), ("min", min), ("max", max)]
    }


def measure(recipe: PretrainingRecipe, warm_up: int, steps: int, ranks: Ranks) -> dict[str, Any]:
    batch_size = recipe.train.batch_size
    samples = range((warm_up + steps) * batch_size)
    tasks = _tasks(recipe, min(len(samples), 4096))
    engines = {
        name: ZeroEngine(task, recipe.train, recipe.optimizer.clip_norm, ranks)
        for name, task in tasks.items()
    }
    loaders = {
        name: load_steps(task.batches, samples, batch_size, batch_size, ranks, 0)
        for name, task in tasks.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    for step in range(1, warm_up + steps + 1):
        for name, engine in engines.items():
            seconds[name].append(_timed_step(engine, step, next(loaders[name])))

    packed, padded = (seconds[name][warm_up:] for name in ("packed", "padded"))
    ratios = [slow / fast for slow, fast in zip(padded, packed, strict=True)]
    on_gpu = ranks.device.type == "cuda"
    return {
        "speedup_over_padded": _summary(ratios)["median"],
        "speedup_per_step": _summary(ratios),
        "packed_seconds": _summary(packed),
        "padded_seconds": _summary(padded),
        "pairs_per_second": round(batch_size / statistics.median(packed), 2),
        "parameters": engines["packed"].parameter_count,
        "batch_size": batch_size,
        "steps": steps,
        "precision": engines["packed"].precision,
        "zero_stage": engines["packed"].stage,
        "device": torch.cuda.get_device_name() if on_gpu else f"cpu, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
    }


def main() -> None:
    parser = Parser("python -m benchmarks.step", __doc__)
    parser.add_argument("--recipe", default="base")
    parser.add_argument("--batch_size", type=positive_int, help="by default 16 on a CPU, and 256 on a GPU")
    parser.add_argument("--steps", type=positive_int, help="timed on each side; by default 7 and 50")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    with joined_ranks() as ranks, tempfile.TemporaryDirectory() as folder:
        # A GPU's kernels and allocator need many more steps to settle on the varying shapes.
        batch_size, warm_up, steps = (256, 30, 50) if ranks.device.type == "cuda" else (16, 2, 7)
        batch_size, steps = options.batch_size or batch_size, options.steps or steps
        flags = [f"--recipe={options.recipe}", f"--out={folder}", f"--data.shards={Path(folder) / 'shards'}"]
        flags += [f"--train.batch_size={batch_size}", f"--train.micro_batch_size={batch_size}"]
        recipe = read_recipe(PretrainingRecipe, "pretrain.recipes", parser.prog, "", flags)
        torch.manual_seed(0)
        print_result(measure(recipe, warm_up, steps, ranks), options.json)


if __name__ == "__main__":
    main()
