"""Activation checkpointing, for any module whose repeated layers sit in an nn.ModuleList."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from repeated_layers(child)


def recompute_in_backward(layer: nn.Module) -> None:
    """In place, as a wrapper module would rename the parameters."""
    layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
