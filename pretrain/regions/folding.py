"""A trained batch norm is a fixed scale and shift, which the convolution before it can apply for free."""

from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

_FROZEN_EPSILON = 1e-5  # transformers' frozen norms do not say theirs


def fold_batch_norms(network: nn.Module) -> None:
    """In place, for inference. As in a ResNet, a norm must be registered right after its convolution."""
    for parent in list(network.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            # Not their subclasses, some of which standardise the weights or add an activation.
            is_norm = type(norm) is nn.BatchNorm2d or type(norm).__name__.endswith("FrozenBatchNorm2d")
            if type(conv) is nn.Conv2d and is_norm:
                _fold(conv, norm)
                setattr(parent, name, nn.Identity())


def _fold(conv: nn.Conv2d, norm: Any) -> None:
    epsilon = getattr(norm, "eps", _FROZEN_EPSILON)
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, epsilon, norm.weight, norm.bias
    )
