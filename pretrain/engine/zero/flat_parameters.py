"""A model's parameters as one flat parameter for each group of its optimizer."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

ALIGNMENT = 128
"""In elements: where each parameter, and each rank's share, may begin. cuBLAS and NCCL want 16 bytes."""


class FlatParameters(nn.Module):
    """What DeepSpeed partitions in the model's place. The model computes on views of these."""

    def __init__(self, module: nn.Module, optimizer: Optimizer, rank_count: int) -> None:
        super().__init__()
        names = {parameter: name for name, parameter in module.named_parameters()}
        groups = [group for group in optimizer.param_groups if group["params"]]
        self._places: dict[str, tuple[int, int, torch.Size]] = {}
        self._lengths = []
        for number, group in enumerate(groups):
            length = 0
            for parameter in group["params"]:
                self._places[names[parameter]] = number, length, parameter.shape
                length += parameter.numel() + -parameter.numel() % ALIGNMENT
            self._lengths.append(length + -length % (ALIGNMENT * rank_count))
        self.groups = nn.ParameterList(self.join(dict(module.named_parameters())))
        self.optimizer = copy.copy(optimizer)
        """The model's own, with the same settings, but over the flat parameters."""
        self.optimizer.state = defaultdict(dict)
        self.optimizer.param_groups = [
            group | {"params": [flat]} for group, flat in zip(groups, self.groups, strict=True)
        ]

    def split(self, flats: Sequence[Tensor]) -> dict[str, Tensor]:
        """Views by parameter name, of tensors laid out like `groups`."""
        return {
            name: flats[group].detach()[start : start + shape.numel()].view(shape)
            for name, (group, start, shape) in self._places.items()
        }

    @torch.no_grad()
    def join(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        like = values[next(iter(self._places))]
        flats = [like.new_zeros(length) for length in self._lengths]
        for name, view in self.split(flats).items():
            view.copy_(values[name])
        return flats
