"""Attention straight from packed rows, as Triton kernels. Import it only to use it, as it needs Triton.

It is FlashAttention for short samples. One program serves one head of one sample, and walks that sample's
own queries and keys in tiles of 16. It alone writes those rows, so there are no atomics. The backward kernel
works the weights out again, from each query's log-sum-exp and the dropout seed.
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
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 1}

_TILE = tl.constexpr(16)  # the smallest that `tl.dot` takes, and most captions fit one
_DRAWS_PER_QUERY = tl.constexpr(MAX_LENGTH // 4)
_MASKED = tl.constexpr(-1e30)  # finite, so that a sample without keys gives zeros and not NaN
# Their values and alignment change with the batch, and must not cause a compilation.
_VARYING = ["query_offsets", "key_offsets", "seed", "query_rows", "key_rows"]


@triton.jit
def _span(offsets):
    """This sample's first row and its length. The row stays 64 bits wide, as it multiplies a stride."""
    first = tl.load(offsets + tl.program_id(0))
    return first, (tl.load(offsets + tl.program_id(0) + 1) - first).to(tl.int32)


@triton.jit
def _cells(rows, stride, first, WIDTH: tl.constexpr):
    """Pointers to this head of a tile of rows."""
    corner = rows + first * stride + tl.program_id(1) * WIDTH
    return corner + (tl.arange(0, _TILE)[:, None] * stride + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load(rows, stride, first, count, WIDTH: tl.constexpr):
    """A tile with this head of `count` rows, and zeros below them."""
    return tl.load(_cells(rows, stride, first, WIDTH), tl.arange(0, _TILE)[:, None] < count, 0.0)


@triton.jit
def _store(rows, stride, first, count, tile):
    cells = _cells(rows, stride, first, tile.shape[1])
    tl.store(cells, tile.to(rows.dtype.element_ty), tl.arange(0, _TILE)[:, None] < count)


@triton.jit
def _per_query(values, first):
    """Pointers to this head of a tile of queries, in a tensor of [rows, heads]."""
    return values + first * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, _TILE) * tl.num_programs(1)


@triton.jit
def _zero_filler(rows, stride, offsets, row_count, WIDTH: tl.constexpr):
    """Zero the rows that belong to no sample. The samples' programs take turns at them."""
    samples = tl.num_programs(0)
    first = tl.load(offsets + samples) + tl.program_id(0) * _TILE
    while first < row_count:
        _store(rows, stride, first, row_count - first, tl.zeros((_TILE, WIDTH), tl.float32))
        first += samples * _TILE


@triton.jit
def _scores(q, k, key_count):
    scores = tl.dot(q, tl.trans(k)) * q.shape[1] ** -0.5
    return tl.where(tl.arange(0, _TILE)[None, :] < key_count, scores, _MASKED)


