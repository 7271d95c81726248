"""The dry run: what a run will need in time, storage and memory, found out before it waits in a queue."""

import copy
import json
import math
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pretrain.common.errors import InputError
from pretrain.engine.data.loader import PREFETCHED_STEPS, Locality
from pretrain.engine.data.transfer import PackedBatch, map_parts
from pretrain.engine.fit import check_task_fits
from pretrain.engine.ranks import MOST_DEFAULT_WORKERS, ParallelConfig
from pretrain.engine.run.folder import METRICS_FILE, Run
from pretrain.engine.run.mirror import Mirror
from pretrain.engine.task import Batch, Task
from pretrain.engine.zero.fast_paths import obstacle_to_flat_step
from pretrain.engine.zero.flops import FlopCount, peak_of
from pretrain.engine.zero.layers import repeated_layers
from pretrain.engine.zero.setup import BUCKET_ELEMENTS, deepspeed_config
from pretrain.shards.storage.reading import Traffic, total_traffic

SHARED_MEMORY = Path("/dev/shm")

_USUAL_GPU, _USUAL_GPUS_PER_NODE = "H100", 8
_PROBED_SAMPLES, _PROBED_STEPS = 8, 128
# A line through the two estimates in docs/performance.md: the kernels, their launches, the optimizer's step.
_SHARE_OF_PEAK, _SECONDS_PER_PASS, _SECONDS_PER_PARAMETER = 0.46, 4.5e-3, 19e-12
_LOCK_BYTES_PER_WORKER = 2**16  # its queues' locks are all that a worker keeps in /dev/shm


def dry_run(
    run: Run, build_task: Callable[[Any, Run], Task], gpus: int, nodes: int | None, gpu_name: str | None
) -> None:
    """Refuse whatever the run would, and print its recipe and its plan as YAML."""
    if gpu_name and not (run.recipe.train.peak_tflops or peak_of(gpu_name)):
        raise InputError(
            f"--gpu_name {gpu_name}: is not a GPU that is known here; give --train.peak_tflops too"
        )
    if run.recipe.train.mirror:
        Mirror(run.recipe).restore(dry_run=True)
    with tempfile.TemporaryDirectory() as folder:
        elsewhere = copy.copy(run)
        elsewhere.folder = Path(folder)  # a task may keep notes in its run's folder
        task = build_task(run.recipe, elsewhere)
        check_task_fits(task, run)
        plan = _plan(task, run, gpus, nodes or math.ceil(gpus / _USUAL_GPUS_PER_NODE), gpu_name)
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


def _plan(task: Task, run: Run, gpus: int, nodes: int, gpu_name: str | None) -> dict[str, Any]:
    recipe, config = run.recipe, run.recipe.train
    layout = ParallelConfig.of(config, gpus, on_gpu=True, best_precision="bf16", group_size=task.group_size)
    parameters = sum(parameter.numel() for parameter in task.module.parameters())
    deepspeed_config(layout, recipe.optimizer.clip_norm, parameters, recipe.deepspeed)
    micro_batch = layout.micro_batches[0]
    steps = config.last_step(len(task.batches))

    positions = run.progress.position + np.arange(micro_batch)
    step_bytes = layout.accumulation * PackedBatch.of(task.batches[positions]).buffer.nbytes
    probed = positions[:_PROBED_SAMPLES]
    torch.manual_seed(config.seed)
    before = total_traffic()  # the indexes are open by now
    probe, read = task.batches[probed], total_traffic(before)
    with FlopCount() as flops:
        activations = _activation_bytes(task, probe, layout, config.activation_checkpointing)
    sample_flops = (3 + config.activation_checkpointing) * flops.forward / len(probed)
    rate, basis = _samples_per_second(run, layout, gpus, gpu_name, sample_flops, parameters)
    flat = config.flat_parameters != "never" and not obstacle_to_flat_step(
        task, config, layout, nodes, micro_batch, has_own_settings=bool(recipe.deepspeed)
    )
    memory = _state_bytes(parameters, layout, gpus, flat=flat) | {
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
        "time": {
            "hours": _rounded((steps - run.progress.step) * config.batch_size / rate / 3600),
            "samples_per_second": _rounded(rate),
            "basis": basis,
        },
        "storage": _storage(task, layout, gpus, nodes, rate, read, rate / len(probed)),
        "memory_per_gpu_gib": {key: _gib(size) for key, size in memory.items()}
        | {"total": _gib(sum(memory.values()))},
        # Each prefetched step lies in a shared buffer, and again in pinned memory.
        "loader_memory_per_node_gib": _gib(node_workers * 2 * PREFETCHED_STEPS * step_bytes),
        "shared_memory_per_node_gib": _room(
            node_workers * _LOCK_BYTES_PER_WORKER, SHARED_MEMORY, "free_here"
        ),
        "disk_gib": _room(_disk_bytes(task, run, parameters, steps), _writable_ancestor(run.folder), "free"),
    }


