import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.rng import below, hash_keys, permute, uniform


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_permutations_mix_and_differ_by_key():
    first, second = (permute(np.arange(10_000), 10_000, key) for key in (1, 2))
    assert abs(np.corrcoef(first, np.arange(10_000))[0, 1]) < 0.03
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


def test_draws_are_even():
    assert abs(uniform(0, np.arange(100_000)).mean() - 0.5) < 0.005
    assert np.bincount(below(7, 0, np.arange(70_000))).std() < 200


def test_the_hash_is_splitmix64():
    """Its first published output for seed 0. Another hash would change the data order of every resume."""
    assert hash_keys(0).item() == 0xE220A8397B1DCDAF
