"""Attention between packed rows: gather them into a grid, attend, and gather them back."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.model.packing import Grid

# Rows and occupied cells pair off one to one, so the backward of each gather is the opposite
# gather. Autograd's own would be a scatter-add: atomic on a GPU, and so slow and unrepeatable.


class _ToGrid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_of_cell: Tensor, cell_of_row: Tensor) -> Tensor:
        ctx.save_for_backward(cell_of_row)
        return rows.index_select(0, row_of_cell)

    @staticmethod
    def backward(ctx: Any, cell_gradients: Tensor) -> tuple[Tensor, None, None]:
        (cell_of_row,) = ctx.saved_tensors
        return cell_gradients.index_select(0, cell_of_row), None, None


class _FromGrid(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cells: Tensor, row_of_cell: Tensor, cell_of_row: Tensor, occupied: Tensor
    ) -> Tensor:
        ctx.save_for_backward(row_of_cell, occupied)
        return cells.index_select(0, cell_of_row)

    @staticmethod
    def backward(ctx: Any, row_gradients: Tensor) -> tuple[Tensor, None, None, None]:
        row_of_cell, occupied = ctx.saved_tensors
        return row_gradients.index_select(0, row_of_cell).mul_(occupied.view(-1, 1)), None, None, None


def to_grid(rows: Tensor, grid: Grid, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Split [N, parts * heads * head width], such as a fused QKV, into [B, heads, L, head width] each."""
    cells = _ToGrid.apply(rows, grid.row_of_cell, grid.cell_of_row)
    return tuple(
        part.transpose(1, 2) for part in cells.view(*grid.occupied.shape, parts, heads, -1).unbind(2)
    )


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, query_grid: Grid, key_grid: Grid, dropout: float
) -> Tensor:
    """From grids made by `to_grid` to one packed row per query."""
    mask = key_grid.occupied[:, None, None, :]
    attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, dropout_p=dropout)
    return _FromGrid.apply(attended.transpose(1, 2).reshape(len(query_grid.row_of_cell), -1), *query_grid)


@torch.no_grad()
def weights_of_first_query(queries: Tensor, keys: Tensor, present: Tensor) -> Tensor:
    """[B, L], averaged over the heads. Fused attention never forms its weights, so these are redone."""
    scores = (queries[:, :, :1] @ keys.mT)[:, :, 0].float() / math.sqrt(keys.shape[-1])
    return scores.masked_fill(~present[:, None], -math.inf).softmax(-1).mean(1)
