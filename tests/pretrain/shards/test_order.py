import hashlib
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import InputError
from pretrain.engine.data.loader import rank_shares
from pretrain.engine.ranks import Ranks
from pretrain.shards.mixture import Mixture, ReadAhead
from pretrain.shards.order import OrderConfig, PairOrder
from pretrain.shards.storage.reading import MAX_OPEN_FILES

orders = st.builds(
    PairOrder, st.integers(1, 500), st.integers(0, 99), st.integers(1, 20), st.integers(1, 100)
)


@given(orders, st.integers(0, 10**6))
def test_every_epoch_holds_every_pair_once(order, epoch):
    positions = epoch * order.pair_count + np.arange(order.pair_count)
    assert sorted(order.pairs_at(positions)) == list(range(order.pair_count))


@given(orders, st.lists(st.integers(0, 10**9), min_size=1, max_size=8))
def test_a_position_does_not_depend_on_its_company(order, positions):
    alone = [order.pairs_at(np.array([position]))[0] for position in positions]
    assert order.pairs_at(np.array(positions)).tolist() == alone


def test_epochs_and_seeds_give_other_orders():
    first, second = PairOrder(1000, seed=0).pairs_at(np.arange(2000)).reshape(2, -1)
    assert (first == second).mean() < 0.02
    assert (first == PairOrder(1000, seed=1).pairs_at(np.arange(1000))).mean() < 0.02


