"""Choosing the fast paths of a run. Each is kept only if it passes its self-check on every rank."""

import gc
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from pretrain.engine.config import TrainConfig
from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.fast import graphs
from pretrain.engine.fast.graphs import FilledBatches, Sizes
from pretrain.engine.fast.self_check import Reference, SelfCheck, parts_with, set_switch, switched
from pretrain.engine.ranks import DTYPES, ParallelConfig, Ranks
from pretrain.engine.task import Batch, BatchSource, Task
from pretrain.engine.totals import Autocast, ForwardBackward
from pretrain.engine.zero.flat_step import FlatParameters, FlatStep
from pretrain.engine.zero.flops import FlopCount
from pretrain.engine.zero.layers import compiled_attention

log = logging.getLogger(__name__)

MARGINS_LINE = "worst errors, as shares of their limits:"

Partition = Callable[[nn.Module, Optimizer], tuple[Any, Optimizer]]
"""Hands a module and its optimizer to DeepSpeed. Returns its engine, and the optimizer that it now holds."""

# A pass's samples times the mean size of a parameter, from which an H100 is estimated to take longer over the
# pass than the host needs to launch it. `base` gets there at 512 pairs.
_DEVICE_BOUND_WORK = 3e8
# Below it, Triton uses no tensor cores.
_KERNEL_CAPABILITY = (8, 0)


def obstacle_to_flat_step(
    task: Task, config: TrainConfig, parallel: ParallelConfig, nodes: int, *, has_own_settings: bool
) -> str | None:
    """Why a run keeps DeepSpeed's own step, if it does."""
    parameters = list(task.module.parameters())
    if not task.fixed_shapes or not all(parameter.requires_grad for parameter in parameters):
        return "this task or model does not offer them"
    if parallel.stage == 3 or parallel.offload or (parallel.stage == 0 and parallel.precision == "fp16"):
        return "ZeRO stage 3, offload, and fp16 at stage 0 take DeepSpeed's own step"
    if config.flat_parameters == "always":
        return None
    if has_own_settings:
        return "the recipe's deepspeed section tunes DeepSpeed's own step"
    mean_size = sum(parameter.numel() for parameter in parameters) / len(parameters)
    if nodes > 1 and parallel.overlap and parallel.micro_batches[0] * mean_size >= _DEVICE_BOUND_WORK:
        return "between nodes, at this micro-batch, overlapping the exchange gains more"
    return None


