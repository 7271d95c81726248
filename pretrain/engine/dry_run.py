"""The dry run: what a run will need in time, storage and memory, found out before it waits in a queue."""

import copy
import math
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from pretrain.common.errors import InputError
from pretrain.common.files import visible_entries
from pretrain.engine.data.loader import PREFETCHED_STEPS, Locality
from pretrain.engine.data.transfer import PackedBatch, map_parts
from pretrain.engine.fit import check_task_fits
from pretrain.engine.ranks import MOST_DEFAULT_WORKERS, ParallelConfig
from pretrain.engine.run.folder import Run, read_metrics
from pretrain.engine.run.mirror import Mirror
from pretrain.engine.task import Batch, Task
from pretrain.engine.zero.fast_paths import obstacle_to_flat_step
from pretrain.engine.zero.flops import FlopCount, peak_of
from pretrain.engine.zero.layers import repeated_layers
from pretrain.engine.zero.setup import BUCKET_ELEMENTS, deepspeed_config
from pretrain.shards.storage.cache import Footprint
from pretrain.shards.storage.reading import total_traffic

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
    mirrored = run.recipe.train.mirror and Mirror(run.recipe).restore(dry_run=True)
    with tempfile.TemporaryDirectory() as folder:
        elsewhere = copy.copy(run)
        elsewhere.folder = Path(folder)  # a task may keep notes in its run's folder
        task = build_task(run.recipe, elsewhere)
        if mirrored:
            run.progress, run.branch_point = mirrored, None
        check_task_fits(task, run)
        plan = _Plan(task, run, gpus, nodes or math.ceil(gpus / _USUAL_GPUS_PER_NODE), gpu_name).sections()
    print(yaml.safe_dump({"recipe": run.settings, **plan}, sort_keys=False), end="")

    shared, disk = plan["shared_memory_per_node_gib"], plan["disk_gib"]
    if shared["short"]:
        raise InputError(
            f"{SHARED_MEMORY}: has {shared['free_here']} GiB free, but the loader workers of a node need"
            f" {shared['needed']}; enlarge it (docker run --shm-size), or lower train.workers"
        )
    if disk["short"]:
        cache = f", and the cache up to {disk['cache']} (data.cache_gb)" if disk["cache"] else ""
        raise InputError(
            f"{run.folder}: its disk has {disk['free']} GiB free, but the checkpoints need {disk['needed']}"
            f"{cache}; see train.keep_checkpoints and train.milestone_every"
        )


