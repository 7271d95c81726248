"""What the engine asks of anything that it trains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from pretrain.engine.ranks import Ranks

Forward = Callable[..., Any]
"""The module as the engine has wrapped it. Call this, never the module itself."""


class Term(NamedTuple):
    """One named loss on one batch: fp32 sums over its targets."""

    loss: Tensor
    correct: Tensor


Losses = Callable[[Forward, Any], Mapping[str, Term]]


class Batch(Protocol):
    """A named tuple, at any depth, of tensors and plain values."""

    @property
    def counts(self) -> Mapping[str, int]:
        """How many targets each loss has here."""


class BatchSource(Protocol):
    """An endless stream of samples, each a function of its position alone."""

    def __len__(self) -> int:
        """The samples in one epoch."""

    def __getitem__(self, positions: NDArray[np.int64], /) -> Batch: ...


@dataclass
class Task:
    module: nn.Module
    batches: BatchSource
    losses: Losses
    weights: Mapping[str, float]
    optimizer: Optimizer
    schedule: Callable[[int], float]
    """The learning rate of each step, counted from 1."""
    fingerprints: dict[str, str]
    """A hash of the content behind each data setting. A resume with other data is refused."""
    describe: Callable[[Path], None]
    """Writes all but the weights into a folder, which makes every checkpoint a loadable model."""
    validate: Callable[[Forward, Ranks], dict[str, float]] | None = None
