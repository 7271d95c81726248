import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.shards.order import PairOrder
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
