"""Which (image, caption) pair stands at each position of a run's endless stream.

Every epoch shuffles blocks of consecutive pairs, groups them into windows, and shuffles the pairs
inside each window. A stretch of the stream therefore touches few shards, however large the corpus,
and any position is found by arithmetic alone: a resume replays nothing.
"""

from dataclasses import dataclass

import numpy as np

from pretrain.common.rng import Indices, Stream, below, permute


@dataclass(frozen=True)
class PairOrder:
    pair_count: int
    seed: int
    block_pairs: int = 4096
    window_pairs: int = 256 * 4096

    def pairs_at(self, positions: Indices) -> Indices:
        epochs, starts, sizes = self._windows_of(positions)
        offsets = positions % self.pair_count - starts
        shuffled = permute(offsets, sizes, self.seed, Stream.WINDOW_ORDER, epochs, starts)
        return self._pairs_in_slots(starts + shuffled, epochs)

    def random_pairs_near(self, positions: Indices, attempt: int) -> Indices:
        """A pair from the same window as each position, so from a shard that is open anyway."""
        epochs, starts, sizes = self._windows_of(positions)
        offsets = below(sizes, self.seed, Stream.NEGATIVE_CAPTION, positions, attempt)
        return self._pairs_in_slots(starts + offsets, epochs)

    def _windows_of(self, positions: Indices) -> tuple[Indices, Indices, Indices]:
        # Windows of equal size, since a small last one would fill whole batches from a few blocks.
        window_count = -(-self.pair_count // self.window_pairs)
        size = -(-self.pair_count // window_count)
        epochs, slots = np.divmod(positions, self.pair_count)
        starts = slots // size * size
        return epochs, starts, np.minimum(size, self.pair_count - starts)

    def _pairs_in_slots(self, slots: Indices, epochs: Indices) -> Indices:
        blocks, offsets = np.divmod(slots, self.block_pairs)
        whole_blocks = self.pair_count // self.block_pairs
        whole = blocks < whole_blocks
        blocks[whole] = permute(blocks[whole], whole_blocks, self.seed, Stream.BLOCK_ORDER, epochs[whole])
        # The rotation moves the blocks' borders, and the short block that always comes last.
        rotations = below(self.pair_count, self.seed, Stream.ROTATION, epochs)
        return (blocks * self.block_pairs + offsets + rotations) % self.pair_count
