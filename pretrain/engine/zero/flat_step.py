"""The optimizer step over flat parameters: a few dozen launches, and no wait for the device.

DeepSpeed partitions the flat parameters, keeps their fp32 masters and gathers the updated weights. Its hooks
and its own step cost the host more than the step costs a GPU, so the gradients go round them.
"""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.fast.graphs import Graphs
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Batch
from pretrain.engine.totals import COUNT, ForwardBackward, PassResult, target_counts
from pretrain.engine.zero.quiet_deepspeed import deepspeed

log = logging.getLogger(__name__)

ALIGNMENT = 128
"""In elements: where each parameter, and each rank's share, may begin. cuBLAS and NCCL want 16 bytes."""


class FlatParameters(nn.Module):
    """A few flat parameters that DeepSpeed partitions in the model's place. The model computes on views."""

    def __init__(self, module: nn.Module, optimizer: Optimizer, rank_count: int) -> None:
        super().__init__()
        names = {parameter: name for name, parameter in module.named_parameters()}
        groups = [group for group in optimizer.param_groups if group["params"]]
        self._places: dict[str, tuple[int, int, torch.Size]] = {}
        self._lengths = []
        for number, group in enumerate(groups):
            length = 0
            for parameter in group["params"]:
                self._places[names[parameter]] = number, length, parameter.shape
                length += parameter.numel() + -parameter.numel() % ALIGNMENT
            self._lengths.append(length + -length % (ALIGNMENT * rank_count))
        self.groups = nn.ParameterList(self.join(dict(module.named_parameters())))
        self.optimizer = copy.copy(optimizer)
        """The model's own, with the same settings, but over the flat parameters."""
        self.optimizer.state = defaultdict(dict)
        self.optimizer.param_groups = [
            group | {"params": [flat]} for group, flat in zip(groups, self.groups, strict=True)
        ]

    def split(self, flats: Sequence[Tensor]) -> dict[str, Tensor]:
        """Views by parameter name, of tensors laid out like `groups`."""
        return {
            name: flats[group].detach()[start : start + shape.numel()].view(shape)
            for name, (group, start, shape) in self._places.items()
        }

    @torch.no_grad()
    def join(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        like = values[next(iter(self._places))]
        flats = [like.new_zeros(length) for length in self._lengths]
        for name, view in self.split(flats).items():
            view.copy_(values[name])
        return flats


class FlatStep:
    """An optimizer step over `flat`, which DeepSpeed's `engine` has partitioned.

    From its construction on, the model's parameters are views of the flat ones.
    """

    def __init__(
        self,
        one_pass: ForwardBackward,
        flat: FlatParameters,
        engine: Any,
        optimizer: Optimizer,
        clip_norm: float,
        ranks: Ranks,
    ) -> None:
        self._pass, self._optimizer, self._clip_norm, self._ranks = one_pass, optimizer, clip_norm, ranks
        self._zero = engine.optimizer if engine.zero_optimization_stage() else None
        self._scaler = engine.optimizer.loss_scaler if engine.fp16_enabled() else None
        self._accumulates = engine.gradient_accumulation_steps() > 1
        self._masters = [group["params"][0] for group in optimizer.param_groups]
        self._is_sharded = bool(self._zero) and ranks.count > 1
        for name, view in flat.split(list(flat.groups)).items():
            one_pass.parameters[name].data = view

        # A CUDA graph adds to these in place, and returns nothing that its next replay could overwrite.
        lengths = [len(group) for group in flat.groups]
        self._gradient = flat.groups[0].new_zeros(sum(lengths))
        self._group_gradients = self._gradient.split(lengths)
        views = flat.split(self._group_gradients)
        self._gradient_views = tuple(views[name] for name in one_pass.parameters)
        self._sums = torch.zeros(len(one_pass.names), 3, device=ranks.device)
        self._scales = torch.zeros(len(one_pass.names), device=ranks.device)
        self._loss_weights = torch.tensor([*one_pass.task.factors.values()], device=ranks.device)
        self.graphs: Graphs | None = None
        self.forward_flops = 0.0
        """The FLOPs of this rank's forward passes in a usual step, without filler."""

    def __call__(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """Take a step. Returns this rank's totals, and the gradient's norm: not finite if it was skipped."""
        loss_scale = float(self._scaler.cur_scale) if self._scaler else 1.0
        counts = target_counts(micro_batches, self._pass.names, self._ranks.device)
        self._start(self._loss_weights * loss_scale / self._ranks.sum(counts.clone()).clamp(min=1))
        for micro_batch in micro_batches:
            if not (self.graphs and micro_batch.counted and self.graphs.replay(micro_batch.batch)):
                self._add_without_graph(micro_batch)
        totals = self._sums.clone()
        totals[:, COUNT].add_(counts)
        return totals, self._update(self.exchanged(), loss_scale)

    def add(self, batch: Batch, *, counted: bool = True) -> None:
        """Run one forward and backward pass, and add it to the step's sums and gradient."""
        sums, gradients = self._pass(MicroBatch(batch, counted), self._scales)
        self._sums += sums
        (torch._foreach_add_ if self._accumulates else torch._foreach_copy_)(self._gradient_views, gradients)

    def result(self, batch: Batch, scales: Tensor, graphs: Graphs | None = None) -> PassResult:
        """Run `batch` alone, for the self-check. The next pass overwrites the result."""
        self._gradient.zero_()
        self._start(scales)
        if not graphs:
            self.add(batch)
        elif not graphs.replay(batch):
            raise ValueError("two batches of one capacity differ in shape")
        return PassResult(self._sums, self._gradient_views)

    def exchanged(self) -> Tensor:
        """Sum the gradient over the ranks. Returns this rank's share, with all groups end to end."""
        if not self._is_sharded:
            return self._ranks.sum(self._gradient)
        share = self._gradient.new_empty(len(self._gradient) // self._ranks.count)
        for own, whole in zip(self._by_group(share), self._group_gradients, strict=True):
            dist.reduce_scatter_tensor(own, whole)
        return share

    def exchanged_plainly(self) -> Tensor:
        """Do what `exchanged` does by an all-reduce, for the self-check."""
        sums = [self._ranks.sum(whole.clone()) for whole in self._group_gradients]
        if self._is_sharded:
            sums = [whole.chunk(self._ranks.count)[self._ranks.rank] for whole in sums]
        return torch.cat(sums)

    def _start(self, scales: Tensor) -> None:
        self._scales.copy_(scales)
        self._sums.zero_()
        if self._accumulates:
            self._gradient.zero_()

    def _add_without_graph(self, micro_batch: MicroBatch) -> None:
        # A batch that fits no capacity is too rare to repay a compilation, which all ranks would wait for.
        with torch.compiler.set_stance("force_eager") if self.graphs else nullcontext():
            try:
                return self.add(micro_batch.batch, counted=micro_batch.counted)
            except torch.OutOfMemoryError:
                if not self.graphs:
                    raise
        log.warning("a large batch needs the memory of the CUDA graphs, so this rank goes on without them")
        self.graphs = None
        torch.cuda.empty_cache()
        return self.add(micro_batch.batch, counted=micro_batch.counted)

    def _by_group(self, share: Tensor) -> Sequence[Tensor]:
        return share.split([len(master) for master in self._masters])

    @torch.no_grad()
    def _update(self, share: Tensor, loss_scale: float) -> Tensor:
        share = share.float()
        # By rows, as a CPU would add up millions of squares one after another, and lose the small ones.
        squares = torch.linalg.vector_norm(share.view(-1, ALIGNMENT), dim=1).square().sum()
        norm = (self._ranks.sum(squares) if self._is_sharded else squares).sqrt() / loss_scale
        divisor = (norm / (self._clip_norm or math.inf)).clamp(min=1) * loss_scale
        for master, gradient in zip(self._masters, self._by_group(share), strict=True):
            master.grad = gradient

        optimizer: Any = self._optimizer
        if optimizer.defaults.get("fused"):  # its kernel divides, or skips, by what is on the device
            optimizer.grad_scale, optimizer.found_inf = divisor, (~(norm < math.inf)).float()
            optimizer.step()
        elif math.isfinite(norm.item()):
            share.div_(divisor)
            optimizer.step()
        for master in self._masters:
            master.grad = None
        if self._scaler:
            self._scaler.update_scale(not math.isfinite(norm.item()))
        if self._zero:
            self._gather_weights(self._zero)
        return norm

    def _gather_weights(self, zero: Any) -> None:
        for partitions, master in zip(zero.parallel_partitioned_bit16_groups, self._masters, strict=True):
            partitions[self._ranks.rank].copy_(master)
        deepspeed.runtime.utils.all_gather_dp_groups(
            zero.bit16_groups_flat,
            zero.parallel_partitioned_bit16_groups,
            zero.real_dp_process_group,
            zero.nccl_start_alignment_factor,
            zero.allgather_bucket_size,
        )