class _Plan:
    """A run's needs on some GPUs, scaled up from a few samples that are read and run here."""

    def __init__(self, task: Task, run: Run, gpus: int, nodes: int, gpu_name: str | None) -> None:
        self.task, self.run, self.gpus, self.nodes = task, run, gpus, nodes
        self.config = config = run.recipe.train
        self.cache = run.recipe.node_cache()
        self.length = config.length(len(task.batches))
        self.parallel = parallel = ParallelConfig.of(config, gpus, True, "bf16", task.group_size)
        self.parameters = sum(parameter.numel() for parameter in task.module.parameters())
        deepspeed_config(parallel, run.recipe.optimizer.clip_norm, self.parameters, run.recipe.deepspeed)
        self.is_flat = config.flat_parameters != "never" and not obstacle_to_flat_step(
            task, config, parallel, nodes, has_own_settings=bool(run.recipe.deepspeed)
        )

        positions = run.progress.position + np.arange(parallel.micro_batches[0])
        self.step_bytes = parallel.accumulation * PackedBatch.of(task.batches[positions]).buffer.nbytes
        self.probed = min(len(positions), _PROBED_SAMPLES)
        torch.manual_seed(config.seed)
        before = total_traffic()  # the indexes are open by now
        probe, self.traffic = task.batches[positions[: self.probed]], total_traffic(before)
        with FlopCount() as flops:
            self.activations = _activation_bytes(task, probe, parallel, config.activation_checkpointing)
        sample_flops = (3 + config.activation_checkpointing) * flops.forward / self.probed
        self.rate, self.basis = self._samples_per_second(gpu_name, sample_flops)

    def sections(self) -> dict[str, Any]:
        config, parallel, length = self.config, self.parallel, self.length
        # This machine's cores say nothing of the job's.
        workers = MOST_DEFAULT_WORKERS if config.workers is None else config.workers
        node_workers = math.ceil(self.gpus / self.nodes) * workers
        locks, free = node_workers * _LOCK_BYTES_PER_WORKER, _free_bytes(SHARED_MEMORY)
        footprints = self._footprints()
        return {
            "run": {
                "parameters": self.parameters,
                "precision": parallel.precision,
                "zero_stage": parallel.stage,
                "flat_parameters": self.is_flat,
                "first_step": self.run.first_step,
                "last_step": length.steps,
                "samples_per_epoch": length.samples_per_epoch,
                "epochs": round(length.epochs, 2),
            },
            "batch": {
                "samples_per_step": config.batch_size,
                "gpus": self.gpus,
                "accumulation": parallel.accumulation,
                "largest_micro_batch": parallel.micro_batches[0],
                "idle_gpus": parallel.micro_batches[: self.gpus].count(0),
            },
            "time": {
                "hours": _rounded(
                    (length.steps - self.run.progress.step) * config.batch_size / self.rate / 3600
                ),
                "samples_per_second": _rounded(self.rate),
                "basis": self.basis,
            },
            "storage": self._storage(footprints),
            "memory_per_gpu_gib": {key: _gib(size) for key, size in self._memory().items()},
            # Each prefetched step lies in a shared buffer, and again in pinned memory.
            "loader_memory_per_node_gib": _gib(node_workers * 2 * PREFETCHED_STEPS * self.step_bytes),
            "shared_memory_per_node_gib": {
                "needed": _gib(locks),
                "free_here": _gib(free),
                "short": locks > free,
            },
            "disk_gib": self._disk(footprints),
        }

    def _samples_per_second(self, gpu_name: str | None, sample_flops: float) -> tuple[float, str]:
        """The run's speed, and where that figure comes from."""
        records = read_metrics(self.run.folder)
        rates = [record["samples_per_second"] for record in records if record.get("gpus") == self.gpus]
        if rates and not gpu_name:
            return statistics.median(rates), f"measured by this run on {self.gpus} GPUs"
        gpu_name = gpu_name or _USUAL_GPU
        peak = self.config.peak_tflops or peak_of(gpu_name) or math.nan
        passes = self.parallel.micro_batches[:: self.gpus]
        arithmetic = sum(passes) * sample_flops / (_SHARE_OF_PEAK * peak * 1e12)
        seconds = arithmetic + len(passes) * _SECONDS_PER_PASS + self.parameters * _SECONDS_PER_PARAMETER
        basis = f"an estimate for {self.gpus} x {gpu_name} that no GPU has measured; storage must keep up"
        return self.config.batch_size / seconds, basis

    def _footprints(self) -> list[Footprint]:
        """What each node needs of the shards, if it reads only its own lanes through a cache."""
        locality: Locality | None = getattr(self.task.batches, "locality", None)
        if not locality or not self.cache:
            return []
        steps = np.arange(_PROBED_STEPS * self.config.batch_size).reshape(_PROBED_STEPS, -1)
        steps = np.stack([step if (by_lane := locality.by_lane(step)) is None else by_lane for step in steps])
        rank_ends = np.cumsum(
            [sum(self.parallel.micro_batches[rank :: self.gpus]) for rank in range(self.gpus)]
        )
        node_ends = [ends[-1] for ends in np.array_split(rank_ends, min(self.nodes, self.gpus))]
        return [locality.footprint(part.ravel()) for part in np.split(steps, node_ends, axis=1) if part.size]

    def _storage(self, needs: list[Footprint]) -> dict[str, Any]:
        """What all nodes together ask of the shards' storage, and what each needs of its cache."""
        traffic, probes_per_second = self.traffic, self.rate / self.probed
        direct = {
            "gb_per_second": _rounded(probes_per_second * (traffic.fetched_bytes + traffic.hit_bytes) / 1e9),
            "requests_per_second": _rounded(probes_per_second * (traffic.requests + traffic.hits)),
        }
        if not (needs and self.cache):
            return direct
        return {
            "gb_per_second": _rounded(self.rate * sum(need.bytes_per_sample for need in needs) / 1e9),
            "requests_per_second": _rounded(self.rate * sum(need.requests_per_sample for need in needs)),
            "cache_per_node_gb": {
                "needed": _rounded(max(need.window_bytes for need in needs) / 1e9),
                "to_fetch_nothing_twice": _rounded(max(need.share_bytes for need in needs) / 1e9),
                "limit_here": _rounded(self.cache.limit() / 1e9),
            },
            "without_a_cache": direct,
        }

    def _memory(self) -> dict[str, float]:
        memory = _state_bytes(self.parameters, self.parallel, self.gpus, flat=self.is_flat)
        memory["activations"] = self.activations * self.parallel.micro_batches[0] / self.probed
        memory["batches"] = 2 * self.step_bytes
        if self.is_flat and "never" not in (self.config.cuda_graph, self.config.filler):
            # Its memory stays its own, also during the self-check or a batch that fits no capacity.
            memory["cuda_graph"] = memory["activations"] + memory["weights"]
        return memory | {"total": sum(memory.values())}

    def _disk(self, needs: list[Footprint]) -> dict[str, Any]:
        """What the run will add to the disk of its folder: checkpoints and, if it is there too, the cache."""
        config, run, every = self.config, self.run, self.config.milestone_every
        milestones = self.length.steps // every - run.progress.step // every if every else 0
        recent = 0 if run.checkpoint else config.keep_checkpoints + bool(self.task.maximised)
        needed = (12 * (milestones + recent + 1) + 4) * self.parameters  # one more while it is being written
        disk, cached = _writable_ancestor(run.folder), 0.0
        if self.cache and _ancestor(self.cache.folder).stat().st_dev == disk.stat().st_dev:
            usage = sum(map(_stored_bytes, visible_entries(self.cache.folder)))
            share = max((need.share_bytes for need in needs), default=math.inf)
            cached = max(0, min(share, self.cache.limit(usage)) - usage)
        free = _free_bytes(disk)
        return {
            "needed": _gib(needed),
            "cache": _gib(cached),
            "free": _gib(free),
            "short": needed + cached > free,
        }


