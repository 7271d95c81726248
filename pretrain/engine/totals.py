"""Loss sums and target counts as tensors, and the figures that a log shows for them."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from pretrain.engine.loader import MicroBatch, load_steps
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import BatchSource, Forward, Losses

# Totals are [losses, 3]: for each named loss its sum, its correct guesses and its count of targets.
LOSS, CORRECT, COUNT = range(3)


def target_counts(micro_batches: Sequence[MicroBatch], names: Iterable[str], device: torch.device) -> Tensor:
    counts = [sum(batch.counts[name] for batch, counted in micro_batches if counted) for name in names]
    return torch.tensor(counts, dtype=torch.float32).to(device, non_blocking=True)


def loss_sums(losses: Losses, model: Forward, micro_batch: MicroBatch, names: Iterable[str]) -> Tensor:
    """The first two columns of the totals."""
    terms = losses(model, micro_batch.batch)
    sums = torch.stack([value for name in names for value in terms[name]]).view(-1, 2)
    return sums if micro_batch.counted else sums * 0


def figures(totals: Sequence[Sequence[float]], weights: Mapping[str, float]) -> dict[str, float]:
    """The weighted loss, and the mean loss and accuracy of each term that had targets."""
    result = {"loss": 0.0}
    for (name, weight), (loss, correct, count) in zip(weights.items(), totals, strict=True):
        if weight and count:
            result["loss"] += weight * loss / count
            result[f"{name}_loss"] = loss / count
            result[f"{name}_accuracy"] = correct / count
    return result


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
) -> dict[str, float]:
    """The figures over one epoch of `source`, each sample counted once."""
    totals = torch.zeros(len(weights), 3, dtype=torch.float64, device=ranks.device)
    batch_size = micro_batch_size * ranks.count
    for (micro_batch,) in load_steps(
        source, range(len(source)), batch_size, micro_batch_size, ranks, workers
    ):
        totals[:, :COUNT] += loss_sums(losses, model, micro_batch, weights)
        totals[:, COUNT] += target_counts([micro_batch], weights, ranks.device)
    return figures(ranks.sum(totals).tolist(), weights)
