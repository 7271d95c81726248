"""Several shard sets as one stream of pairs: which set, and which of its captions, each position shows.

The sets take turns as evenly as their weights allow, so that every batch has the mix, and not only a long
run. Each goes through its own epochs at its own pace, in its own `PairOrder`.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pretrain.common.errors import InputError
from pretrain.shards.order import Indices, PairOrder
from pretrain.shards.reader import Numbers, Shards

_WEIGHT_RESOLUTION = 10**9
_SEED_STRIDE = 2**32


def take_turns(positions: Indices, quotas: Sequence[int]) -> tuple[Indices, Indices]:
    """Whose turn each position is, and how many turns that one had before.

    Of every sum(quotas) positions, each gets exactly its quota. The first takes its share as a line is
    drawn on pixels, and the others divide what is left in the same way.
    """
    owners, turns = np.empty((2, len(positions)), np.int64)
    unclaimed, total = np.arange(len(positions)), sum(quotas)
    for owner, quota in enumerate(quotas):
        rounds, offsets = np.divmod(positions, total)  # keeps the products within 64 bits
        before = rounds * quota + offsets * quota // total
        taken = offsets * quota % total + quota >= total
        owners[unclaimed[taken]], turns[unclaimed[taken]] = owner, before[taken]
        unclaimed, positions, total = unclaimed[~taken], (positions - before)[~taken], total - quota
    return owners, turns


class Mixture:
    def __init__(
        self, shards: Shards, seed: int, weights: Sequence[float] = (), excluded_images: Numbers = ()
    ) -> None:
        """Without `weights` the sets count by their sizes, and an epoch holds every pair once."""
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
        self._orders = [
            PairOrder(pairs, seed + number * _SEED_STRIDE) for number, pairs in enumerate(self.pairs_per_set)
        ]
        relative = [weight / max(weights) for weight in weights]
        quotas = [max(1, round(_WEIGHT_RESOLUTION * weight / sum(relative))) for weight in relative]
        self._quotas = quotas or self.pairs_per_set

    def __len__(self) -> int:
        return sum(self.pairs_per_set)

    @property
    def shares(self) -> list[float]:
        return [quota / sum(self._quotas) for quota in self._quotas]

    def captions_at(self, positions: Indices) -> Indices:
        kept = np.empty(len(positions), np.int64)
        for places, first, order, turns in self._by_set(positions):
            kept[places] = first + order.pairs_at(turns)
        return self._stored_numbers(kept)

    def random_captions_near(self, positions: Indices, attempt: int) -> Indices:
        """From the same set as each position's own: another corpus would give itself away by its style."""
        kept = np.empty(len(positions), np.int64)
        for places, first, order, turns in self._by_set(positions):
            kept[places] = first + order.random_pairs_near(turns, attempt)
        return self._stored_numbers(kept)

    def _by_set(self, positions: Indices) -> Iterator[tuple[Indices | slice, int, PairOrder, Indices]]:
        if len(self._orders) == 1:
            yield slice(None), 0, self._orders[0], positions
            return
        owners, turns = take_turns(positions, self._quotas)
        for number in np.unique(owners).tolist():
            places = np.flatnonzero(owners == number)
            yield places, self._firsts[number], self._orders[number], turns[places]

    def _stored_numbers(self, kept: Indices) -> Indices:
        return kept + self._dropped[np.searchsorted(self._kept_before_gaps, kept, side="right")]
