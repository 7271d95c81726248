"""Post-norm Transformer layers and the co-attention block, on packed rows."""

import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.attention import AttentionLayer, split_heads, weights_past_the_first
from pretrain.model.config import ModelConfig
from pretrain.model.packing import PackedIndex
from pretrain.model.primitives import QuickDropout


class AddAndNorm(nn.Module):
    """The end of every sublayer: project back to the stream, drop out, add the input, normalise."""

    def __init__(self, inner_width: int, width: int, config: ModelConfig) -> None:
        super().__init__()
        self.project = nn.Linear(inner_width, width)
        self.dropout = QuickDropout(config.dropout)
        self.norm = nn.LayerNorm(width, config.norm_epsilon)

    def forward(self, inner: Tensor, residual: Tensor) -> Tensor:
        return self.norm(residual + self.dropout(self.project(inner)))


class FeedForward(nn.Module):
    """The position-wise sublayer: two linear layers around a GELU."""

    def __init__(self, width: int, inner_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.expand = nn.Linear(width, inner_width)
        self.output = AddAndNorm(inner_width, width, config)

    def forward(self, rows: Tensor) -> Tensor:
        return self.output(F.gelu(self.expand(rows)), rows)


class QueryKeyValue(nn.Linear):
    """Attention's three projections as one matrix product, each split into [N, heads, head width]."""

    def __init__(self, width: int, attention_width: int, heads: int) -> None:
        super().__init__(width, 3 * attention_width)
        self.heads = heads

    def forward(  # type: ignore[override]
        self, rows: Tensor, output_rows: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Project `rows`. With `output_rows`, only those get a query."""
        if output_rows is None:
            return split_heads(F.linear(rows, self.weight, self.bias), 3, self.heads)
        sizes = [self.out_features // 3, 2 * self.out_features // 3]
        weights, biases = self.weight.split(sizes), self.bias.split(sizes)
        return (
            *split_heads(F.linear(output_rows, weights[0], biases[0]), 1, self.heads),
            *split_heads(F.linear(rows, weights[1], biases[1]), 2, self.heads),
        )


class TransformerLayer(AttentionLayer):
    """A BERT layer: self-attention within each sample, then the feed-forward sublayer."""

    def __init__(self, width: int, heads: int, ffn_width: int, config: ModelConfig) -> None:
        super().__init__(width // heads, config.dropout)
        self.qkv = QueryKeyValue(width, width, heads)
        self.attention_output = AddAndNorm(width, width, config)
        self.feed_forward = FeedForward(width, ffn_width, config)

    def forward(self, rows: Tensor, layout: PackedIndex, *, last: bool = False) -> Tensor:
        """Map [N, D] to [N, D]. The `last` layer reads all rows, but returns only `layout.output_rows`."""
        if last:
            outputs, output_grid = rows.index_select(0, layout.output_rows), layout.output_grid
            queries, keys, values = self.qkv(rows, outputs)
        else:
            outputs, output_grid = rows, layout.grid
            queries, keys, values = self.qkv(rows)
        attended = self.attend(queries, keys, values, output_grid, layout.grid)
        return self.feed_forward(self.attention_output(attended, outputs))


class CoAttention(AttentionLayer):
    """A co-attention block: each stream attends to the other's input, then has its own feed-forward."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.co_width // config.co_heads, config.dropout)
        self.text_qkv = QueryKeyValue(config.text_width, config.co_width, config.co_heads)
        self.visual_qkv = QueryKeyValue(config.visual_width, config.co_width, config.co_heads)
        self.text_output = AddAndNorm(config.co_width, config.text_width, config)
        self.visual_output = AddAndNorm(config.co_width, config.visual_width, config)
        self.text_feed_forward = FeedForward(config.text_width, config.text_ffn, config)
        self.visual_feed_forward = FeedForward(config.visual_width, config.visual_ffn, config)

    def forward(
        self,
        text: Tensor,
        visual: Tensor,
        text_layout: PackedIndex,
        visual_layout: PackedIndex,
        *,
        with_attention: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return both streams' new rows and, `with_attention`, the weights of [CLS] over the regions."""
        text_queries, text_keys, text_values = self.text_qkv(text)
        visual_queries, visual_keys, visual_values = self.visual_qkv(visual)
        text_grid, visual_grid = text_layout.grid, visual_layout.grid
        text_context = self.attend(text_queries, visual_keys, visual_values, text_grid, visual_grid)
        visual_context = self.attend(visual_queries, text_keys, text_values, visual_grid, text_grid)
        weights = None
        if with_attention:
            cls_rows = text_layout.output_rows[: len(text_grid.occupied)]
            weights = weights_past_the_first(text_queries.index_select(0, cls_rows), visual_keys, visual_grid)
        return (
            self.text_feed_forward(self.text_output(text_context, text)),
            self.visual_feed_forward(self.visual_output(visual_context, visual)),
            weights,
        )
