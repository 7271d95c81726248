"""A few fixed capacities, taken from the data, and the batches that filler brings to them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pretrain.engine.cluster.watchdog import note_progress
from pretrain.engine.task import Batch, BatchSource, FillableBatch

Sizes = Mapping[str, int]

PROBED_BATCHES = 32

# For each capacity: how many standard deviations a sum may lie above its mean, and how far a width may exceed
# the widest seen. The first holds about 90% of batches. The others lie close together, as all ranks wait for
# the one with the most rows, and their graphs share the memory of the largest.
_MARGINS = ((2, 0), (2.5, 0), (3, 0), (3.75, 8), (5.5, 8))


def fits(sizes: Sizes, capacity: Sizes) -> bool:
    return all(size <= capacity[name] for name, size in sizes.items())


def capacities_of(probed: Sequence[Sizes]) -> list[Sizes]:
    """Derive the capacities, the smallest first, from the sizes of some batches."""
    seen = {name: np.array([sizes[name] for sizes in probed]) for name in probed[0]}
    return [
        {
            name: int(values.max()) + extra_width
            if name.endswith("_width")
            else math.ceil(values.mean() + deviations * values.std())
            for name, values in seen.items()
        }
        for deviations, extra_width in _MARGINS
    ]


class FilledBatches:
    """A source's batches, each filled up to the smallest capacity that holds it, or else left as it is.

    The capacities come from the start of the stream, so a resumed run has the same shapes, and with them the
    same dropout masks.
    """

    def __init__(self, source: BatchSource, sample_counts: Collection[int]) -> None:
        self._source, self.locality = source, getattr(source, "locality", None)
        self.capacities: dict[int, list[Sizes]] = {}
        """By the number of samples in a micro-batch."""
        self.examples: dict[int, list[NDArray[np.int64]]] = {}
        """By the same: the positions of probed batches that fit every capacity."""
        for count in sample_counts:
            positions = np.arange(PROBED_BATCHES * count).reshape(PROBED_BATCHES, count)
            probed = [self.read(batch).sizes() for batch in positions]
            self.capacities[count] = smallest, *_ = capacities_of(probed)
            self.examples[count] = [
                batch for batch, sizes in zip(positions, probed, strict=True) if fits(sizes, smallest)
            ]

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, positions: NDArray[np.int64]) -> Batch:
        return self.filled(cast(FillableBatch, self._source[positions]), len(positions))

    def filled(self, batch: FillableBatch, sample_count: int) -> Batch:
        sizes = batch.sizes()
        for capacity in self.capacities.get(sample_count, ()):
            if fits(sizes, capacity):
                return batch.filled(capacity)
        return batch

    def read(self, positions: NDArray[np.int64]) -> FillableBatch:
        """Read a batch without filler."""
        note_progress()
        return cast(FillableBatch, self._source[positions])
