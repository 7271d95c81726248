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
    return (
        queries.is_cpu
        and not torch.compiler.is_compiling()
        and queries.dtype == torch.float32
        and queries.shape[1:].numel() >= MIN_WIDTH
        and all(
            grid.offsets is not None and grid.offsets[-1] == len(grid.cell_of_row) for grid in grids
        )  # no filler
    )


def _by_sample(rows: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    """Views, [heads, length, head width] each."""
    return rows.transpose(0, 1).split(lengths, 1)


def _packed(samples: list[Tensor]) -> Tensor:
    return torch.cat([sample.transpose(0, 1) for sample in samples])


class RaggedAttention(torch.autograd.Function):
    """With its own backward pass, as autograd's bookkeeping for each sample would eat the gain."""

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
        asking, asked = ctx.lengths = [grid.occupied.sum(1).tolist() for grid in (query_grid, key_grid)]
        _, heads, head_width = queries.shape
        sizes, ctx.scale = [heads * n * m for n, m in zip(asking, asked, strict=True)], head_width**-0.5
        factors = dropped_out(queries.new_ones(sum(sizes)), dropout).split(sizes)
        weights = [
            torch.bmm(q, k.mT).mul_(ctx.scale).softmax(-1)
            for q, k in zip(_by_sample(queries, asking), _by_sample(keys, asked), strict=True)
        ]
        kept = [w * factor.view_as(w) for w, factor in zip(weights, factors, strict=True)]
        ctx.save_for_backward(queries, keys, values, *weights, *kept)
        return _packed(list(map(torch.bmm, kept, _by_sample(values, asked))))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, *saved = ctx.saved_tensors
        asking, asked = ctx.lengths
        samples = zip(
            *(_by_sample(rows, asking) for rows in (gradient, queries)),
            *(_by_sample(rows, asked) for rows in (keys, values)),
            saved[: len(asking)],
            saved[len(asking) :],
            strict=True,
        )
        for_queries, for_keys, for_values = [], [], []
        for g, q, k, v, weights, kept in samples:
            weighted = torch.bmm(g, v.mT).mul_(kept)
            for_scores = weighted.addcmul_(weights, weighted.sum(-1, keepdim=True), value=-1).mul_(ctx.scale)
            for_queries.append(torch.bmm(for_scores, k))
            for_keys.append(torch.bmm(for_scores.mT, q))
            for_values.append(torch.bmm(kept.mT, g))
        return *map(_packed, (for_queries, for_keys, for_values)), None, None, None
