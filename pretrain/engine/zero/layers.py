"""A module's repeated layers, those in an nn.ModuleList: compiled, or recomputed in the backward pass."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import torch.fx.experimental._config
from torch import nn
from torch.utils.checkpoint import checkpoint

from pretrain.common.errors import InputError, first_line
from pretrain.engine.cluster.watchdog import note_progress

log = logging.getLogger(__name__)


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


def compiler_works(device: torch.device, *, required: bool) -> bool:
    """Tried before the first step: a cluster's nodes often lack the C compiler that Triton needs."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(2, device=device))
    except Exception as error:  # each backend has its own
        problem = f"torch.compile does not work here ({first_line(error)})"
        if required:
            raise InputError(f"train.compile: {problem}") from error
        log.warning("%s, so the layers run uncompiled, and slower", problem)
        return False
    return True


def compile_layers(module: nn.Module) -> None:
    """In place. Compiling the whole would trace DeepSpeed's hooks too, which change with every step."""
    # Or two lengths that happen to be equal in the first batch would be taken for one.
    torch.fx.experimental._config.use_duck_shape = False
    # Or Inductor guards on the number of rows, and compiles again in mid-run, while all ranks wait.
    if hasattr(torch._inductor.config.triton, "mix_order_reduction_non_strict_mode"):
        torch._inductor.config.triton.mix_order_reduction_non_strict_mode = True
    torch._dynamo.on_compile_start(note_progress)  # all graphs together could outlast the watchdog
    for layer in repeated_layers(module):
        layer.forward = partial(_in_training, torch.compile(layer.forward, dynamic=True), layer.forward)


def _in_training(
    compiled: Callable[..., Any], eager: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """A validation would spend longer on compiling its own graphs than on running them."""
    return (compiled if torch.is_grad_enabled() else eager)(*arguments, **options)
