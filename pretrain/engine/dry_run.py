"""What a run will need, found out before it waits in a queue."""

import copy
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from pretrain.common.errors import InputError
from pretrain.engine.data.loader import PREFETCHED_STEPS
from pretrain.engine.fit import check_task_fits
from pretrain.engine.parallel import MOST_DEFAULT_WORKERS, ParallelConfig
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.engine.zero.config import deepspeed_config
from pretrain.engine.zero.fast_paths import obstacle_to_flat_step
from pretrain.engine.zero.memory import activation_bytes, batch_bytes, state_bytes

SHARED_MEMORY = Path("/dev/shm")

_USUAL_GPUS_PER_NODE = 8
_PROBED_SAMPLES = 8
_LOCK_BYTES_PER_WORKER = 2**16  # its queues' locks are all that a worker keeps in /dev/shm


def dry_run(run: Run, build_task: Callable[[Any, Run], Task], *, gpus: int, nodes: int | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        elsewhere = copy.copy(run)
        elsewhere.folder = Path(folder)  # a task may keep notes in its run's folder
        task = build_task(run.recipe, elsewhere)
        check_task_fits(task, run)
        plan = _plan(task, run, gpus, nodes or math.ceil(gpus / _USUAL_GPUS_PER_NODE))
    print(yaml.safe_dump({"recipe": run.settings, **plan}, sort_keys=False), end="")

    shared, disk = plan["shared_memory_per_node_gib"], plan["disk_gib"]
    if shared["short"]:
        raise InputError(
            f"{SHARED_MEMORY}: has {shared['free_here']} GiB free, but the loader workers of a node need"
            f" {shared['needed']}; enlarge it (docker run --shm-size), or lower train.workers"
        )
    if disk["short"]:
        raise InputError(
            f"{run.folder}: its disk has {disk['free']} GiB free, but the checkpoints need {disk['needed']};"
            " see train.keep_checkpoints and train.milestone_every"
        )


def _plan(task: Task, run: Run, gpus: int, nodes: int) -> dict[str, Any]:
    recipe, config = run.recipe, run.recipe.train
    layout = ParallelConfig.of(config, gpus, on_gpu=True, best_precision="bf16", group_size=task.group_size)
    parameters = sum(parameter.numel() for parameter in task.module.parameters())
    deepspeed_config(layout, recipe.optimizer.clip_norm, parameters, recipe.deepspeed)
    micro_batch = layout.micro_batches[0]
    steps = config.last_step(len(task.batches))

    positions = run.progress.position + np.arange(micro_batch)
    step_bytes = layout.accumulation * batch_bytes(task.batches[positions])
    probed = positions[:_PROBED_SAMPLES]
    torch.manual_seed(config.seed)
    activations = activation_bytes(task, task.batches[probed], layout, config.activation_checkpointing)
    flat = config.flat_parameters != "never" and not obstacle_to_flat_step(
        task, config, layout, nodes, micro_batch, tuned_by_hand=bool(recipe.deepspeed)
    )
    memory = state_bytes(parameters, layout, gpus, flat=flat) | {
        "activations": activations * micro_batch / len(probed),
        "batches": 2 * step_bytes,
    }
    if flat and "never" not in (config.cuda_graph, config.filler):
        # Its memory stays its own, also during the self-check or a batch that fits no capacity.
        memory["cuda_graph"] = memory["activations"] + memory["weights"]
    # This machine's cores say nothing of the job's.
    workers = MOST_DEFAULT_WORKERS if config.workers is None else config.workers
    node_workers = math.ceil(gpus / nodes) * workers
    return {
        "run": {
            "parameters": parameters,
            "precision": layout.precision,
            "zero_stage": layout.stage,
            "flat_parameters": flat,
            "first_step": run.first_step,
            "last_step": steps,
            "samples_per_epoch": len(task.batches),
            "epochs": round(steps * config.batch_size / len(task.batches), 2),
        },
        "batch": {
            "samples_per_step": config.batch_size,
            "gpus": gpus,
            "accumulation": layout.accumulation,
            "largest_micro_batch": micro_batch,
            "idle_gpus": layout.micro_batches[:gpus].count(0),
        },
        "memory_per_gpu_gib": {key: _gib(size) for key, size in memory.items()}
        | {"total": _gib(sum(memory.values()))},
        # Each prefetched step lies in a shared buffer, and again in pinned memory.
        "loader_memory_per_node_gib": _gib(node_workers * 2 * PREFETCHED_STEPS * step_bytes),
        "shared_memory_per_node_gib": _room(
            node_workers * _LOCK_BYTES_PER_WORKER, SHARED_MEMORY, "free_here"
        ),
        "disk_gib": _room(_disk_bytes(task, run, parameters, steps), _writable_ancestor(run.folder), "free"),
    }


def _disk_bytes(task: Task, run: Run, parameters: int, last_step: int) -> int:
    config = run.recipe.train
    every = config.milestone_every
    milestones = last_step // every - run.progress.step // every if every else 0
    # One more while it is being written. A resumed run has its recent ones already.
    checkpoints = 1 + milestones + (0 if run.checkpoint else config.keep_checkpoints + bool(task.maximised))
    return (12 * checkpoints + 4) * parameters


def _writable_ancestor(folder: Path) -> Path:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{folder}: cannot be written, as {existing} is no folder that you may write to")
    return existing


def _room(needed: float, folder: Path, label: str) -> dict[str, Any]:
    free = shutil.disk_usage(folder).free if folder.exists() else math.inf
    return {"needed": _gib(needed), label: _gib(free), "short": needed > free}


def _gib(size: float) -> float:
    return float(f"{size / 2**30:.3g}")
