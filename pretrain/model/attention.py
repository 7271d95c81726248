"""Attention between packed rows: gather them into a grid, attend, and gather them back.

A GPU may take the Triton kernel instead. A CPU takes wide samples one by one, in less than half the time.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.packing import GPU_GRID_STEP, Grid, layout_of, places_of
from pretrain.model.primitives import dropped_out

KERNEL_HEAD_WIDTHS = (64, 128)
MIN_LOOPED_WIDTH = 512


class AttentionLayer(nn.Module):
    """The base class of layers that attend. It holds their switch for the Triton kernel."""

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
                results[f"attention's {name}{' with dropout' if dropout else ''}"] = tuple(three)
        return results


def split_heads(rows: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Split [N, parts * heads * head width], such as a fused QKV, into [N, heads, head width] each."""
    return rows.unflatten(1, (parts, heads, -1)).unbind(1) if parts > 1 else (rows.unflatten(1, (heads, -1)),)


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
    if _loop_is_faster(queries, query_grid, key_grid):
        return RaggedAttention.apply(queries, keys, values, query_grid, key_grid, dropout).flatten(1)
    attended = F.scaled_dot_product_attention(
        _to_grid(queries, query_grid),
        _to_grid(keys, key_grid),
        _to_grid(values, key_grid),
        attn_mask=key_grid.occupied[:, None, None, :],
        dropout_p=dropout,
    )
    cells = attended.transpose(1, 2).flatten(0, 1)
    rows = _Gather.apply(cells, query_grid.cell_of_row, query_grid.row_of_cell, query_grid.occupied)
    return rows.flatten(1)


def _to_grid(rows: Tensor, grid: Grid) -> Tensor:
    """Gather packed rows into [B, heads, L, head width]."""
    cells = _Gather.apply(rows, grid.row_of_cell, grid.cell_of_row, None)
    return cells.view(*grid.occupied.shape, *rows.shape[1:]).transpose(1, 2)


class _Gather(torch.autograd.Function):
    """`index_select` from rows to cells or back, whose backward pass is the opposite gather.

    That holds because rows and `occupied` cells pair off one to one. Autograd's own would be a scatter-add:
    atomic on a GPU, and so slow and unrepeatable.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, inverse: Tensor, occupied: Tensor | None) -> Tensor:
        ctx.save_for_backward(inverse, occupied)
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        inverse, occupied = ctx.saved_tensors
        gathered = gradient.index_select(0, inverse)
        if occupied is not None:
            gathered.mul_(occupied.view(-1, 1, 1))
        return gathered, None, None, None


@torch.no_grad()
def weights_past_the_first(queries: Tensor, keys: Tensor, key_grid: Grid) -> Tensor:
    """The attention weights of one query per sample over all keys but the first: [B, L - 1].

    They are the mean of the heads. Fused attention never forms its weights, so these are worked out again.
    """
    scores = (queries[:, :, None] @ _to_grid(keys, key_grid).mT)[:, :, 0].float() / math.sqrt(keys.shape[-1])
    return scores.masked_fill(~key_grid.occupied[:, None], -math.inf)[..., 1:].softmax(-1).mean(1)


def _loop_is_faster(queries: Tensor, *grids: Grid) -> bool:
    """Whether `RaggedAttention` is possible and faster: on a CPU, in fp32, for wide rows without filler."""
    return (
        queries.is_cpu
        and not torch.compiler.is_compiling()
        and queries.dtype == torch.float32
        and queries.shape[1:].numel() >= MIN_LOOPED_WIDTH
        and all(grid.offsets is not None and grid.offsets[-1] == len(grid.cell_of_row) for grid in grids)
    )


def _by_sample(rows: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    """Split packed rows into a view for each sample, [heads, length, head width]."""
    return rows.transpose(0, 1).split(lengths, 1)


def _packed(samples: list[Tensor]) -> Tensor:
    return torch.cat([sample.transpose(0, 1) for sample in samples])


class RaggedAttention(torch.autograd.Function):
    """Attention in a loop over samples. It has its own backward pass, as autograd's would eat the gain."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        query_grid: Grid,
        key_grid: Grid,
        dropout: float,
    ) -> Tensor:
        query_lengths, key_lengths = (grid.occupied.sum(1).tolist() for grid in (query_grid, key_grid))
        _, heads, head_width = queries.shape
        ctx.lengths, ctx.scale = (query_lengths, key_lengths), head_width**-0.5
        sizes = [heads * n * m for n, m in zip(query_lengths, key_lengths, strict=True)]
        factors = dropped_out(queries.new_ones(sum(sizes)), dropout).split(sizes)
        weights = [
            torch.bmm(q, k.mT).mul_(ctx.scale).softmax(-1)
            for q, k in zip(_by_sample(queries, query_lengths), _by_sample(keys, key_lengths), strict=True)
        ]
        kept = [w * factor.view_as(w) for w, factor in zip(weights, factors, strict=True)]
        ctx.save_for_backward(queries, keys, values, *weights, *kept)
        return _packed(list(map(torch.bmm, kept, _by_sample(values, key_lengths))))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, *saved = ctx.saved_tensors
        query_lengths, key_lengths = ctx.lengths
        samples = zip(
            *(_by_sample(rows, query_lengths) for rows in (gradient, queries)),
            *(_by_sample(rows, key_lengths) for rows in (keys, values)),
            saved[: len(query_lengths)],
            saved[len(query_lengths) :],
            strict=True,
        )
        query_grads, key_grads, value_grads = [], [], []
        for g, q, k, v, weights, kept in samples:
            weighted = torch.bmm(g, v.mT).mul_(kept)
            score_grads = weighted.addcmul_(weights, weighted.sum(-1, keepdim=True), value=-1).mul_(ctx.scale)
            query_grads.append(torch.bmm(score_grads, k))
            key_grads.append(torch.bmm(score_grads.mT, q))
            value_grads.append(torch.bmm(kept.mT, g))
        return *map(_packed, (query_grads, key_grads, value_grads)), None, None, None


class _Probe:
    """A test of the kernel: two samples of noise, attended by it and by plain operators."""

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
