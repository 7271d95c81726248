"""The order of a run's endless stream: which (image, caption) pair stands at each position.

The positions take turns among lanes, and a shard set's blocks of consecutive pairs are dealt to those lanes
once for the whole run. A node that trains on some of the lanes therefore needs only their blocks. In every
epoch a lane shuffles its blocks, groups them into windows, and shuffles the pairs inside each window.
Any position is found by arithmetic alone, so a resume replays nothing.

Stored runs depend on every number in this file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pretrain.common.errors import InputError
from pretrain.common.rng import Indices, Stream, below, permute

WINDOW_PAIRS = 2**20

_BLOCK_PAIRS, _BLOCK_PAIRS_OF_ONE_LANE = 512, 4096
_MOST_DEFAULT_LANES = 128
_FEWEST_PAIRS_IN_A_LANE = 2**16  # a pair only ever meets negatives from its own lane
_FEWEST_BLOCKS_IN_A_LANE = 4


@dataclass(frozen=True)
class OrderConfig:
    """How a stream is cut into lanes, blocks and windows. None leaves a number to the corpus's size."""

    lanes: int | None = 1
    block_pairs: int | None = None
    window_pairs: int = WINDOW_PAIRS
    """The pairs in the windows of all lanes together."""
    group_size: int = 1
    """So many consecutive positions lie in one lane."""


ONE_LANE = OrderConfig()


