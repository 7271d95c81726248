"""Attention between packed rows: gather them into a grid, attend, and gather them back."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model import ragged
from pretrain.model.packing import GPU_GRID_STEP, Grid, layout_of, places_of

KERNEL_HEAD_WIDTHS = (64, 128)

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

    def probe(self, device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Tensor, ...]]:
        """Attend over fixed noise, without and with dropout, for the engine's self-check.

        Returns the output and each gradient three times: from the kernel, from plain operators under the
        kernel's dropout mask, and from those in fp32. In a new model, queries and keys get so little gradient
        that a real batch would hide a wrong one.
        """
        results = {}
        for dropout in sorted({0.0, self.attention_dropout}):
            probed = _Probe(self.head_width, dropout, device, dtype).results()
            names = ("output", "gradient of queries", "gradient of keys", "gradient of values")
            for name, *three in zip(names, *probed, strict=True):
                results[f"attention's {name}{' with dropout' * bool(dropout)}"] = tuple(three)
        return results


class _Probe:
    """Two samples of noise, through the kernel and through a dense mask."""

    QUERIES, KEYS, HEADS = (37, 11), (14, 50), 2  # all keys together fit a head's width

    def __init__(self, head_width: int, dropout: float, device: torch.device, dtype: torch.dtype) -> None:
        self.dropout, self.grids, samples = dropout, [], []
        for lengths in map(np.array, (self.QUERIES, self.KEYS)):
            grid = layout_of(lengths, np.empty(0, np.int64), GPU_GRID_STEP).grid
            self.grids.append(Grid._make(part if part is None else part.to(device) for part in grid))
            samples.append(torch.from_numpy(places_of(lengths)[0]).to(device))
        self.same_sample = samples[0][:, None] == samples[1]
        generator = torch.Generator().manual_seed(0)
        self.upstream, *self.inputs = (
            torch.randn(sum(lengths), self.HEADS, head_width, generator=generator).to(device, dtype)
            for lengths in (self.QUERIES, self.QUERIES, self.KEYS, self.KEYS)
        )

    def results(self) -> Iterator[tuple[Tensor, ...]]:
        dense, dtype = partial(self._dense, self._kernels_mask()), self.upstream.dtype
        for attention, precision in (self._kernel, dtype), (dense, dtype), (dense, torch.float32):
            inputs = [rows.to(precision).detach().requires_grad_() for rows in self.inputs]
            output = attention(*inputs)
            yield output.detach(), *torch.autograd.grad(output, inputs, self.upstream.to(precision))

    def _kernel(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        torch.manual_seed(0)
        query_grid, key_grid = self.grids
        return attend(queries, keys, values, query_grid, key_grid, self.dropout, True).view(queries.shape)

    def _kernels_mask(self) -> Tensor:
        """Read [heads, queries, keys] off the output for equal scores and one-hot values."""
        queries, keys, values = self.inputs
        one_hot = torch.eye(len(values), values.shape[2]).to(values)[:, None].expand_as(values)
        kept = self._kernel(0 * queries, keys, one_hot)[..., : len(keys)].transpose(0, 1) > 0
        expected = self.HEADS * np.dot(self.QUERIES, self.KEYS).item() * (1 - self.dropout)
        if (kept.sum() - expected).abs() > 5 * math.sqrt(expected * self.dropout):  # standard deviations
            raise ValueError(f"attention's dropout keeps {int(kept.sum())} weights, not about {expected:.0f}")
        return kept

    def _dense(self, kept: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(keys.shape[2])
        weights = scores.masked_fill(~self.same_sample, -math.inf).softmax(2)
        return torch.einsum("hqk,khd->qhd", weights * kept / (1 - self.dropout), values)


def split_heads(rows: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Split [N, parts * heads * head width], such as a fused QKV, into [N, heads, head width] each."""
    return rows.unflatten(1, (parts, heads, -1)).unbind(1) if parts > 1 else (rows.unflatten(1, (heads, -1)),)


def _to_grid(rows: Tensor, grid: Grid) -> Tensor:
    """Gather packed rows into [B, heads, L, head width]."""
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
    """Attend over rows made by `split_heads`, and return a row per query. `kernel` uses Triton if it fits."""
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
    """The attention weights of one query per sample over all keys but the first: [B, L - 1].

    They are the mean of the heads. Fused attention never forms its weights, so these are worked out again.
    """
    scores = (queries[:, :, None] @ _to_grid(keys, key_grid).mT)[:, :, 0].float() / math.sqrt(keys.shape[-1])
    return scores.masked_fill(~key_grid.occupied[:, None], -math.inf)[..., 1:].softmax(-1).mean(1)
