"""A VQA model's packed inputs, and conversions between packed rows and [B, K] grids."""

import math

import torch
from torch import Tensor

from pretrain.common.migrations import refuse
from pretrain.model import packing
from pretrain.model.packing import Grid, RegionInput


def spread(rows: Tensor, grid: Grid) -> Tensor:
    """Unpack rows [N, ...] into [B, L, ...]. Empty cells copy some row, and must be given no weight."""
    return rows.index_select(0, grid.row_of_cell).unflatten(0, grid.occupied.shape)


def packed(cells: Tensor, grid: Grid) -> Tensor:
    """Pack cells [B, L, ...] into rows [N, ...]."""
    return cells.flatten(0, 1).index_select(0, grid.cell_of_row)


def for_each_row(samples: Tensor, grid: Grid) -> Tensor:
    """Repeat each sample's vector [B, D] for each of its rows, [N, D]."""
    return packed(samples[:, None].expand(-1, grid.occupied.shape[1], -1), grid)


def pooled(rows: Tensor, scores: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Average each sample's `rows` [N, D] under a softmax of `scores` [N, 1].

    Also returns the weights [B, L].
    """
    weights = spread(scores[:, 0].float(), grid).masked_fill(~grid.occupied, -math.inf).softmax(1)
    return torch.bmm(weights[:, None].to(rows.dtype), spread(rows, grid))[:, 0], weights


class Packer(packing.Packer):
    """A packer that also finds and hides regions in what it has packed."""

    def regions_in(self, cells: Tensor) -> Tensor:
        """The [B, K] part of a region grid, without [IMG]."""
        return cells[:, 1:] if self.image_token else cells

    def present(self, regions: RegionInput) -> Tensor:
        return self.regions_in(regions.layout.grid.occupied)

    def check_can_hide_regions(self, purpose: str) -> None:
        if self.image_token == "pooled":
            refuse(
                f"{purpose} hides regions, but this model's [IMG] is the pooled whole image, which still"
                " shows them; it needs a model trained with model.image_token mean"
            )

    def zeroed(self, regions: RegionInput, hidden: Tensor) -> RegionInput:
        """Zero the features of the regions that `hidden` [B, K] marks. They can still be attended to."""
        grid = regions.layout.grid
        visible = grid.occupied.clone()
        self.regions_in(visible).logical_and_(~hidden)
        features = regions.features * packed(visible, grid)[:, None]
        if self.image_token == "mean":
            weights = self.regions_in(visible).float()
            weights = weights / weights.sum(1, keepdim=True).clamp(min=1)
            means = (weights[..., None] * self.regions_in(spread(features, grid))).sum(1)
            features = features.index_copy(0, regions.layout.output_rows, means.to(features.dtype))
        return regions._replace(features=features)
