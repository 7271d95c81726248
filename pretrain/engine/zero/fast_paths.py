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
from pretrain.engine.fast.capacities import FilledBatches
from pretrain.engine.fast.passes import Autocast, Pass
from pretrain.engine.fast.self_check import SWITCHES, SelfCheck, parts_with, switched
from pretrain.engine.parallel import ParallelConfig
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Batch, BatchSource, Task
from pretrain.engine.zero.flat_step import FlatParameters, FlatStep
from pretrain.engine.zero.flops import DTYPES, FlopCount

log = logging.getLogger(__name__)

Partition = Callable[[nn.Module, Optimizer], tuple[Any, Optimizer]]
"""Hands a module and its optimizer to DeepSpeed. Returns its engine, and the optimizer that it now holds."""

# A pass's samples times the mean size of a parameter, from which an H100 is estimated to take longer over the
# pass than the host needs to launch it. `base` gets there at 512 pairs.
_DEVICE_BOUND_WORK = 3e8


def overlap_gains_more(layout: ParallelConfig, nodes: int, samples: int, mean_parameter_size: float) -> bool:
    """Between nodes the exchange is slow, and worth hiding behind a backward pass that is slower still."""
    return nodes > 1 and layout.overlap and samples * mean_parameter_size >= _DEVICE_BOUND_WORK


def obstacle_to_flat_step(
    task: Task, config: TrainConfig, layout: ParallelConfig, nodes: int, samples: int, *, tuned_by_hand: bool
) -> str | None:
    """Why a run with micro-batches of `samples` keeps DeepSpeed's own step, if it does."""
    parameters = list(task.module.parameters())
    if not task.fixed_shapes or not all(parameter.requires_grad for parameter in parameters):
        return "this task or model does not offer them"
    if layout.stage == 3 or layout.offload or (layout.stage == 0 and layout.precision == "fp16"):
        return "ZeRO stage 3, offload, and fp16 at stage 0 take DeepSpeed's own step"
    if config.flat_parameters == "always":
        return None
    if tuned_by_hand:
        return "the recipe's deepspeed section tunes DeepSpeed's own step"
    mean_size = sum(parameter.numel() for parameter in parameters) / len(parameters)
    if overlap_gains_more(layout, nodes, samples, mean_size):
        return "between nodes, at this micro-batch, overlapping the exchange gains more"
    return None


