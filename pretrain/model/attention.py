"""Attention between packed rows: gather them into a grid, attend, and gather them back."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.model import ragged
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
        return row_gradients.index_select(0, row_of_cell).mul_(occupied.view(-1, 1, 1)), None, None, None


def split_heads(rows: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Split [N, parts * heads * head width], such as a fused QKV, into [N, heads, head width] each."""
    return rows.unflatten(1, (parts, heads, -1)).unbind(1) if parts > 1 else (rows.unflatten(1, (heads, -1)),)


def _to_grid(rows: Tensor, grid: Grid) -> Tensor:
    """[B, heads, L, head width]."""
    cells = _ToGrid.apply(rows, grid.row_of_cell, grid.cell_of_row)
    return cells.view(*grid.occupied.shape, *rows.shape[1:]).transpose(1, 2)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, query_grid: Grid, key_grid: Grid, dropout: float
) -> Tensor:
    """From rows made by `split_heads` to one row per query."""
    if ragged.suits(queries, query_grid):
        return ragged.RaggedAttention.apply(queries, keys, values, query_grid, key_grid, dropout).flatten(1)
    attended = F.scaled_dot_product_attention(
        _to_grid(queries, query_grid),
        _to_grid(keys, key_grid),
        _to_grid(values, key_grid),
        attn_mask=key_grid.occupied[:, None, None, :],
        dropout_p=dropout,
    )
    return _FromGrid.apply(attended.transpose(1, 2).flatten(0, 1), *query_grid).flatten(1)


@torch.no_grad()
def weights_past_the_first(queries: Tensor, keys: Tensor, key_grid: Grid) -> Tensor:
    """Of one query per sample over all keys but the first, averaged over the heads: [B, L - 1].

    Fused attention never forms its weights, so these are worked out again.
    """
    scores = (queries[:, :, None] @ _to_grid(keys, key_grid).mT)[:, :, 0].float() / math.sqrt(keys.shape[-1])
    return scores.masked_fill(~key_grid.occupied[:, None], -math.inf)[..., 1:].softmax(-1).mean(1)
