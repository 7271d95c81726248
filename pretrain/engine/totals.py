"""A task's losses in the engine: their sums and counts in one tensor, their gradient, and their means."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain.common.devices import to_device
from pretrain.engine.data.loader import MicroBatch
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward, Losses, Task, Term

# Totals are [losses, 3]: for each named loss its sum, its correct guesses and its count of targets.
# Counters follow as further rows, with a count alone.
LOSS, CORRECT, COUNT = range(3)


def target_counts(micro_batches: Sequence[MicroBatch], names: Iterable[str], device: torch.device) -> Tensor:
    """Count each loss's targets on this rank, as far as they are known before the forward pass."""
    counts = [sum(batch.counts.get(name, 0) for batch, counted in micro_batches if counted) for name in names]
    return to_device(counts, device)


def loss_sums(losses: Losses, model: Forward, micro_batch: MicroBatch, names: Iterable[str]) -> Tensor:
    """Run a forward pass, and return its totals, with only those counts that the pass itself decides."""
    terms = losses(model, micro_batch.batch)
    zero = next(term.loss for term in terms.values() if isinstance(term, Term)).new_zeros(())

    def row(name: str) -> tuple[Tensor, Tensor, Tensor]:
        term = terms.get(name, zero) if name in micro_batch.batch.counts else terms[name]
        if not isinstance(term, Term):
            return zero, zero, term.float()
        correct = zero + math.nan if term.correct is None else term.correct
        return term.loss, correct, zero if term.count is None else term.count.float()

    sums = torch.stack([value for name in names for value in row(name)]).view(-1, 3)
    return sums if micro_batch.counted else sums * 0


def weighted_loss(sums: Tensor, scales: Tensor) -> Tensor:
    loss = (sums[:, LOSS] * scales).sum()
    # The factor is 1, or NaN: an infinite loss can have a finite gradient, and must be skipped too.
    return loss * (1 + 0 * loss.detach())


class Autocast(nn.Module):
    """A module as a task calls it: under autocast if there is a `dtype`, and else as it is."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.module, self._device_type, self._dtype = module, device.type, dtype

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if not self._dtype:
            return self.module(*inputs, **options)
        # A cached cast would be left out of a CUDA graph, and so go stale with the first update.
        with torch.autocast(self._device_type, self._dtype, cache_enabled=False):
            return self.module(*inputs, **options)


class PassResult(NamedTuple):
    """The outcome of a forward and backward pass."""

    sums: Tensor  # [losses and counters, 3]
    gradients: tuple[Tensor, ...]


class ForwardBackward:
    """A task's forward and backward pass outside DeepSpeed's hooks, which returns the gradients."""

    def __init__(self, task: Task, model: Autocast) -> None:
        self.task, self.model = task, model
        self.names = list(task.factors)
        self.parameters = {name: each for name, each in task.module.named_parameters() if each.requires_grad}

    def __call__(self, micro_batch: MicroBatch, scales: Tensor) -> PassResult:
        """Run it, with a factor in `scales` for each of `names`. Gradients follow `parameters`."""
        sums = loss_sums(self.task.losses, self.model, micro_batch, self.names)
        parameters = list(self.parameters.values())
        gradients = torch.autograd.grad(weighted_loss(sums, scales), parameters, materialize_grads=True)
        return PassResult(sums.detach(), gradients)


def mean_metrics(
    totals: Sequence[Sequence[float]], weights: Mapping[str, float], counters: Sequence[str] = ()
) -> dict[str, float]:
    """The weighted loss, the mean loss and accuracy of each term that had targets, and the counters."""
    result = {"loss": 0.0}
    for (name, weight), (loss, correct, count) in zip(weights.items(), totals[: len(weights)], strict=True):
        if weight and count:
            result["loss"] += weight * loss / count
            result[f"{name}_loss"] = loss / count
            if not math.isnan(correct):
                result[f"{name}_accuracy"] = correct / count
    return result | {
        name: int(row[COUNT]) for name, row in zip(counters, totals[len(weights) :], strict=True)
    }


@torch.no_grad()
def summed_totals(
    losses: Losses, model: Forward, micro_batches: Iterable[MicroBatch], names: Collection[str], ranks: Ranks
) -> list[list[float]]:
    """Run the forward pass of each batch, and add up the totals of all ranks."""
    totals = torch.zeros(len(names), 3, dtype=torch.float64, device=ranks.device)
    for micro_batch in micro_batches:
        totals += loss_sums(losses, model, micro_batch, names)
        totals[:, COUNT] += target_counts([micro_batch], names, ranks.device)
    return ranks.sum(totals).tolist()