class Lanes:
    """The interleaved substreams of a run. Each has its own part of the pairs, so a node needs only some."""

    def __init__(self, pair_count: int, config: OrderConfig) -> None:
        affordable = min(max(1, pair_count // _FEWEST_PAIRS_IN_A_LANE), _MOST_DEFAULT_LANES)
        self.count = config.lanes or 2 ** (affordable.bit_length() - 1)
        usual_block_pairs = _BLOCK_PAIRS if self.count > 1 else _BLOCK_PAIRS_OF_ONE_LANE
        self.block_pairs = config.block_pairs or usual_block_pairs
        self._pair_count, self._group_size = pair_count, config.group_size if self.count > 1 else 1
        self._period = self.count * self._group_size
        if self._period > pair_count:
            raise InputError(f"data.lanes: {pair_count} pairs are too few for {self.count} lanes")
        rounds, rest = divmod(pair_count, self._period)
        in_last_round = np.clip(rest - self._group_size * np.arange(self.count), 0, self._group_size)
        self.sizes: Indices = rounds * self._group_size + in_last_round
        """How many pairs each lane holds."""
        self._places = np.argsort(sorted(range(self.count), key=lambda lane: f"{lane:032b}"[::-1]))

    def of(self, positions: Indices) -> Indices:
        """The lane of each position."""
        return positions // self._group_size % self.count

    def sorted(self, positions: Indices) -> Indices:
        """Sort a step by lane, so that each half, quarter and so on has the same lanes in every step.

        The lowest bit of a lane counts most. That also holds for steps which are too small for all lanes.
        """
        return positions[np.argsort(self._places[self.of(positions)], kind="stable")]

    def locate(self, positions: Indices) -> tuple[Indices, Indices]:
        """The lane that supplies each position, and how many turns that lane had before."""
        epochs, offsets = np.divmod(positions, self._pair_count)
        # An epoch may begin in the middle of a round. Its last positions make up for the skipped ones, from
        # other lanes than their own, so that the epoch still holds every pair once.
        offsets = (offsets + (positions - offsets) % self._period) % self._pair_count
        lanes = self.of(offsets)
        turns = offsets // self._period * self._group_size + offsets % self._group_size
        return lanes, epochs * self.sizes[lanes] + turns

    def turns_near(self, positions: Indices, lanes: Indices) -> Indices:
        """How many turns `lanes` have had when the stream reaches `positions`, to within a group."""
        epochs, offsets = np.divmod(positions, self._pair_count)
        return epochs * self.sizes[lanes] + offsets * self.sizes[lanes] // self._pair_count


class _Windows(NamedTuple):
    """The window of each of some turns, among the slots of its lane's epoch."""

    first: Indices
    """Where the lane's pairs begin among those that were dealt."""
    lane_size: Indices
    key: Indices
    """Differs between epochs and between lanes."""
    start: Indices
    size: Indices


class PairOrder:
    """The order of one shard set's pairs, by lane and turn. Without `lane_sizes` a turn is a position.

    A set with few blocks for each lane is not dealt. It is shuffled as a whole, and every node reads it all.
    """

    def __init__(
        self,
        pair_count: int,
        seed: int,
        block_pairs: int = _BLOCK_PAIRS_OF_ONE_LANE,
        window_pairs: int = WINDOW_PAIRS,
        lane_sizes: Sequence[int] = (),
    ) -> None:
        self.pair_count, self.seed, self.block_pairs = pair_count, seed, block_pairs
        sizes = np.array(lane_sizes or [pair_count])
        self._firsts, self._sizes = np.cumsum(sizes) - sizes, np.maximum(sizes, 1)
        self.is_dealt = len(sizes) > 1 and sizes.min() >= _FEWEST_BLOCKS_IN_A_LANE * block_pairs
        self._window_pairs = max(1, window_pairs // len(sizes)) if self.is_dealt else window_pairs

    def pairs_at(self, turns: Indices, lanes: Indices | int = 0) -> Indices:
        """The pair that each turn shows."""
        windows, offsets = self._windows_of(turns, lanes)
        offsets = permute(offsets, windows.size, self.seed, Stream.WINDOW_ORDER, windows.key, windows.start)
        return self._pairs_in(windows, offsets)

    def random_pairs_near(self, turns: Indices, attempt: int, lanes: Indices | int = 0) -> Indices:
        """Draw a pair from the window of each turn, so from a block that the node has anyway."""
        windows, _ = self._windows_of(turns, lanes)
        keys = self.seed, Stream.NEGATIVE_CAPTION, turns * len(self._sizes) + lanes, attempt
        return self._pairs_in(windows, below(windows.size, *keys))

    def blocks_near(self, turns: Indices, lanes: Indices) -> Indices:
        """The first pair of every block in the windows of these turns."""
        distinct = _Windows(*np.unique(self._windows_of(turns, lanes)[0], axis=1)[:, :, None])
        # A rotation lays a block of slots over two blocks of pairs, so both its ends are looked up.
        borders = np.arange(0, distinct.size.max() + 2 * self.block_pairs, self.block_pairs)
        ends = np.concatenate([borders, borders - 1]) - distinct.start % self.block_pairs
        *windows, offsets = map(np.ravel, np.broadcast_arrays(*distinct, np.clip(ends, 0, distinct.size - 1)))
        return np.unique(self._pairs_in(_Windows(*windows), offsets) // self.block_pairs) * self.block_pairs

    def _windows_of(self, turns: Indices, lanes: Indices | int) -> tuple[_Windows, Indices]:
        """The window of each turn, and the turn's offset in it."""
        lanes = np.zeros_like(turns) + lanes
        firsts, lane_sizes = self._firsts[lanes], self._sizes[lanes]
        keys, slots = np.divmod(turns, lane_sizes)
        if self.is_dealt:
            keys = keys * len(self._sizes) + lanes
        else:
            slots = (firsts + slots) % self.pair_count
            firsts, lane_sizes = np.zeros_like(turns), np.full_like(turns, self.pair_count)
        # Windows of equal size, since a small last one would fill whole batches from a few blocks.
        window_counts = -(-lane_sizes // self._window_pairs)
        sizes = -(-lane_sizes // window_counts)
        starts = slots // sizes * sizes
        windows = _Windows(firsts, lane_sizes, keys, starts, np.minimum(sizes, lane_sizes - starts))
        return windows, slots - starts

    def _pairs_in(self, windows: _Windows, offsets: Indices) -> Indices:
        pairs = self._shuffle_blocks(windows.start + offsets, windows.lane_size, windows.key)
        if not self.is_dealt:  # the rotation moves the blocks' borders, and the short block that comes last
            return (pairs + below(self.pair_count, self.seed, Stream.ROTATION, windows.key)) % self.pair_count
        # Here it lines the lane's blocks up with those that were dealt, so that each is fetched in one piece.
        pairs = (pairs + -windows.first % self.block_pairs) % windows.lane_size
        return self._shuffle_blocks(windows.first + pairs, np.full_like(pairs, self.pair_count))

    def _shuffle_blocks(self, slots: Indices, sizes: Indices, *keys: Indices) -> Indices:
        """Where `slots` land when the whole blocks among `sizes` slots are permuted."""
        blocks, offsets = np.divmod(slots, self.block_pairs)
        counts = sizes // self.block_pairs
        if (whole := blocks < counts).any():
            own_keys = (key[whole] for key in keys)
            blocks[whole] = permute(blocks[whole], counts[whole], self.seed, Stream.BLOCK_ORDER, *own_keys)
        return blocks * self.block_pairs + offsets
