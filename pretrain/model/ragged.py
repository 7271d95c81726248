"""Attention one sample at a time, straight from packed rows: no padding, no gathers and no masks.

It takes a CPU less than half the time of the grid, once the rows are wide enough to outweigh the loop.
"""

from typing import Any

import torch
from torch import Tensor

from pretrain.model.packing import Grid
from pretrain.model.primitives import dropped_out

MIN_WIDTH = 512


def suits(queries: Tensor, *grids: Grid) -> bool:
    """Whether this form is possible and faster: on a CPU, in fp32, for wide rows without filler."""
    return (
        queries.is_cpu
        and not torch.compiler.is_compiling()
        and queries.dtype == torch.float32
        and queries.shape[1:].numel() >= MIN_WIDTH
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
        query_lengths, key_lengths = ctx.lengths = [
            grid.occupied.sum(1).tolist() for grid in (query_grid, key_grid)
        ]
        _, heads, head_width = queries.shape
        sizes, ctx.scale = (
            [heads * n * m for n, m in zip(query_lengths, key_lengths, strict=True)],
            head_width**-0.5,
        )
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