def _ancestor(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _writable_ancestor(folder: Path) -> Path:
    existing = _ancestor(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{folder}: cannot be written, as {existing} is no folder that you may write to")
    return existing


def _stored_bytes(path: Path) -> int:
    """What a sparse file takes on its disk, or 0 if a running job has just deleted it."""
    try:
        return 512 * path.stat().st_blocks
    except FileNotFoundError:
        return 0


def _free_bytes(folder: Path) -> float:
    return shutil.disk_usage(folder).free if folder.exists() else math.inf


def _gib(size: float) -> float:
    return _rounded(size / 2**30)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _state_bytes(
    parameters: int, parallel: ParallelConfig, rank_count: int, *, flat: bool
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
    kept: dict[int, Tensor] = {}  # by address. They stay alive, or a freed address could come again
    layer_starts, layer_ends = [], []

    def keep(tensor: Tensor) -> Tensor:
        kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)
        return tensor.detach()

    def enter(_: Any, inputs: tuple[Any, ...]) -> None:
        map_parts(list(inputs), Tensor, keep)
        layer_starts.append(len(kept))

    def size_of(tensor: Tensor) -> float:
        halved = parallel.precision != "fp32" and tensor.dtype == torch.float32
        return 0 if isinstance(tensor, nn.Parameter) else tensor.untyped_storage().nbytes() / (1 + halved)

    for parameter in task.module.parameters():  # or their views would count
        keep(parameter)
    for layer in repeated_layers(task.module) if recomputed else ():
        layer.register_forward_pre_hook(enter)
        layer.register_forward_hook(lambda *_: layer_ends.append(len(kept)))
    with saved_tensors_hooks(keep, lambda tensor: tensor):
        task.losses(task.module.train(), batch)
    sizes = list(map(size_of, kept.values()))
    layers = [sum(sizes[start:end]) for start, end in zip(layer_starts, layer_ends, strict=True)]
    return sum(sizes) - sum(layers) + max(layers, default=0)  # one layer is recomputed at a time
