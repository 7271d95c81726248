"""Attention straight from packed rows, as Triton kernels. Import it only to use it, as it needs Triton.

One program serves one head of one sample, and alone writes those rows, so there are no atomics. All the
sample's keys fit one tile: the softmax takes one pass, and the backward kernel works it out again from
the inputs and the dropout seed, which are all that is saved.
"""

# Triton reads a kernel's annotations as types on the device, so only its constants have one.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_LENGTH = 128
HEAD_WIDTHS = (64, 128)
# Triton's interpreter multiplies bf16 wrongly, and a GPU would round fp32 products to TF32.
DTYPES = (torch.float16, torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16)

_DRAWS_PER_QUERY = tl.constexpr(MAX_LENGTH // 4)
_LARGEST_TILE = tl.constexpr(MAX_LENGTH * max(HEAD_WIDTHS))
_FILLER_TILE = tl.constexpr(16)
# Their values and alignment change with the batch, and must not cause a compilation.
_VARYING = ["query_offsets", "key_offsets", "seed", "query_rows", "key_rows"]


@triton.jit
def _span(offsets):
    """This sample's first row and its length. The row stays 64 bits wide, as it multiplies a stride."""
    first = tl.load(offsets + tl.program_id(0))
    return first, (tl.load(offsets + tl.program_id(0) + 1) - first).to(tl.int32)


@triton.jit
def _cells(rows, stride, first, TILE: tl.constexpr, WIDTH: tl.constexpr):
    corner = rows + first * stride + tl.program_id(1) * WIDTH
    return corner + (tl.arange(0, TILE)[:, None] * stride + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load(rows, stride, first, count, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """This head of `count` rows, and zeros below them."""
    return tl.load(_cells(rows, stride, first, TILE, WIDTH), tl.arange(0, TILE)[:, None] < count, 0.0)


@triton.jit
def _store(rows, stride, first, count, tile):
    cells = _cells(rows, stride, first, tile.shape[0], tile.shape[1])
    tl.store(cells, tile.to(rows.dtype.element_ty), tl.arange(0, tile.shape[0])[:, None] < count)


@triton.jit
def _zero_filler(rows, stride, offsets, row_count, WIDTH: tl.constexpr):
    """The samples' programs take turns at the rows that belong to none of them."""
    samples = tl.num_programs(0)
    first = tl.load(offsets + samples) + tl.program_id(0) * _FILLER_TILE
    while first < row_count:
        _store(rows, stride, first, row_count - first, tl.zeros((_FILLER_TILE, WIDTH), tl.float32))
        first += samples * _FILLER_TILE


@triton.jit
def _softmax(q, k, key_count, WIDTH: tl.constexpr):
    scores = tl.dot(q, tl.trans(k)) * WIDTH**-0.5
    # Finite, so that a sample without keys gives zeros and not NaN.
    scores = tl.where(tl.arange(0, k.shape[0])[None, :] < key_count, scores, -1e30)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


@triton.jit
def _kept(seed, dropout, start, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """The dropout mask of the queries from `start` on. It does not depend on the tiles' sizes.

    Each program has its own Philox key, so no counter overflows. All four numbers of a draw are used,
    since a draw costs more than the rest of a score.
    """
    stream = tl.load(seed) + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    counters = (start + tl.arange(0, QUERIES))[:, None] * _DRAWS_PER_QUERY + tl.arange(0, KEYS // 4)[None, :]
    a, b, c, d = tl.rand4x(stream, counters)
    return tl.interleave(tl.interleave(a, b), tl.interleave(c, d)) >= dropout


@triton.jit(do_not_specialize=_VARYING)
def forward_kernel(
    query, key, value, query_stride, key_stride, value_stride, query_offsets, key_offsets, seed, dropout,
    output, stride, query_rows,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first_query, query_count = _span(query_offsets)
    first_key, key_count = _span(key_offsets)
    k = _load(key, key_stride, first_key, key_count, KEYS, WIDTH)
    v = _load(value, value_stride, first_key, key_count, KEYS, WIDTH)
    for start in range(0, query_count, QUERIES):
        first, count = first_query + start, query_count - start
        weights = _softmax(_load(query, query_stride, first, count, QUERIES, WIDTH), k, key_count, WIDTH)
        if seed is not None:
            weights = tl.where(_kept(seed, dropout, start, QUERIES, KEYS), weights * (1 / (1 - dropout)), 0.0)
        _store(output, stride, first, count, tl.dot(weights.to(v.dtype), v))
    _zero_filler(output, stride, query_offsets, query_rows, WIDTH)


@triton.jit(do_not_specialize=_VARYING)
def backward_kernel(
    query, key, value, query_stride, key_stride, value_stride, query_offsets, key_offsets, seed, dropout,
    output_gradient, query_gradient, key_gradient, value_gradient, stride, query_rows, key_rows,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first_query, query_count = _span(query_offsets)
    first_key, key_count = _span(key_offsets)
    k = _load(key, key_stride, first_key, key_count, KEYS, WIDTH)
    if KEYS * WIDTH < _LARGEST_TILE:
        v = _load(value, value_stride, first_key, key_count, KEYS, WIDTH)
    for_keys = tl.zeros((KEYS, WIDTH), tl.float32)
    for_values = tl.zeros((KEYS, WIDTH), tl.float32)
    for start in range(0, query_count, QUERIES):
        first, count = first_query + start, query_count - start
        q = _load(query, query_stride, first, count, QUERIES, WIDTH)
        # Zero past the last query, so that those rows of the tile add nothing to the sums below.
        for_output = _load(output_gradient, stride, first, count, QUERIES, WIDTH)
        weights = _softmax(q, k, key_count, WIDTH)
        kept = weights
        if seed is not None:
            kept = tl.where(_kept(seed, dropout, start, QUERIES, KEYS), weights * (1 / (1 - dropout)), 0.0)
        for_values = tl.dot(tl.trans(kept.to(q.dtype)), for_output, for_values)
        if KEYS * WIDTH == _LARGEST_TILE:  # kept for the whole loop, it would overflow sm_86's shared memory
            v = _load(value, value_stride, first_key, key_count, KEYS, WIDTH)
        weighted = tl.dot(for_output, tl.trans(v)) * kept
        for_scores = ((weighted - weights * tl.sum(weighted, 1)[:, None]) * WIDTH**-0.5).to(q.dtype)
        for_keys = tl.dot(tl.trans(for_scores), q, for_keys)
        _store(query_gradient, stride, first, count, tl.dot(for_scores, k))
    _store(key_gradient, stride, first_key, key_count, for_keys)
    _store(value_gradient, stride, first_key, key_count, for_values)
    _zero_filler(query_gradient, stride, query_offsets, query_rows, WIDTH)
    _zero_filler(key_gradient, stride, key_offsets, key_rows, WIDTH)
    _zero_filler(value_gradient, stride, key_offsets, key_rows, WIDTH)


def launch_settings(head_width: int, max_keys: int) -> dict[str, int]:
    """Three key tiles for each width, with warps enough to keep the backward kernel's sums in registers.

    Queries come in the smallest tile that `tl.dot` takes, so that a short sample stops early.
    """
    keys = max(triton.next_power_of_2(max_keys), 32)
    warps = 8 if keys == MAX_LENGTH else 4
    return {"QUERIES": 16, "KEYS": keys, "WIDTH": head_width, "num_warps": warps, "num_stages": 1}


def _launch(kernel: Any, inputs: tuple[Any, ...], *others: Tensor | int) -> None:
    query, key, value, query_offsets, key_offsets, max_keys, dropout, seed = inputs
    _, heads, width = query.shape
    parts = [part if part.stride()[1:] == (width, 1) else part.contiguous() for part in (query, key, value)]
    strides = [part.stride(0) for part in parts]
    offsets = query_offsets.contiguous(), key_offsets.contiguous()
    with torch.cuda.device_of(query):
        kernel[len(query_offsets) - 1, heads](
            *parts, *strides, *offsets, seed, dropout, *others, **launch_settings(width, max_keys)
        )


_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
    "SymInt max_keys, float dropout, Tensor? seed"
)


def _empty_output(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def _empty_gradients(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(map(_empty_output, inputs[:3]))


@torch.library.custom_op("scenevil::packed_attention", mutates_args=(), schema=f"({_INPUTS}) -> Tensor")
def _forward(*inputs: Any) -> Tensor:
    output = _empty_output(*inputs)
    _launch(forward_kernel, inputs, output, output.shape[1:].numel(), len(output))
    return output


@torch.library.custom_op(
    "scenevil::packed_attention_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
)
def _backward(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    gradients = _empty_gradients(gradient, *inputs)
    sizes = gradient.shape[1:].numel(), len(gradients[0]), len(gradients[1])
    _launch(backward_kernel, inputs, gradient.contiguous(), *gradients, *sizes)
    return gradients


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.max_keys, ctx.dropout, seed = inputs
    ctx.save_for_backward(*tensors, seed)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, seed = ctx.saved_tensors
    return *_backward(gradient, *tensors, ctx.max_keys, ctx.dropout, seed), *[None] * 5


_forward.register_fake(_empty_output)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save_inputs)


def supports(head_width: int, max_queries: int, max_keys: int, dtype: torch.dtype) -> bool:
    return (
        head_width in HEAD_WIDTHS and dtype in DTYPES and max_queries <= MAX_LENGTH and max_keys <= MAX_LENGTH
    )


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_queries: int,
    max_keys: int,
    dropout: float,
) -> Tensor:
    """Each sample's queries attend to its keys. All rows are [rows, heads, head width], as is the result.

    Sample `n` has the rows from `offsets[n]` up to `offsets[n + 1]`, and the offsets start at 0. Rows past
    the last sample are filler: they are not read, and their outputs and gradients are zero. No sample may
    have more than `max_keys` keys, which is not checked, as that would wait for the device.
    """
    if not supports(query.shape[2], max_queries, max_keys, query.dtype):
        raise ValueError(f"no kernel for {max_queries} x {max_keys} {query.dtype} heads of {query.shape[2]}")
    if query_offsets.shape != key_offsets.shape or query_offsets.shape[0] < 2:
        raise ValueError("queries and keys need offsets for the same samples, and for one at least")
    # A tensor from torch's generator: new on each replay of a CUDA graph, and the same when recomputed.
    seed = torch.randint(2**62, (1,), device=query.device) if dropout else None
    return _forward(query, key, value, query_offsets, key_offsets, max_keys, float(dropout), seed)