@triton.jit
def _dropped_out(weights, seed, dropout, query_start, key_start):
    """Apply dropout to a tile of weights. A weight's draw follows from the seed and its place alone.

    Each program has its own Philox key, so no counter overflows. All four numbers of a draw are used,
    since a draw costs more than the rest of a score.
    """
    if seed is not None:
        stream = tl.load(seed) + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        rows = (query_start + tl.arange(0, _TILE))[:, None] * _DRAWS_PER_QUERY
        a, b, c, d = tl.rand4x(stream, rows + key_start // 4 + tl.arange(0, _TILE // 4)[None, :])
        kept = tl.interleave(tl.interleave(a, b), tl.interleave(c, d)) >= dropout
        weights = tl.where(kept, weights * (1 / (1 - dropout)), 0.0)
    return weights


@triton.jit(do_not_specialize=_VARYING)
def forward_kernel(
    query, key, value, query_stride, key_stride, value_stride, query_offsets, key_offsets, seed, dropout,
    output, log_sums, stride, query_rows, WIDTH: tl.constexpr,
):  # fmt: skip
    first_query, query_count = _span(query_offsets)
    first_key, key_count = _span(key_offsets)
    for query_start in range(0, query_count, _TILE):
        first, count = first_query + query_start, query_count - query_start
        q = _load(query, query_stride, first, count, WIDTH)
        # An online softmax: both sums are relative to the highest score so far.
        highest, total = tl.full((_TILE,), _MASKED, tl.float32), tl.zeros((_TILE,), tl.float32)
        attended = tl.zeros((_TILE, WIDTH), tl.float32)
        for key_start in range(0, tl.maximum(key_count, 1), _TILE):
            k = _load(key, key_stride, first_key + key_start, key_count - key_start, WIDTH)
            v = _load(value, value_stride, first_key + key_start, key_count - key_start, WIDTH)
            scores = _scores(q, k, key_count - key_start)
            higher = tl.maximum(highest, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
            highest, total = higher, total * decay + tl.sum(weights, 1)
            kept = _dropped_out(weights, seed, dropout, query_start, key_start)
            attended = tl.dot(kept.to(v.dtype), v, attended * decay[:, None])
        _store(output, stride, first, count, attended * (1 / total)[:, None])
        tl.store(_per_query(log_sums, first), highest + tl.log(total), tl.arange(0, _TILE) < count)
    _zero_filler(output, stride, query_offsets, query_rows, WIDTH)


@triton.jit(do_not_specialize=_VARYING)
def backward_kernel(
    query, key, value, query_stride, key_stride, value_stride, query_offsets, key_offsets, seed, dropout,
    output, log_sums, output_gradient, query_gradient, key_gradient, value_gradient,
    stride, query_rows, key_rows, WIDTH: tl.constexpr,
):  # fmt: skip
    first_query, query_count = _span(query_offsets)
    first_key, key_count = _span(key_offsets)
    for key_start in range(0, tl.maximum(key_count, 1), _TILE):
        keys_left = key_count - key_start
        k = _load(key, key_stride, first_key + key_start, keys_left, WIDTH)
        v = _load(value, value_stride, first_key + key_start, keys_left, WIDTH)
        dk, dv = tl.zeros((_TILE, WIDTH), tl.float32), tl.zeros((_TILE, WIDTH), tl.float32)
        for query_start in range(0, query_count, _TILE):
            first, count = first_query + query_start, query_count - query_start
            q = _load(query, query_stride, first, count, WIDTH)
            # Zero past the last query, so that those rows of the tile add nothing to the sums below.
            d_out = _load(output_gradient, stride, first, count, WIDTH)
            delta = tl.sum(d_out.to(tl.float32) * _load(output, stride, first, count, WIDTH), 1)
            log_sum = tl.load(_per_query(log_sums, first), tl.arange(0, _TILE) < count, 0.0)
            weights = tl.exp(_scores(q, k, keys_left) - log_sum[:, None])
            kept = _dropped_out(weights, seed, dropout, query_start, key_start)
            dv = tl.dot(tl.trans(kept.to(q.dtype)), d_out, dv)
            d_scores = tl.dot(d_out, tl.trans(v)) * kept - weights * delta[:, None]
            d_scores = (d_scores * WIDTH**-0.5).to(q.dtype)
            dk = tl.dot(tl.trans(d_scores), q, dk)
            # A query's gradient adds up in memory, from the second tile of keys on.
            dq = _load(query_gradient, stride, first, tl.where(key_start > 0, count, 0), WIDTH)
            _store(query_gradient, stride, first, count, tl.dot(d_scores, k, dq.to(tl.float32)))
        _store(key_gradient, stride, first_key + key_start, keys_left, dk)
        _store(value_gradient, stride, first_key + key_start, keys_left, dv)
        tl.debug_barrier()  # or a thread might read a query's gradient before another has written it
    _zero_filler(query_gradient, stride, query_offsets, query_rows, WIDTH)
    _zero_filler(key_gradient, stride, key_offsets, key_rows, WIDTH)
    _zero_filler(value_gradient, stride, key_offsets, key_rows, WIDTH)


def _launch(kernel: Any, inputs: tuple[Any, ...], *others: Tensor | int) -> None:
    query, key, value, query_offsets, key_offsets, seed, dropout = inputs
    _, heads, width = query.shape
    parts = [part if part.stride()[1:] == (width, 1) else part.contiguous() for part in (query, key, value)]
    strides = [part.stride(0) for part in parts]
    offsets = query_offsets.contiguous(), key_offsets.contiguous()
    with torch.cuda.device_of(query):
        kernel[len(query_offsets) - 1, heads](
            *parts, *strides, *offsets, seed, dropout, *others, WIDTH=width, **LAUNCH_OPTIONS
        )


_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
    "Tensor? seed, float dropout"
)


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _empty_gradients(_gradient: Tensor, _output: Tensor, _sums: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(rows.new_empty(rows.shape) for rows in inputs[:3])


@torch.library.custom_op(
    "scenevil::packed_attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)"
)
def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    output, log_sums = _empty_outputs(*inputs)
    _launch(forward_kernel, inputs, output, log_sums, output.shape[1:].numel(), len(output))
    return output, log_sums


@torch.library.custom_op(
    "scenevil::packed_attention_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor output, Tensor log_sums, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
)
def _backward(gradient: Tensor, output: Tensor, log_sums: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    gradients = _empty_gradients(gradient, output, log_sums, *inputs)
    given = (part.contiguous() for part in (output, log_sums, gradient))
    sizes = gradient.shape[1:].numel(), len(gradients[0]), len(gradients[1])
    _launch(backward_kernel, inputs, *given, *gradients, *sizes)
    return gradients


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.dropout = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *tensors)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(gradient, *ctx.saved_tensors, ctx.dropout), *[None] * 4


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save_for_backward)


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
    """Let each sample's queries attend to its keys. Inputs and result are [rows, heads, head width].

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
    return _forward(query, key, value, query_offsets, key_offsets, seed, float(dropout))[0]
