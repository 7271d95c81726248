"""Several shard sets as one stream of pairs: which set, and which of its captions, each position shows.

In each lane the sets take turns as evenly as their weights allow, so that every batch has the mix, and not
only a long run. Each set goes through its own epochs at its own pace, in its own `PairOrder`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pretrain.common.errors import InputError
from pretrain.common.rng import Indices
from pretrain.shards.order import ONE_LANE, Lanes, OrderConfig, PairOrder
from pretrain.shards.reader import Numbers, Shards
from pretrain.shards.storage.cache import REQUEST_BYTES, Footprint

_WEIGHT_RESOLUTION = 10**9
_SEED_STRIDE = 2**32


def turns_before(positions: Indices, quotas: ArrayLike) -> Indices:
    """How many turns each set has had before each position, as [sets, positions].

    Of every sum(quotas) positions, each gets exactly its quota. The first takes its share as a line is
    drawn on pixels, and the others divide what is left in the same way. Quotas may differ by position.
    """
    turns, total = [], np.sum(quotas, 0)
    for quota in np.asarray(quotas):
        rounds, offsets = np.divmod(positions, np.maximum(total, 1))
        turns.append(rounds * quota + _scaled(offsets, quota, np.maximum(total, 1)))
        positions, total = positions - turns[-1], total - quota
    return np.array(turns)


def _scaled(values: Indices, numerators: Indices, denominators: Indices) -> Indices:
    """Compute `values * numerators // denominators`, whose product outgrows 64 bits at 3 billion pairs."""
    if np.max(denominators) < 2**31:
        return values * numerators // denominators
    return (values.astype(object) * numerators // denominators).astype(np.int64)


class Mixture:
    """Maps positions of the stream to captions of `shards`, leaving out those of `excluded_images`.

    Without `weights` the sets count by their sizes, and an epoch holds every pair once.
    """

    def __init__(
        self,
        shards: Shards,
        seed: int,
        weights: Sequence[float] = (),
        excluded_images: Numbers = (),
        order: OrderConfig = ONE_LANE,
    ) -> None:
        gaps = np.array([(gap.start, len(gap)) for gap in shards.captions_of(excluded_images)], np.int64)
        gap_starts, gap_sizes = gaps.reshape(-1, 2).T
        # The orders number the kept captions without gaps. These two lead back to the shards' numbers.
        self._dropped = np.concatenate([[0], np.cumsum(gap_sizes)])
        self._kept_before_gaps = gap_starts - self._dropped[:-1]

        borders = np.cumsum([0, *shards.captions_per_set])
        self._firsts = borders - self._dropped[np.searchsorted(gap_starts, borders)]
        self.pairs_per_set: list[int] = np.diff(self._firsts).tolist()
        for folder, pairs in zip(shards.folders, self.pairs_per_set, strict=True):
            if not pairs:
                raise InputError(f"{folder}: data.exclude leaves none of its captions")

        self.lanes, self.window_pairs = Lanes(len(self), order), order.window_pairs
        lane_sizes = np.diff(turns_before(np.cumsum([0, *self.lanes.sizes]), self.pairs_per_set))
        self.orders = [
            PairOrder(
                sum(sizes), seed + number * _SEED_STRIDE, self.lanes.block_pairs, order.window_pairs, sizes
            )
            for number, sizes in enumerate(lane_sizes.tolist())
        ]
        relative = [weight / max(weights) for weight in weights]
        quotas = [max(1, round(_WEIGHT_RESOLUTION * weight / sum(relative))) for weight in relative]
        self._quotas = np.array(quotas)[:, None].repeat(self.lanes.count, 1) if quotas else lane_sizes

    def __len__(self) -> int:
        return sum(self.pairs_per_set)

    @property
    def shares(self) -> list[float]:
        """Each set's share of the stream."""
        return (self._quotas.sum(1) / self._quotas.sum()).tolist()

    def captions_at(self, positions: Indices) -> Indices:
        """The caption that each position shows."""
        return self._captions(positions, PairOrder.pairs_at)

    def random_captions_near(self, positions: Indices, attempt: int) -> Indices:
        """Draw a candidate negative caption for each position.

        It is from the position's own set, as another corpus would give itself away by its style.
        """
        return self._captions(
            positions, lambda order, turns, lanes: order.random_pairs_near(turns, attempt, lanes)
        )

    def blocks_near(self, positions: Indices, lanes: Indices) -> Indices:
        """The blocks that `lanes` read from around `positions`, as rows of (first caption, last caption)."""
        positions, lanes = map(np.ravel, np.meshgrid(positions, lanes))
        all_turns = self._turns_of_sets(self.lanes.turns_near(positions, lanes), lanes)
        blocks = []
        for first, order, turns in zip(self._firsts, self.orders, all_turns, strict=False):
            starts = order.blocks_near(turns, lanes)
            lasts = np.minimum(starts + order.block_pairs, order.pair_count) - 1
            blocks.append(first + np.column_stack([starts, lasts]))
        return self._stored_numbers(np.concatenate(blocks))

    def _captions(
        self, positions: Indices, pick: Callable[[PairOrder, Indices, Indices], Indices]
    ) -> Indices:
        """Find each position's set, turn and lane, and have `pick` choose a pair from that set's order."""
        lanes, turns = self.lanes.locate(positions)
        if len(self.orders) == 1:
            return self._stored_numbers(pick(self.orders[0], turns, lanes))
        before, after = self._turns_of_sets(turns, lanes), self._turns_of_sets(turns + 1, lanes)
        kept = np.empty(len(positions), np.int64)
        for number, order in enumerate(self.orders):
            if (own := after[number] > before[number]).any():
                kept[own] = self._firsts[number] + pick(order, before[number, own], lanes[own])
        return self._stored_numbers(kept)

    def _turns_of_sets(self, turns: Indices, lanes: Indices) -> Indices:
        # Each lane is a turn ahead of the one before, or a step would find them all at the same set.
        quotas = self._quotas[:, lanes]
        return turns_before(turns + lanes, quotas) - turns_before(lanes, quotas)

    def _stored_numbers(self, kept: Indices) -> Indices:
        return kept + self._dropped[np.searchsorted(self._kept_before_gaps, kept, side="right")]


