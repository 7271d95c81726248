"""Randomness as a pure function of integers.

A draw depends on its keys alone (seed, stream, position, ...), so it is the same on any rank, in
any worker and in any batch. No library generator is involved: an upgrade cannot change a run.
"""

import math
from enum import IntEnum
from functools import lru_cache, reduce
from itertools import takewhile
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]

_FEISTEL_ROUNDS = np.arange(6, dtype=np.uint64)[:, None]
_INCREMENT, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_MIXING_STEPS = [
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
]


class Stream(IntEnum):
    """An independent stream of draws for each kind of decision. Changing a number changes every run."""

    BLOCK_ORDER = 1
    WINDOW_ORDER = 2
    ROTATION = 3
    IS_NEGATIVE = 4
    NEGATIVE_CAPTION = 5
    NODE_CHOICE = 6
    TOKEN_CHOICE = 7
    CORRUPTION = 8
    RANDOM_TOKEN = 9
    REGION_CHOICE = 10
    REGION_CORRUPTION = 11
    DROPOUT = 12
    QUESTION_ORDER = 13
    SHUFFLED_IMAGE = 14
    REPLACEMENT = 15
    HELD_OUT = 30
    IMAGE_ORDER = 40
    FLIP = 41
    ANCHOR_SAMPLE = 42
    REGION_SAMPLE = 43
    NEIGHBOUR = 50
    NEIGHBOURS_CAPTION = 51
    NEIGHBOUR_TREE = 52


def hash_keys(*keys: ArrayLike) -> NDArray[np.uint64]:
    """Hash each element of the broadcast keys to 64 random bits."""
    numbers = cast(tuple[int, ...], tuple(takewhile(lambda key: isinstance(key, int), keys)))
    return reduce(_mixed, keys[len(numbers) :], _hash_of_numbers(numbers).copy())


@lru_cache(maxsize=256)  # most draws begin with the same seed and one of a few streams
def _hash_of_numbers(numbers: tuple[int, ...]) -> NDArray[np.uint64]:
    return reduce(_mixed, numbers, np.zeros(1, np.uint64))


def _mixed(state: NDArray[np.uint64], key: ArrayLike) -> NDArray[np.uint64]:
    return mix_bits((state ^ np.asarray(key).astype(np.uint64, copy=False)) + _INCREMENT)


def mix_bits(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's finalizer, in place."""
    for shift, factor in _MIXING_STEPS:
        state ^= state >> shift
        state *= factor
    state ^= state >> _LAST_SHIFT
    return state


def uniform(*keys: ArrayLike) -> NDArray[np.float64]:
    """Draw floats from [0, 1)."""
    return (hash_keys(*keys) >> np.uint64(11)) * 2.0**-53


def below(bound: ArrayLike, *keys: ArrayLike) -> Indices:
    """Draw integers from 0 to `bound` - 1."""
    return (hash_keys(*keys) % np.asarray(bound).astype(np.uint64)).astype(np.int64)


def hold_out(ids: ArrayLike, share: float) -> tuple[Indices, Indices]:
    """Split the places in `ids` into training and held-out ones. No seed has a say, so that runs compare."""
    order = np.argsort(hash_keys(Stream.HELD_OUT, ids))
    count = math.ceil(share * len(order))
    return order[count:], order[:count]


def derange(ids: NDArray[np.int64], *keys: ArrayLike) -> Indices:
    """Replace each id by the next one on a random cycle, so that of two or more none stays."""
    distinct, inverse = np.unique(ids, return_inverse=True)
    cycle = np.argsort(hash_keys(*keys, distinct))
    replacements = np.empty_like(distinct)
    replacements[cycle] = distinct[np.roll(cycle, 1)]
    return replacements[inverse]


def permute(indices: ArrayLike, size: ArrayLike, *keys: ArrayLike) -> Indices:
    """Map `indices` through a random permutation of `size` things, without building it.

    A Feistel network permutes the next power of four; values past `size` go through it again.
    """
    values, sizes, key = (
        array.astype(np.uint64) for array in np.broadcast_arrays(indices, size, hash_keys(*keys))
    )
    half_bits = np.maximum(1, np.ceil(np.log2(sizes) / 2)).astype(np.uint64)
    round_keys, pending = hash_keys(key + _FEISTEL_ROUNDS), np.arange(len(values))
    while len(pending):
        bits = half_bits[pending]
        low_bits = (np.uint64(1) << bits) - np.uint64(1)
        left, right = values[pending] >> bits, values[pending] & low_bits
        for round_key in round_keys[:, pending]:
            left, right = right, left ^ (_mixed(round_key, right) & low_bits)
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)
