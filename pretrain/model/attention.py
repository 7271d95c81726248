"""Attention between packed rows: gather them into a grid, attend, and gather them back."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model import ragged
from pretrain.model.packing import GPU_GRID_STEP, Grid, layout_of

KERNEL_HEAD_WIDTHS = (64, 128)

_PROBED_LENGTHS = ((37, 11), (14, 36))  # of two samples' queries, and of their keys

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


class AttentionLayer(nn.Module):
    """The base of layers that attend, with their switch for the kernel."""

    def __init__(self, head_width: int, dropout: float) -> None:
        super().__init__()
        self.head_width, self.attention_dropout = head_width, dropout
        self.attention_kernel = False if head_width in KERNEL_HEAD_WIDTHS else None
        """Off until the engine has checked it, or None for never."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, query_grid: Grid, key_grid: Grid
    ) -> Tensor:
        dropout = self.attention_dropout if self.training else 0.0
        return attend(queries, keys, values, query_grid, key_grid, dropout, self.attention_kernel)

    def probe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """Attention over fixed noise, and its gradients, for the engine's self-check.

        In a new model, queries and keys get so little gradient that a real batch would hide a wrong one.
        """
        generator, grids = torch.Generator().manual_seed(0), []
        for lengths in _PROBED_LENGTHS:
            grid = layout_of(np.array(lengths), np.empty(0, np.int64), GPU_GRID_STEP).grid
            grids.append(Grid._make(part if part is None else part.to(device) for part in grid))
        query_rows, key_rows = map(sum, _PROBED_LENGTHS)
        upstream, *inputs = (
            torch.randn(rows, 2, self.head_width, generator=generator).to(device, dtype).requires_grad_()
            for rows in (query_rows, query_rows, key_rows, key_rows)
        )
        queries, keys, values = inputs
        output = self.attend(queries, keys, values, *grids)
        gradients = torch.autograd.grad(output, inputs, upstream.flatten(1))
        names = (f"the gradient of attention's {name}" for name in ("queries", "keys", "values"))
        return {"attention's output": output, **dict(zip(names, gradients, strict=True))}


def split_heads(rows: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Split [N, parts * heads * head width], such as a fused QKV, into [N, heads, head width] each."""
    return rows.unflatten(1, (parts, heads, -1)).unbind(1) if parts > 1 else (rows.unflatten(1, (heads, -1)),)


def _to_grid(rows: Tensor, grid: Grid) -> Tensor:
    """[B, heads, L, head width]."""
    cells = _ToGrid.apply(rows, grid.row_of_cell, grid.cell_of_row)
    return cells.view(*grid.occupied.shape, *rows.shape[1:]).transpose(1, 2)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_grid: Grid,
    key_grid: Grid,
    dropout: float,
    kernel: bool | None = False,
) -> Tensor:
    """From rows made by `split_heads` to one row per query. With `kernel`, in Triton wherever that fits."""
    if kernel and query_grid.offsets is not None and key_grid.offsets is not None:
        from pretrain.model.triton_attention import packed_attention, supports  # Triton is slow to import

        widths = query_grid.occupied.shape[1], key_grid.occupied.shape[1]
        if supports(queries.shape[2], *widths, queries.dtype):
            offsets = query_grid.offsets, key_grid.offsets
            return packed_attention(queries, keys, values, *offsets, *widths, dropout).flatten(1)
    if ragged.suits(queries, query_grid, key_grid):
        return ragged.RaggedAttention.apply(queries, keys, values, query_grid, key_grid, dropout).flatten(1)
    attended = F.scaled_dot_product_attention(
        _to_grid(queries, query_grid),
        _to_grid(keys, key_grid),
        _to_grid(values, key_grid),
        attn_mask=key_grid.occupied[:, None, None, :],
        dropout_p=dropout,
    )
    cells = attended.transpose(1, 2).flatten(0, 1)
    return _FromGrid.apply(
        cells, query_grid.row_of_cell, query_grid.cell_of_row, query_grid.occupied
    ).flatten(1)


@torch.no_grad()
def weights_past_the_first(queries: Tensor, keys: Tensor, key_grid: Grid) -> Tensor:
    """Of one query per sample over all keys but the first, averaged over the heads: [B, L - 1].

    Fused attention never forms its weights, so these are worked out again.
    """
    scores = (queries[:, :, None] @ _to_grid(keys, key_grid).mT)[:, :, 0].float() / math.sqrt(keys.shape[-1])
    return scores.masked_fill(~key_grid.occupied[:, None], -math.inf)[..., 1:].softmax(-1).mean(1)
