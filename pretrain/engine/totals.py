"""Loss sums and target counts as tensors, and the figures that a log shows for them."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from pretrain.engine.data.loader import MicroBatch, load_epoch
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import BatchSource, Forward, Losses, Term

# Totals are [losses, 3]: for each named loss its sum, its correct guesses and its count of targets.
# Tallies follow as further rows, with a count alone.
LOSS, CORRECT, COUNT = range(3)


def target_counts(micro_batches: Sequence[MicroBatch], names: Iterable[str], device: torch.device) -> Tensor:
    """Those known before the forward pass."""
    counts = [sum(batch.counts.get(name, 0) for batch, counted in micro_batches if counted) for name in names]
    return torch.tensor(counts, dtype=torch.float32).to(device, non_blocking=True)


def loss_sums(losses: Losses, model: Forward, micro_batch: MicroBatch, names: Iterable[str]) -> Tensor:
    """The totals of one pass, with only those counts that the pass itself decides."""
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


def figures(
    totals: Sequence[Sequence[float]], weights: Mapping[str, float], tallies: Sequence[str] = ()
) -> dict[str, float]:
    """The weighted loss, the mean loss and accuracy of each term that had targets, and the tallies."""
    result = {"loss": 0.0}
    for (name, weight), (loss, correct, count) in zip(weights.items(), totals[: len(weights)], strict=True):
        if weight and count:
            result["loss"] += weight * loss / count
            result[f"{name}_loss"] = loss / count
            if not math.isnan(correct):
                result[f"{name}_accuracy"] = correct / count
    return result | {name: int(row[COUNT]) for name, row in zip(tallies, totals[len(weights) :], strict=True)}


@torch.no_grad()
def evaluate(
    model: Forward,
    ranks: Ranks,
    *,
    source: BatchSource,
    losses: Losses,
    weights: Mapping[str, float],
    micro_batch_size: int,
    workers: int | None = None,
    group_size: int = 1,
) -> dict[str, float]:
    """The figures over one epoch of `source`, each sample counted once."""
    totals = torch.zeros(len(weights), 3, dtype=torch.float64, device=ranks.device)
    for micro_batch in load_epoch(source, micro_batch_size, ranks, workers, group_size):
        totals += loss_sums(losses, model, micro_batch, weights)
        totals[:, COUNT] += target_counts([micro_batch], weights, ranks.device)
    return figures(ranks.sum(totals).tolist(), weights)
