"""Changes to a module's layers, in place: compilation, activation checkpointing and apex's LayerNorm."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import torch.fx.experimental._config
from torch import nn
from torch.utils.checkpoint import checkpoint

from pretrain.engine.cluster.watchdog import note_progress

_GRAPHS_PER_CLASS = 64


def repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost layers that lie in an nn.ModuleList."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from repeated_layers(child)


def recompute_in_backward(layer: nn.Module) -> None:
    """Turn on activation checkpointing in place, as a wrapper module would rename the parameters."""
    layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


def compile_layers(module: nn.Module) -> None:
    """Compile the repeated layers in place, and give each a switch `compiled`.

    Compiling the whole module would trace DeepSpeed's hooks too, which change with every step.
    """
    # Or two lengths that happen to be equal in the first batch would be taken for one.
    torch.fx.experimental._config.use_duck_shape = False
    # Or Inductor guards on the number of rows, and compiles again in mid-run, while all ranks wait.
    if hasattr(torch._inductor.config.triton, "mix_order_reduction_non_strict_mode"):
        torch._inductor.config.triton.mix_order_reduction_non_strict_mode = True
    torch._dynamo.on_compile_start(note_progress)  # all graphs together could outlast the watchdog
    # Or the variants of a layer would outnumber the default of 8, and the later ones would run eagerly.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _GRAPHS_PER_CLASS)
    for layer in repeated_layers(module):
        layer.compiled = True  # type: ignore[assignment]
        layer.forward = partial(_forward, layer, torch.compile(layer.forward, dynamic=True), layer.forward)


def _forward(
    layer: nn.Module, compiled: Callable[..., Any], eager: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    # A validation would spend longer on compiling its own graphs than on running them.
    return (compiled if layer.compiled and torch.is_grad_enabled() else eager)(*arguments, **options)


@contextmanager
def compiled_attention(layers: Sequence[Any]) -> Iterator[None]:
    """Compile only the layers' method `attend`, for a timing. That takes far less long than whole layers."""
    for layer in layers:
        layer.attend = torch.compile(layer.attend, dynamic=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.attend


def fuse_layer_norms(module: nn.Module) -> int:
    """Replace each LayerNorm by apex's, on the parameters that the optimizer holds. Returns how many."""
    norms = {name: norm for name, norm in module.named_modules() if type(norm) is nn.LayerNorm}
    for name, norm in norms.items():
        fused = import_module("apex.normalization").FusedLayerNorm(norm.normalized_shape, norm.eps)
        fused.weight, fused.bias = norm.weight, norm.bias
        module.set_submodule(name, fused)
    return len(norms)