class FastPaths:
    """The paths that are on. Every rank must call the three `choose` methods, in their order."""

    def __init__(self, task: Task, config: TrainConfig, layout: ParallelConfig, ranks: Ranks) -> None:
        self._task, self._config, self._layout, self._ranks = task, config, layout, ranks
        self._dtype = DTYPES[layout.precision]
        autocasts = layout.stage == 0 and layout.precision != "fp32"
        self.model = Autocast(task.module, ranks.device, self._dtype if autocasts else None)
        self._pass = Pass(task, self.model)
        self._check = SelfCheck(self._pass, layout.precision, ranks)
        self._largest_share = layout.micro_batches[0]
        self._own_shares = layout.micro_batches[ranks.rank :: ranks.count]

        self.on: list[str] = []
        """By their recipe keys."""
        self.batches: BatchSource = task.batches
        self.kernel_was_faster: bool | None = None
        self.forward_flops = 0.0
        """Of this rank in a usual step, without filler. Counted only for the flat step."""

    def choose_kernels(self, kernel_was_faster: bool | None) -> None:
        """`kernel_was_faster` is what an earlier attempt of this run found, if it timed the kernel."""
        check, self.kernel_was_faster = self._check, kernel_was_faster
        if self._is_offered("padded_heads"):
            with check.trial("padded_heads"):
                self._compare_with("padded_heads")
            self._switch_on_if_passed("padded_heads")

        insists = self._config.attention_kernel == "always"
        may_gain = kernel_was_faster is not False and self._layout.precision != "fp32"
        if self._is_offered("attention_kernel") and (insists or may_gain):
            with check.trial("attention_kernel"):
                self._compare_with("attention_kernel")
                if not (insists or kernel_was_faster):
                    self.kernel_was_faster = self._kernel_is_faster()
                if insists or self.kernel_was_faster:  # now as it will train: with dropout, and compiled
                    with switched(self._task.module, {"attention_kernel": True}):
                        check.require_finite(check.result(self._batch))
            if insists or self.kernel_was_faster:
                self._switch_on_if_passed("attention_kernel")

    def choose_flat_step(
        self, partition: Partition, clip_norm: float, *, tuned_by_hand: bool
    ) -> FlatStep | None:
        if not self._is_wanted("flat_parameters"):
            return None
        nodes = len(set(self._ranks.gather(socket.gethostname())))
        if obstacle := obstacle_to_flat_step(
            self._task, self._config, self._layout, nodes, self._largest_share, tuned_by_hand=tuned_by_hand
        ):
            log.info("no flat parameters and no CUDA graph: %s", obstacle)
            return None
        check = self._check
        with check.trial("flat_parameters"):
            plain = check.plain_result(self._batch)
            self.forward_flops = self._count_flops()
            flat = FlatParameters(self._task.module, self._task.optimizer, self._ranks.count)
            check.agree()
            step = FlatStep(self._pass, flat, *partition(flat, flat.optimizer), clip_norm, self._ranks)
            with check.without_dropout():
                check.compare(step.result(self._batch, check.scales(self._batch)), plain)
            check.agree()
            expected = step.exchanged_plainly()
            check.compare_exchanged(step.exchanged(), expected)
        if "flat_parameters" not in check.passed:
            return None
        self.on.append("flat_parameters")
        return step

    def choose_graphs(self, step: FlatStep | None) -> None:
        """And the filler that they need."""
        check, insists = self._check, self._config.filler == "always"
        for_graphs = step and self._is_wanted("cuda_graph") and self._config.filler != "never"
        if not (self._task.fixed_shapes and (insists or for_graphs)):
            return
        with check.trial("filler"):
            filled = FilledBatches(self._task.batches, set(self._own_shares) - {0})
            self._compare_with_filler(filled)
        if "filler" not in check.passed:
            return
        if step and for_graphs:
            with check.trial("cuda_graph"):
                self._compare_with_a_graph(step, filled)
                captured = self._captured(step, filled)
            if "cuda_graph" in check.passed:
                step.graphs = captured
                self.on.append("cuda_graph")
        if insists or "cuda_graph" in self.on:
            self.batches = filled
            self.on.append("filler")

    def _is_wanted(self, key: str) -> bool:
        setting = getattr(self._config, key)
        return setting == "always" or (setting == "auto" and self._ranks.device.type == "cuda")

    def _is_offered(self, switch: str) -> bool:
        return self._is_wanted(switch) and bool(parts_with(self._task.module, switch))

    def _on_device(self, batch: Batch) -> Batch:
        """The first batch takes the model along, in the form that DeepSpeed would give it."""
        self._task.module.to(self._ranks.device, self._dtype if self._layout.stage else None)
        return self._check.on_device(batch)

    @cached_property
    def _batch(self) -> Batch:
        return self._on_device(self._task.batches[np.arange(self._largest_share)])

    def _compare_with(self, switch: str) -> None:
        plain = self._check.plain_result(self._batch)
        with switched(self._task.module, {switch: True}), self._check.without_dropout():
            self._check.compare(self._check.result(self._batch), plain)
        self._check.compare_probes(switch, self._dtype)

    def _switch_on_if_passed(self, switch: str) -> None:
        if switch in self._check.passed:
            for part in parts_with(self._task.module, switch):
                setattr(part, switch, True)
            self.on.append(switch)

    def _kernel_is_faster(self) -> bool:
        seconds = []
        for value in (True, False):
            with switched(self._task.module, {"attention_kernel": value}):
                seconds.append(self._seconds_of_a_pass() / self._ranks.count)
        self._check.agree()
        kernel, plain = self._ranks.sum(torch.tensor(seconds, device=self._ranks.device)).tolist()
        log.info(
            f"a pass takes {1e3 * kernel:.1f} ms with the attention kernel, and {1e3 * plain:.1f} without"
        )
        return kernel <= plain

    def _seconds_of_a_pass(self) -> float:
        work: Callable[[], Any] = partial(
            self._pass, MicroBatch(self._batch, True), self._check.scales(self._batch)
        )
        with torch.compiler.set_stance("force_eager"):
            if self._task.fixed_shapes and self._is_wanted("cuda_graph"):
                with suppress(RuntimeError):  # the graph's own self-check will say why
                    work, _ = graphs.record(work)  # or the host would be timed, and not the kernels
            return graphs.seconds_on_device(work)

    def _count_flops(self) -> float:
        plain = switched(self._task.module, dict.fromkeys(SWITCHES, False))
        with plain, torch.no_grad(), FlopCount() as flops:
            self._task.losses(self.model, self._batch)
        return flops.forward * sum(self._own_shares) / self._largest_share

    def _compare_with_filler(self, filled: FilledBatches) -> None:
        for count, (*_, largest) in filled.capacities.items():
            batch = filled.example(count, 0)
            plain = self._check.plain_result(self._on_device(batch))
            with self._check.without_dropout():
                self._check.compare(self._check.result(self._on_device(batch.filled(largest))), plain)

    def _compare_with_a_graph(self, step: FlatStep, filled: FilledBatches) -> None:
        """Captured on one batch and replayed on another, so that nothing of the first can be baked in."""
        for count, (capacity, *_) in filled.capacities.items():
            first, second = (filled.example(count, number) for number in (0, 1))
            plain, scales = self._check.plain_result(self._on_device(second)), self._check.scales(second)
            trial = graphs.Graphs(step.add)
            with self._check.without_dropout():
                trial.capture(self._on_device(first.filled(capacity)))
                replayed = step.result(self._on_device(second.filled(capacity)), scales, trial)
            self._check.compare(replayed, plain)

    def _captured(self, step: FlatStep, filled: FilledBatches) -> graphs.Graphs:
        """The graphs that train. From one seed, each must draw the dropout masks of an ordinary pass."""
        gc.collect()  # an earlier graph that died later would free the cuBLAS workspace that these use
        captured = graphs.Graphs(step.add)
        for count, capacities in filled.capacities.items():
            examples = [filled.example(count, number) for number in (0, 1)]
            for seed, capacity in enumerate(reversed(capacities)):  # the smaller reuses the larger's memory
                first, second = (self._on_device(example.filled(capacity)) for example in examples)
                captured.capture(first)
                torch.manual_seed(seed)
                launched = self._check.result(second)
                torch.manual_seed(seed)
                self._check.compare(step.result(second, self._check.scales(second), captured), launched)
        return captured
