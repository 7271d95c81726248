"""Accuracies and recalls, each with its chance level and a 95% interval. A tie is never a hit."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor

Metrics = dict[str, Any]

_Z = 1.959964  # of a 95% interval
_ROUNDING = 2e-6  # equal inputs may score this far apart in fp32, by their places in a batch


def accuracy(
    name: str, hits: ArrayLike, chance: ArrayLike, images: ArrayLike | None = None, scale: float = 1
) -> Metrics:
    """Compute the metrics `name`, `name_chance` and `name_interval`, which are None without examples.

    `hits` has a score from 0 to 1 for each example, and `chance` what a guess would get: one number, or one
    for each example. Examples with the same entry in `images` count as related. `scale` is 100 for percent.
    """
    keys, scores = (name, f"{name}_chance", f"{name}_interval"), np.asarray(hits, float)
    if not len(scores):
        return dict.fromkeys(keys)
    bounds = interval(scores, np.arange(len(scores)) if images is None else images)
    means = (scale * np.asarray(each, float).mean().item() for each in (scores, chance))
    return dict(zip(keys, (*means, [scale * bound for bound in bounds]), strict=True))


def percent(name: str, hits: ArrayLike, chance: ArrayLike, images: ArrayLike | None = None) -> Metrics:
    """Compute an `accuracy` in percent, to two decimals."""
    metrics = accuracy(name, hits, chance, images, scale=100)
    return {key: np.round(value, 2).tolist() for key, value in metrics.items()}


def interval(hits: NDArray[Any], images: ArrayLike) -> list[float]:
    """Wilson's 95% interval, widened by as much as the examples of one image are right or wrong together."""
    share, count = hits.mean(), float(len(hits))
    deviations = np.bincount(np.unique(images, return_inverse=True)[1], hits - share)
    if 0 < share < 1 and len(deviations) > 1:
        count /= max(1, (deviations**2).sum() / (count * share * (1 - share)))  # the design effect
    else:  # nothing shows how related they are
        count = len(deviations)
    middle = share + _Z**2 / (2 * count)
    reach = _Z * math.sqrt((share * (1 - share) + _Z**2 / (4 * count)) / count)
    low, high = np.clip(np.array([middle - reach, middle + reach]) / (1 + _Z**2 / count), 0, 1).tolist()
    return [min(low, float(share)), max(high, float(share))]


def count_ahead(scores: "Tensor", right: "Tensor") -> "Tensor":
    """Count the wrong candidates that beat or tie the best `right` one, in each row of `scores` [B, K].

    A row is a hit among the best `top` if its count is below that. Without a right candidate it is K.
    """
    best = scores.masked_fill(~right, -math.inf).amax(1, keepdim=True)
    return (~is_ahead(best, scores) & ~right).sum(1)


def is_ahead(score: Any, other: Any) -> Any:
    """Whether `score` beats `other` by more than rounding. Both are arrays, or both tensors."""
    return score - other > _ROUNDING * abs(score).clip(1, 1e30)


def chance_of_hit(right: ArrayLike, candidates: ArrayLike, top: int = 1) -> NDArray[np.float64]:
    """The probability that `top` random candidates include one of the `right` ones. Both are counts."""
    right, candidates = np.asarray(right, float), np.asarray(candidates, float)
    left = [(candidates - drawn).clip(1) for drawn in range(top)]
    return 1 - np.prod([(1 - right / each).clip(0) for each in left], axis=0)
