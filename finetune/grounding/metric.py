"""The grounding metric: a box is a hit if it overlaps the true one by at least half."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

HIT = 0.5


def overlaps(boxes: ArrayLike, others: ArrayLike) -> NDArray[np.float64]:
    """The intersection over union of boxes [..., 4], given as corners, with no pixel added to a side."""
    first, second = np.asarray(boxes, np.float64), np.asarray(others, np.float64)
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (first, second)) - shared
    return shared / np.where(union > 0, union, 1)
