"""The interface between the training loop and anything that it trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from pretrain.engine.ranks import Ranks

Forward = Callable[..., Any]
"""The module as the engine has wrapped it. Call this, never the module itself."""


class Term(NamedTuple):
    """One loss and its correct predictions, each summed in fp32 over a batch's targets."""

    loss: Tensor
    correct: Tensor | None = None
    count: Tensor | None = None  # type: ignore[assignment]
    """The number of targets, only where the forward pass picks them, so that the batch cannot count them."""


Losses = Callable[[Forward, Any], Mapping[str, Term | Tensor]]
"""Runs a forward pass. Returns a `Term` for each loss, and a count for each counter that the batch lacks."""


class Batch(Protocol):
    """The input of one forward pass: a named tuple, at any depth, of tensors and plain values."""

    @property
    def counts(self) -> Mapping[str, int]:
        """How many targets each loss has here, and the counters that the batch knows."""


class FillableBatch(Batch, Protocol):
    """A batch that filler can bring to fixed shapes, without changing any loss or gradient."""

    def sizes(self) -> Mapping[str, int]:
        """The sizes that vary between batches of equally many samples.

        A name that ends in `_width` is a maximum over the samples, and any other a sum.
        """

    def filled(self, capacity: Mapping[str, int], /) -> Self:
        """Pad the batch to shapes that follow from `capacity` alone, which is nowhere below `sizes`."""


class BatchSource(Protocol):
    """An endless stream of samples, each a function of its position alone."""

    def __len__(self) -> int:
        """The number of samples in one epoch."""

    def __getitem__(self, positions: NDArray[np.int64], /) -> Batch:
        """Build the batch of the samples at these positions."""


@dataclass
class Task:
    """A job for the training loop: a module, its batches and losses, an optimizer and a schedule."""

    module: nn.Module
    """The model. For ZeRO, every pass must use the same parameters in the same order, on every rank."""
    batches: BatchSource
    losses: Losses
    weights: Mapping[str, float]
    """Each loss's factor in the total, by name."""
    optimizer: Optimizer
    schedule: Callable[[int], float]
    """The learning rate of each step, counted from 1."""
    fingerprints: dict[str, str]
    """A hash of the content behind each data setting. A resume with other data is refused."""
    save_config: Callable[[Path], None]
    """Writes all but the weights into a folder, which makes every checkpoint a loadable model."""
    validate: Callable[[Forward, Ranks], dict[str, float]] | None = None
    """Computes the validation metrics. Every rank calls it, and must return the same."""
    maximised: str | None = None
    """The name of a validation metric. The model with the highest is exported, instead of the last."""
    counters: Sequence[str] = ()
    """Counts that are no losses. Each is logged for every step, and summed over every epoch."""
    group_size: int = 1
    """A loss may compare the samples of a group: each run of this many from the start of a step. A step is
    cut only between groups, so this must divide the batch size, and not exceed the micro-batch size."""
    fixed_shapes: bool = False
    """Allows flat parameters and CUDA graphs. Each batch is then a `FillableBatch` whose `counts` name every
    loss, and `losses` works on its tensors alone, without ever reading a value back from the device."""
    adjustable: Sequence[str] = ("*dropout*", "*max_tokens", "extractor.settings.*", "extractor.signature*")
    """Patterns for the keys of `config.json` that a branch may change: the weights keep their meaning."""

    @property
    def factors(self) -> dict[str, float]:
        """The weight of each loss, and then a 0 for each counter, as the rows of a step's totals."""
        return {**self.weights, **dict.fromkeys(self.counters, 0.0)}
