"""Each image's nearest others, by the Euclidean distance between the means of their regions' features."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from pretrain.engine.cluster.watchdog import note_progress
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards

_BLOCK = 256


def mean_features(shards: Shards, images: Indices) -> NDArray[np.float32]:
    """[images, F]. A damaged image, where the run may skip it, has zeros."""
    means = np.zeros((len(images), shards.extractor.feature_width), np.float32)
    for start in tqdm(range(0, len(images), _BLOCK), "finding neighbours", leave=False, disable=None):
        note_progress()
        for row, regions in enumerate(shards.regions_or_none(images[start : start + _BLOCK]), start):
            if regions:
                means[row] = regions.features.mean(0, dtype=np.float64)
    return means


def nearest(vectors: NDArray[np.float32], count: int, device: torch.device) -> Indices:
    """For each row its `count` nearest others, nearest first.

    The vectors are rounded to integers so small that their products add up exactly in fp32. So every rank
    finds the same neighbours, on any processor, and so does a resumed run.
    """
    size, width = vectors.shape
    centred = vectors - vectors.mean(0, dtype=np.float64).astype(np.float32)
    levels = min(2**10, math.isqrt(2**24 // width))
    points = torch.from_numpy(np.rint(centred * (levels / (np.abs(centred).max() or 1)))).to(device)
    squares, rows = points.square().sum(1).long(), torch.arange(size, device=device)
    found = []
    for block in rows.split(_BLOCK):
        note_progress()
        ranking = (squares - 2 * (points[block] @ points.T).long()) * size + rows  # the lower row wins a tie
        ranking[rows[: len(block)], block] = torch.iinfo(torch.int64).max
        found.append(ranking.topk(min(count, size - 1), largest=False).indices.cpu())
    return torch.cat(found).numpy()