def test_a_stretch_of_a_huge_corpus_is_spread_out_but_keeps_few_shards_open():
    order, positions = PairOrder(10**8, seed=0), 2 * 10**8 + np.arange(20_000)
    pairs = np.concatenate([order.pairs_at(positions), order.random_pairs_near(positions, attempt=0)])
    assert 200 < len(np.unique(pairs // 5000)) <= MAX_OPEN_FILES
    assert np.ptp(pairs) > 9 * 10**7


def mixture_of(sizes, order, weights=(), excluded=(), seed=7):
    """Over sets of `sizes` captions, three to an image. The order needs nothing else of them."""
    sets = SimpleNamespace(
        captions_per_set=sizes,
        folders=sizes,
        captions_of=lambda images: [range(3 * n, 3 * n + 3) for n in images],
    )
    return Mixture(sets, seed, weights, excluded, order)


configs = st.builds(
    OrderConfig,
    st.sampled_from([2, 4, 8]),
    st.integers(1, 9),
    st.integers(1, 400),
    st.sampled_from([1, 3, 8]),
)
set_sizes = st.tuples(st.integers(70, 900), st.lists(st.integers(1, 900), max_size=2)).map(
    lambda n: [n[0], *n[1]]
)


@pytest.mark.parametrize(
    ("sizes", "weights", "one_lane", "default"),
    [
        ([100], (), "56abb11abcf8", "56abb11abcf8"),
        ([5_000_000], (), "1a0aca4d32b2", "1b23780fa375"),
        ([3_000_000, 800_000, 77], (), "a85f0bf97da7", "fb522d6690c7"),
        ([3_000_000, 800_000, 77], (5, 1, 0.2), "8b3c8896e0d5", "070b995270dc"),
    ],
)
def test_stored_runs_keep_their_order(sizes, weights, one_lane, default):
    """One lane is the order of release 0.1, which gave those hashes."""
    positions = np.arange(0, 10**10, 9_999_991)
    for lanes, expected in ((1, one_lane), (None, default)):
        mixture = mixture_of(sizes, OrderConfig(lanes), weights, excluded=[2, 9])
        captions = np.concatenate(
            [mixture.captions_at(positions), mixture.random_captions_near(positions, 3)]
        )
        assert hashlib.sha256(captions.tobytes()).hexdigest()[:12] == expected


@given(set_sizes, configs, st.integers(0, 10**6))
def test_with_lanes_an_epoch_holds_every_kept_pair_once(sizes, config, epoch):
    mixture = mixture_of(sizes, config, excluded=[1])
    captions = mixture.captions_at(epoch * len(mixture) + np.arange(len(mixture)))
    assert sorted(captions) == [caption for caption in range(sum(sizes)) if caption // 3 != 1]


@given(set_sizes, configs, st.booleans(), st.lists(st.integers(0, 10**9), min_size=1, max_size=6))
def test_with_lanes_a_position_does_not_depend_on_its_company(sizes, config, weighted, positions):
    mixture = mixture_of(sizes, config, range(1, 1 + len(sizes)) if weighted else ())
    for draw in (mixture.captions_at, partial(mixture.random_captions_near, attempt=1)):
        assert draw(np.array(positions)).tolist() == [draw(np.array([each]))[0] for each in positions]


@given(set_sizes, configs, st.booleans())
def test_the_blocks_of_a_lane_hold_its_pairs_and_their_negatives(sizes, config, weighted):
    mixture = mixture_of(sizes, config, range(1, 1 + len(sizes)) if weighted else (), excluded=[1])
    positions = np.arange(len(mixture))
    own = positions[mixture.lanes.of(positions) == 1]
    blocks = mixture.blocks_near(positions, np.array([1]))
    fetched = {caption for first, last in blocks for caption in range(first, last + 1)}
    assert {*mixture.captions_at(own), *mixture.random_captions_near(own, 0)} <= fetched


@pytest.mark.parametrize("group_size", [1, 64])
def test_with_lanes_every_step_has_the_mix_and_every_pair_its_turn(group_size):
    sizes, weights = [3_000_000, 800_000, 3_000], np.array([5, 2, 1])
    mixture = mixture_of(sizes, OrderConfig(128, group_size=group_size), list(weights))
    captions = mixture.captions_at(np.arange(480 * 512))
    sets = np.searchsorted(np.cumsum(sizes), captions, side="right")
    for step in sets.reshape(-1, 512):
        assert np.bincount(step) == pytest.approx(512 * weights / weights.sum(), abs=8)
    assert len(np.unique(captions[sets == 0])) == (sets == 0).sum()
    assert np.bincount(captions[sets == 2] - sum(sizes[:2])).min() >= 9  # of 10.24 times on average


@pytest.mark.parametrize(
    ("nodes", "batch_size", "group_size", "most"),
    [
        (4, 64, 1, 0.27),
        (4, 8, 1, 0.27),
        (4, 64, 8, 0.27),
        (8, 512, 8, 0.15),
        (3, 48, 1, 0.4),
        (3, 48, 8, 0.55),
    ],
)
def test_a_node_needs_only_its_share_in_all_epochs_together(nodes, batch_size, group_size, most):
    mixture = mixture_of([4096], OrderConfig(16, 8, 1024, group_size), weights=())
    locality = ReadAhead(mixture, SimpleNamespace(cache=None))
    dealt = []
    for node in range(nodes):
        ranks = [Ranks(2 * node + local, 2 * nodes, None) for local in range(2)]
        own = np.concatenate([
            share
            for step in np.arange(8192 // batch_size * batch_size).reshape(-1, batch_size)
            for rank in ranks
            for share in rank_shares(step, 8, group_size, rank, locality)
        ])  # fmt: skip
        assert (np.ptp(own.reshape(-1, group_size), axis=1) == group_size - 1).all()
        needed = np.union1d(mixture.captions_at(own), mixture.random_captions_near(own, 0))
        assert len(needed) <= most * len(mixture)
        dealt += own.tolist()
    assert sorted(dealt) == list(range(len(dealt)))


def test_a_group_is_drawn_from_all_over_a_sorted_corpus():
    groups = (
        mixture_of([3_800_000], OrderConfig(None, group_size=64)).captions_at(np.arange(6400)).reshape(-1, 64)
    )
    assert min(len(np.unique(group // 512)) for group in groups) >= 30
    assert np.ptp(groups, axis=1).min() > 3_000_000


def test_more_lanes_than_pairs_are_refused():
    with pytest.raises(InputError, match=r"data\.lanes: 100 pairs are too few for 16 lanes"):
        mixture_of([100], OrderConfig(16, group_size=8))