def _samples_per_second(
    run: Run, layout: ParallelConfig, gpus: int, gpu_name: str | None, sample_flops: float, parameters: int
) -> tuple[float, str]:
    """The run's speed, and where that figure comes from."""
    if not gpu_name and (rates := _measured_rates(run.folder / METRICS_FILE, gpus)):
        return statistics.median(rates), f"measured by this run on {gpus} GPUs"
    peak = run.recipe.train.peak_tflops or peak_of(gpu_name or _USUAL_GPU) or math.nan
    arithmetic = sum(layout.micro_batches[::gpus]) * sample_flops / (_SHARE_OF_PEAK * peak * 1e12)
    seconds = arithmetic + layout.accumulation * _SECONDS_PER_PASS + parameters * _SECONDS_PER_PARAMETER
    basis = (
        f"an estimate for {gpus} x {gpu_name or _USUAL_GPU} that no GPU has measured; storage must keep up"
    )
    return run.recipe.train.batch_size / seconds, basis


def _measured_rates(metrics_file: Path, gpus: int) -> list[float]:
    rates = []
    with suppress(OSError), metrics_file.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError):
                if b'"gpus"' in line and (record := json.loads(line))["gpus"] == gpus:
                    rates.append(record["samples_per_second"])
    return rates


def _storage(
    task: Task,
    layout: ParallelConfig,
    gpus: int,
    nodes: int,
    rate: float,
    probe: Traffic,
    probes_per_second: float,
) -> dict[str, Any]:
    """What all nodes together ask of the shards' storage at `rate`, and what each needs of its cache."""
    read = {
        "gb_per_second": _rounded(probes_per_second * (probe.fetched_bytes + probe.hit_bytes) / 1e9),
        "requests_per_second": _rounded(probes_per_second * (probe.requests + probe.hits)),
    }
    locality: Locality | None = getattr(task.batches, "locality", None)
    if not locality or (limit := locality.cache_limit) is None:
        return read
    steps = np.arange(_PROBED_STEPS * sum(layout.micro_batches)).reshape(_PROBED_STEPS, -1)
    steps = np.stack([step if (by_lane := locality.by_lane(step)) is None else by_lane for step in steps])
    rank_ends = np.cumsum([sum(layout.micro_batches[rank::gpus]) for rank in range(gpus)])
    node_ends = [ends[-1] for ends in np.array_split(rank_ends, min(nodes, gpus))]
    needs = [locality.footprint(part.ravel()) for part in np.split(steps, node_ends, axis=1) if part.size]
    return {
        "gb_per_second": _rounded(rate * sum(need.bytes_per_sample for need in needs) / 1e9),
        "requests_per_second": _rounded(rate * sum(need.requests_per_sample for need in needs)),
        "cache_per_node_gb": {
            "needed": _rounded(max(need.window_bytes for need in needs) / 1e9),
            "to_fetch_nothing_twice": _rounded(max(need.share_bytes for need in needs) / 1e9),
            "limit_here": _rounded(limit / 1e9),
        },
        "without_a_cache": read,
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
    return _rounded(size / 2**30)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _state_bytes(
    parameters: int, parallel: ParallelConfig, rank_count: int, *, flat: bool = False
) -> dict[str, float]:
    """The bytes of a GPU's training state, as in the ZeRO paper, for an optimizer with two states."""
    width = 4.0 if parallel.precision == "fp32" or parallel.stage == 0 else 2.0
    if parallel.stage == 0:
        autocast_copy = 0 if parallel.precision == "fp32" else 2
        weights, gradients, optimizer = width + autocast_copy, width, 8.0
    else:
        weights = width / (rank_count if parallel.stage == 3 else 1)
        gradients = width / (rank_count if parallel.stage >= 2 else 1)
        # A rank's part of the fp32 weights, of the two states, and in the step of the fp32 gradient.
        optimizer = 0.0 if parallel.offload else 16 / rank_count
    # ZeRO-3 keeps what it has gathered until a billion elements are live.
    gathered = min(parameters, 10**9) if parallel.stage == 3 else 0
    communication = width * (2 * min(parameters, BUCKET_ELEMENTS) + gathered)
    if flat:  # at any stage, the whole gradient: that of a pass, and the step's sum
        gradients = 2 * width
        communication = width * parameters / rank_count if parallel.stage and rank_count > 1 else 0
    return {
        "weights": weights * parameters,
        "gradients": gradients * parameters,
        "optimizer": optimizer * parameters,
        "communication": communication,
    }


def _activation_bytes(task: Task, batch: Batch, parallel: ParallelConfig, recomputed: bool) -> float:
    """What a real forward pass keeps for its backward pass, scaled to the run's precision."""
    seen = {parameter.untyped_storage().data_ptr() for parameter in task.module.parameters()}
    alive: list[Tensor] = []  # or a freed address could come again
    outside, layers = [0.0], []
    current = outside

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            alive.append(tensor)
            halved = parallel.precision != "fp32" and tensor.is_floating_point() and tensor.itemsize == 4
            current[0] += storage.nbytes() / (2 if halved else 1)
        return tensor.detach()

    def enter(_: Any, inputs: tuple[Any, ...]) -> None:
        nonlocal current
        map_parts(list(inputs), Tensor, keep)
        current = [0.0]
        layers.append(current)

    def leave(*_: Any) -> None:
        nonlocal current
        current = outside

    with ExitStack() as hooks, saved_tensors_hooks(keep, lambda tensor: tensor):
        for layer in repeated_layers(task.module) if recomputed else ():
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
        task.losses(task.module.train(), batch)
    return outside[0] + max((size for (size,) in layers), default=0.0)
