"""Running a model over many examples: on a launcher's ranks, in a chosen precision, and with progress."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pretrain.common.environment import Launch
from pretrain.engine.data.loader import MicroBatch, load_epoch
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import BatchSource

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_LOGS = 30


@contextmanager
def running(model: nn.Module | None = None, precision: str = "fp32") -> Iterator[Ranks]:
    """Join the launcher's ranks, if there is one, and put `model` on this rank's device.

    Results are computed in fp32, as the Python methods do, unless `precision` is bf16.
    """
    joining: Any = nullcontext()
    if Launch.from_environment().launched:  # a lone process needs no DeepSpeed, which takes seconds to import
        from pretrain.engine.zero.setup import joined_ranks

        joining = joined_ranks()
    with joining as joined:
        ranks = joined or Ranks.alone()
        if model is not None:
            model.to(ranks.device)
        with torch.autocast(ranks.device.type, torch.bfloat16, enabled=precision == "bf16"):
            yield ranks


def with_progress(items: Iterable[T], total: int, unit: str, ranks: Ranks) -> Iterator[T]:
    """Yield `items`, and show the main rank's progress: a bar on a terminal, or else a line now and then."""
    with ranks.progress_bar(total, unit, leave=False) as bar:
        logged = time.monotonic()
        for done, item in enumerate(items):
            if bar.disable and time.monotonic() > logged + _SECONDS_BETWEEN_LOGS:
                log.info(f"{done / total:.0%} done")
                logged = time.monotonic()
            yield item
            bar.update()


def epoch_with_progress(
    batches: BatchSource, batch_size: int, ranks: Ranks, workers: int | None = None
) -> Iterator[MicroBatch]:
    """Yield this rank's batches of one pass over all examples."""
    steps = math.ceil(len(batches) / (batch_size * ranks.count))
    return with_progress(load_epoch(batches, batch_size, ranks, workers), steps, "batch", ranks)


def map_examples(
    measure: Callable[[Any], Tensor],
    batches: BatchSource,
    ranks: Ranks,
    batch_size: int,
    workers: int | None = None,
) -> Tensor:
    """Collect the rows [B, n] that `measure` gives for each batch, as [examples, n] on every rank.

    A batch says which examples it holds in a tensor `numbers`.
    """
    results = None
    for batch, counted in epoch_with_progress(batches, batch_size, ranks, workers):
        rows = measure(batch).double()
        if results is None:
            results = rows.new_zeros(len(batches), rows.shape[1])
        if counted:
            results[batch.numbers] = rows
    assert results is not None
    return ranks.sum(results).cpu()
