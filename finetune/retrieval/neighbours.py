"""Each image's nearest others, by the Euclidean distance between the means of their regions' features.

The vectors are rounded to integers so small that their products add up exactly in fp32, and every draw is a
hash. So each rank finds the same neighbours, on any processor, and so does a resumed run.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.batches import scan_regions
from pretrain.common.rng import Indices, Stream, below
from pretrain.engine.cluster.watchdog import note_progress
from pretrain.shards.reader import Shards

_BLOCK = 256
_LEAF_SIZE, _TREES = 1024, 8
_SPLIT_SAMPLE, _SPLIT_ROUNDS = 64, 2
_NONE = torch.iinfo(torch.int64).max


def mean_features(shards: Shards, images: Indices) -> NDArray[np.float32]:
    """Average each image's regions, [images, F]. A damaged image, where the run may skip it, has zeros."""
    means = np.zeros((len(images), shards.extractor.feature_width), np.float32)
    for row, regions in enumerate(scan_regions(shards, images, "finding neighbours")):
        if regions:
            means[row] = regions.features.mean(0, dtype=np.float64)
    return means


def nearest(
    vectors: NDArray[np.float32], count: int, device: torch.device, *, exact: bool = False
) -> Indices:
    """Find `count` near others for each row, nearest first, in time that grows as the rows do.

    A row is compared with those that share a leaf with it in a forest of projection trees, as in Annoy. Rows
    that fit into one leaf get their true nearest, and so do any number with `exact`, in quadratic time.
    """
    size, width = vectors.shape
    centred = vectors - vectors.mean(0, dtype=np.float64).astype(np.float32)
    centred *= min(2**10, math.isqrt(2**24 // width)) / (np.abs(centred).max() or 1)
    points = torch.from_numpy(np.rint(centred, out=centred)).to(device)
    count, rows = min(count, size - 1), torch.arange(size, device=device)
    leaves = 1 if exact else math.ceil(size / max(_LEAF_SIZE, 4 * count))

    # A neighbour is stored as distance * size + row, so that the lower row wins a tie.
    best = torch.full((size, count), _NONE, device=device)
    for tree in range(_TREES if leaves > 1 else 1):
        for leaf in _leaves(points, rows, leaves, tree):
            members = points[leaf]
            squares = members.square().sum(1).long()
            for block in rows[: len(leaf)].split(_BLOCK):
                note_progress()
                keys = (members[block] @ members.T).long().mul_(-2 * size).add_(squares * size + leaf)
                keys[rows[: len(block)], block] = _NONE
                found = keys.topk(count, largest=False, sorted=False).values
                best[leaf[block]] = _merge(best[leaf[block]], found)
    return best.remainder_(size).cpu().numpy()


def _leaves(points: Tensor, rows: Tensor, count: int, *keys: int) -> Iterator[Tensor]:
    """Cut `rows` into `count` groups of equal size, each time across the line between two cluster centres."""
    if count == 1:
        yield rows
        return
    drawn = below(len(rows), Stream.NEIGHBOUR_TREE, *keys, np.arange(_SPLIT_SAMPLE))
    sample = points[rows[torch.from_numpy(drawn)]]
    centres = sample[:2]
    for _ in range(_SPLIT_ROUNDS):
        halves = sample[_projections(sample, centres).argsort(stable=True)].unflatten(0, (2, -1))
        centres = (halves.sum(1) / halves.shape[1]).round()
    projections = torch.cat([_projections(points[block], centres) for block in rows.split(_BLOCK)])
    ordered, cut = rows[projections.argsort(stable=True)], len(rows) * (count // 2) // count
    yield from _leaves(points, ordered[:cut], count // 2, *keys, 0)
    yield from _leaves(points, ordered[cut:], count - count // 2, *keys, 1)


def _projections(points: Tensor, centres: Tensor) -> Tensor:
    return (points @ centres.T).long().diff()[:, 0]


def _merge(first: Tensor, second: Tensor) -> Tensor:
    """Keep the smallest distinct keys of each row, in order, as many as `first` has."""
    keys = torch.cat([first, second], 1).sort().values
    keys[:, 1:].masked_fill_(keys[:, 1:] == keys[:, :-1], _NONE)
    return keys.topk(first.shape[1], largest=False).values
