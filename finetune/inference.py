"""One pass over a set of examples, shared among any number of ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pretrain.engine.data.loader import load_epoch
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import BatchSource


def map_examples(
    measure: Callable[[Any], Tensor],
    batches: BatchSource,
    ranks: Ranks,
    batch_size: int,
    workers: int | None = None,
) -> Tensor:
    """The rows [B, n] that `measure` gives for each batch, as [examples, n] on every rank.

    A batch says which examples it holds in a tensor `numbers`.
    """
    results = None
    with ranks.progress_bar(len(batches), "example", leave=False) as bar:
        for batch, counted in load_epoch(batches, batch_size, ranks, workers):
            rows = measure(batch).double()
            if results is None:
                results = rows.new_zeros(len(batches), rows.shape[1])
            if counted:
                results[batch.numbers] = rows
            bar.update(min(batch_size * ranks.count, len(batches) - bar.n))
    assert results is not None
    return ranks.sum(results).cpu()
