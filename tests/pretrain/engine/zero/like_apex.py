"""apex needs a GPU. These plain classes keep state as its FusedAdam and FusedLayerNorm do."""

import sys
from types import SimpleNamespace

import torch


class FusedAdam(torch.optim.Optimizer):
    def __init__(self, groups, adam_w_mode):
        assert adam_w_mode
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            group["step"] = step = group.get("step", 0) + 1
            first, second = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first**step)
                square = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - second) / (1 - second**step)
                weight -= group["lr"] * (
                    mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
                )


class FusedLayerNorm(torch.nn.LayerNorm):
    pass


def install():
    sys.modules["apex.optimizers"] = SimpleNamespace(FusedAdam=FusedAdam)
    sys.modules["apex.normalization"] = SimpleNamespace(FusedLayerNorm=FusedLayerNorm)
