"""The check that no figure or prediction comes from scores that are not finite.

A NaN loses every comparison, so it would seem to have no rivals, and `argmax` turns it into a valid index.
"""

import math

import torch
from torch import Tensor

from pretrain.errors import InputError


def require_finite(scores: Tensor) -> Tensor:
    """Return `scores`, or refuse the model. On several ranks, call it on what they have gathered."""
    if not scores.isfinite().all():
        raise InputError(
            "the model's scores are not finite: its training diverged, or its weights or the features are"
            " damaged; try an earlier checkpoint"
        )
    return scores


def nan_unless_finite(results: Tensor, *scores: Tensor) -> Tensor:
    """`results` as doubles, all NaN unless the `scores` that they come from are finite.

    This does not wait for the device, and the NaN survives a sum over ranks, so that all fail together.
    """
    sound = torch.stack([each.isfinite().all() for each in scores]).all()
    return torch.where(sound, results.double(), math.nan)