class ReadAhead:
    """Tells the loader which samples belong on one node, and the cache which blocks come next."""

    def __init__(self, mixture: Mixture, shards: Shards) -> None:
        self._mixture, self._shards = mixture, shards
        self._stride = max(1, min(mixture.window_pairs, len(mixture)) // 4)
        self._lanes: set[int] = set()
        self._covered = range(0)
        if shards.cache:
            shards.cache.fetches_on_miss = False

    def footprint(self, positions: Indices) -> Footprint:
        """Work out what a node needs that trains on the lanes of `positions`."""
        mixture, total = self._mixture, np.zeros(4)
        lane_share = len(np.unique(mixture.lanes.of(positions))) / mixture.lanes.count
        for stored, order, weight in zip(self._shards.sets, mixture.orders, mixture.shares, strict=True):
            pair_bytes = sum(shard.about.tar_bytes for shard in stored) / order.pair_count
            share = pair_bytes * order.pair_count * (lane_share if order.is_dealt else 1)
            # The rotation of a set that is not dealt spreads a window over twice its blocks.
            windows = min(1, (2 if order.is_dealt else 4) * mixture.window_pairs / order.pair_count)
            block_bytes = pair_bytes * order.block_pairs
            fetched = weight * share / order.pair_count
            requests = fetched * math.ceil(block_bytes / REQUEST_BYTES) / block_bytes
            total += Footprint(share, windows * share, fetched, requests)
        return Footprint(*total.tolist())

    def by_lane(self, positions: Indices) -> Indices | None:
        """Sort a step's positions by lane. None where there is only one."""
        return self._mixture.lanes.sorted(positions) if self._mixture.lanes.count > 1 else None

    def prefetch(self, positions: Indices, end: int) -> None:
        """Fetch the blocks that the lanes of `positions` need next, in a stream that stops at `end`."""
        if not self._shards.cache or not len(positions):
            return
        first, last = int(positions.min()), int(positions.max())
        lanes = set(self._mixture.lanes.of(positions).tolist())
        if first in self._covered and last in self._covered and lanes <= self._lanes:
            return
        if not self._lanes and end - first < self._stride // 4:  # too few pairs to pay for a whole window
            return
        self._lanes |= lanes
        self._covered = range(first, last + self._stride)
        # In the order of their use. No window is shorter than two strides, so none is missed.
        ahead = np.minimum(range(first, last + 3 * self._stride, self._stride), end - 1)
        own = np.array(sorted(self._lanes))
        blocks = [self._mixture.blocks_near(some, own) for some in (ahead[:1], ahead[1:])]
        self._shards.prefetch(np.concatenate(blocks))
