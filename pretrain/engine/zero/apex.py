"""NVIDIA's apex in the place of torch's AdamW and LayerNorm. Checkpoints are the same with and without it."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pretrain.common.errors import InputError
from pretrain.engine.config import TrainConfig

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

_EXTENSIONS = {"apex_adam": "amp_C", "apex_layer_norm": "fused_layer_norm_cuda"}


def check_apex(config: TrainConfig) -> None:
    for key, extension in _EXTENSIONS.items():
        if getattr(config, key) and not (find_spec("apex") and find_spec(extension)):
            raise InputError(
                f"train.{key} needs NVIDIA's apex with its CUDA extensions (PyPI's apex is another project):"
                " git clone https://github.com/NVIDIA/apex &&"
                " APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation ./apex"
            )


def fused_adam(adamw: "Optimizer") -> "Optimizer":
    """Build a FusedAdam with the groups of `adamw`. It counts steps by group, and torch by parameter."""
    shared = ("params", "lr", "betas", "eps", "weight_decay", "lr_scale")
    groups = [{"step": 0, **{key: group[key] for key in shared}} for group in adamw.param_groups]
    return import_module("apex.optimizers").FusedAdam(groups, adam_w_mode=True)


def fuse_layer_norms(module: "Module") -> int:
    """Replace each LayerNorm, keeping the parameters that the optimizer holds. Returns how many."""
    from torch.nn import LayerNorm

    norms = {name: norm for name, norm in module.named_modules() if type(norm) is LayerNorm}
    for name, norm in norms.items():
        fused = import_module("apex.normalization").FusedLayerNorm(norm.normalized_shape, norm.eps)
        fused.weight, fused.bias = norm.weight, norm.bias
        module.set_submodule(name, fused)
    return len(norms)