class FastPaths:
    """The fast paths of a run. Every rank must call the three `choose` methods, in their order."""

    def __init__(self, task: Task, config: TrainConfig, parallel: ParallelConfig, ranks: Ranks) -> None:
        self._task, self._config, self._parallel, self._ranks = task, config, parallel, ranks
        autocasts = parallel.stage == 0 and parallel.precision != "fp32"
        self.model = Autocast(task.module, ranks.device, DTYPES[parallel.precision] if autocasts else None)
        self._pass = ForwardBackward(task, self.model)
        self._positions = np.arange(parallel.micro_batches[0])
        self._own_sizes = parallel.micro_batches[ranks.rank :: ranks.count]

        self.check = SelfCheck(self._pass, parallel, ranks)
        self.on: list[str] = []
        """The paths that are on, by their recipe keys."""
        self.compiled = False
        self.batches: BatchSource = task.batches
        self.kernel_was_faster: bool | None = None

    def choose_kernels(self, kernel_was_faster: bool | None) -> None:
        """Choose how the model computes. `kernel_was_faster` is from an earlier attempt that timed it."""
        module, check, self.kernel_was_faster = self._task.module, self.check, kernel_was_faster
        set_switch(module, "compiled", False)
        if self._is_offered("padded_heads"):
            with check.trial("padded_heads"):
                self._compare_with("padded_heads")
            self._switch_on_if_passed("padded_heads")

        insists = self._config.attention_kernel == "always"
        if self._is_offered("attention_kernel") and (insists or self._kernel_may_gain()):
            with check.trial("attention_kernel"):
                self._compare_with("attention_kernel")
                check.compare_probes()
                if not (insists or kernel_was_faster):
                    self.kernel_was_faster = self._kernel_is_faster()
            if insists or self.kernel_was_faster:
                self._switch_on_if_passed("attention_kernel")

        if parts_with(module, "compiled"):
            with check.trial("compile", required=self._config.compile == "always"):
                self._compare_with("compiled")
                with switched(module, True, ["compiled"]):  # with dropout, the layers are compiled anew
                    check.require_finite(check.result(self._batch))
            self.compiled = "compile" in check.passed
            set_switch(module, "compiled", self.compiled)

    def choose_flat_step(
        self, partition: Partition, clip_norm: float, *, has_own_settings: bool
    ) -> FlatStep | None:
        if not self._is_wanted("flat_parameters"):
            return None
        nodes = len(set(self._ranks.gather(socket.gethostname())))
        if obstacle := obstacle_to_flat_step(
            self._task, self._config, self._parallel, nodes, has_own_settings=has_own_settings
        ):
            log.info("no flat parameters and no CUDA graph: %s", obstacle)
            return None
        check = self.check
        with check.trial("flat_parameters"):
            reference, forward_flops = self._reference, self._count_flops()
            flat = FlatParameters(self._task.module, self._task.optimizer, self._ranks.count)
            check.agree()
            step = FlatStep(self._pass, flat, *partition(flat, flat.optimizer), clip_norm, self._ranks)
            with check.comparable():
                check.compare(step.result(self._batch, check.scales(self._batch)), reference)
            check.agree()
            expected = step.exchanged_plainly()
            check.compare_exchanged(step.exchanged(), expected)
        if "flat_parameters" not in check.passed:
            return None
        self.on.append("flat_parameters")
        step.forward_flops = forward_flops
        return step

    def choose_graphs(self, step: FlatStep | None) -> None:
        """Choose CUDA graphs, and the filler that they need."""
        for name in ("_batch", "_reference"):  # the run needs their memory
            vars(self).pop(name, None)
        check, insists = self.check, self._config.filler == "always"
        for_graphs = step and self._is_wanted("cuda_graph") and self._config.filler != "never"
        if not (self._task.fixed_shapes and (insists or for_graphs)):
            return
        with check.trial("filler"):
            filled = FilledBatches(self._task.batches, set(self._own_sizes) - {0})
            references = {size: check.reference(examples[0]) for size, examples in filled.examples.items()}
            self._compare_with_filler(filled, references)
        if "filler" not in check.passed:
            return
        if step and for_graphs:
            with check.trial("cuda_graph"):
                self._compare_with_a_graph(step, filled, references)
                captured = self._captured(step, filled, references)
            if "cuda_graph" in check.passed:
                step.graphs = captured
                self.on.append("cuda_graph")
        if insists or "cuda_graph" in self.on:
            self.batches = filled
            self.on.append("filler")

    def log_margins(self) -> None:
        if margins := ", ".join(f"{key} {share:.2f}" for key, share in self.check.passed.items()):
            log.info("%s %s", MARGINS_LINE, margins)

    def _is_wanted(self, key: str) -> bool:
        setting = getattr(self._config, key)
        return setting == "always" or (setting == "auto" and self._ranks.device.type == "cuda")

    def _is_offered(self, switch: str) -> bool:
        return self._is_wanted(switch) and bool(parts_with(self._task.module, switch))

    @cached_property
    def _batch(self) -> Batch:
        return self.check.on_device(self._task.batches[self._positions])

    @cached_property
    def _reference(self) -> Reference:
        return self.check.reference(self._positions)

    def _compare_with(self, switch: str) -> None:
        reference = self._reference
        with switched(self._task.module, True, [switch]), self.check.comparable():
            self.check.compare(self.check.result(self._batch), reference)

    def _switch_on_if_passed(self, switch: str) -> None:
        if switch in self.check.passed:
            set_switch(self._task.module, switch, True)
            self.on.append(switch)

    def _kernel_may_gain(self) -> bool:
        if self.kernel_was_faster is False or self._parallel.precision == "fp32":
            return False
        return torch.cuda.get_device_capability() >= _KERNEL_CAPABILITY

    def _kernel_is_faster(self) -> bool:
        with switched(self._task.module, True, ["attention_kernel"]):
            own = [self._seconds_of_a_pass()]
        own.append(self._seconds_without_the_kernel())
        self.check.agree()
        sums = self._ranks.sum(torch.tensor(own, device=self._ranks.device))
        kernel, plain = (1e3 * seconds / self._ranks.count for seconds in sums.tolist())
        log.info(f"a pass takes {kernel:.1f} ms with the attention kernel, and {plain:.1f} without")
        return kernel <= plain

    def _seconds_without_the_kernel(self) -> float:
        """Time torch's attention as it would train: compiled, if the layers are to be."""
        module = self._task.module
        if parts_with(module, "compiled"):
            # If the compiler fails, its own trial will say why.
            with suppress(Exception), compiled_attention(parts_with(module, "attention_kernel")):
                return self._seconds_of_a_pass()
        return self._seconds_of_a_pass()

    def _seconds_of_a_pass(self) -> float:
        work: Callable[[], Any] = partial(
            self._pass, MicroBatch(self._batch, True), self.check.scales(self._batch)
        )
        work()  # so that only a failure of the graph is passed over below
        if self._task.fixed_shapes and self._is_wanted("cuda_graph"):
            with suppress(RuntimeError):  # the graph's own trial will say why
                work, _ = graphs.record(work)  # or the host would be timed, and not the kernels
        return graphs.seconds_on_device(work)

    def _count_flops(self) -> float:
        with switched(self._task.module, False), torch.no_grad(), FlopCount() as flops:
            self._task.losses(self.model, self._batch)
        return flops.forward * sum(self._own_sizes) / len(self._positions)

    def _example(self, filled: FilledBatches, size: int, number: int, capacity: Sizes) -> Batch:
        """A filled batch on the device. Number 0 is the one that has a reference."""
        return self.check.on_device(filled.read(filled.examples[size][number]).filled(capacity))

    def _compare_with_filler(self, filled: FilledBatches, references: dict[int, Reference]) -> None:
        for size, (*_, largest) in filled.capacities.items():
            with self.check.comparable():
                result = self.check.result(self._example(filled, size, 0, largest))
            self.check.compare(result, references[size])

    def _compare_with_a_graph(
        self, step: FlatStep, filled: FilledBatches, references: dict[int, Reference]
    ) -> None:
        """Capture on one batch and replay on another, so that nothing of the first can be baked in."""
        for size, (smallest, *_) in filled.capacities.items():
            trial, batch = graphs.Graphs(step.add), self._example(filled, size, 0, smallest)
            with self.check.comparable():
                trial.capture(self._example(filled, size, 1, smallest))
                replayed = step.result(batch, self.check.scales(batch), trial)
            self.check.compare(replayed, references[size])

    def _captured(
        self, step: FlatStep, filled: FilledBatches, references: dict[int, Reference]
    ) -> graphs.Graphs:
        """Capture the graphs that train. From one seed, each must draw an ordinary pass's dropout masks."""
        gc.collect()  # an earlier graph that died later would free the cuBLAS workspace that these use
        captured = graphs.Graphs(step.add)
        for size in sorted(filled.capacities, reverse=True):  # the smaller ones reuse the largest's memory
            for seed, capacity in enumerate(reversed(filled.capacities[size])):
                captured.capture(self._example(filled, size, 1, capacity))
                batch = self._example(filled, size, 0, capacity)
                torch.manual_seed(seed)
                launched = references[size]._replace(result=self.check.result(batch))
                torch.manual_seed(seed)
                self.check.compare(step.result(batch, self.check.scales(batch), captured), launched)
        return captured
