"""ERNIE-ViL: a text stream and a visual stream, joined by co-attention.

With two text-only layers and two co-attention blocks (T, V: self-attention layers; C: co-attention):

    [CLS] tokens  - embed - T0 - T1 -+- C0 -+- T2 -+- C1 -+- T3 - pooler -+
                                     |      |      |      |               x - fused vector
    [IMG] regions - embed -----------+      +- V0 -+      +- V1 - pooler -+
"""

from itertools import chain
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.config import ModelConfig
from pretrain.model.layers import CoAttention, TransformerLayer
from pretrain.model.packing import PackedIndex, RegionInput, TextInput
from pretrain.model.primitives import AlignedLinear, QuickDropout

INIT_STD = 0.02


class Encoding(NamedTuple):
    """The backbone's outputs: a vector for each pair, and a row for each target of a loss."""

    fused: Tensor  # [B, co_width], the product of the pooled [CLS] and [IMG]
    token_targets: Tensor  # [targets, text_width]
    region_targets: Tensor  # [targets, visual_width]
    attention: Tensor | None  # [B, L - 1], of [CLS] over the regions in the last co-attention block


def initialise(config: ModelConfig, *modules: nn.Module) -> None:
    """Draw new weights for every linear layer and embedding in `modules`."""
    for part in nn.ModuleList(modules).modules():
        if isinstance(part, nn.Linear):
            nn.init.zeros_(part.bias)
            _truncated_normal(
                part.weight, INIT_STD if config.init_scale == "paper" else part.in_features**-0.5
            )
        elif isinstance(part, nn.Embedding):
            _truncated_normal(part.weight, INIT_STD)


def _truncated_normal(weight: Tensor, std: float) -> None:
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


class TextEmbedding(nn.Module):
    """BERT's embedding: the sum of a token's word, position and segment, normalised."""

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, config.text_width)
        self.positions = nn.Embedding(config.positions, config.text_width)
        self.segments = nn.Embedding(config.segments, config.text_width)
        self.norm = nn.LayerNorm(config.text_width, config.norm_epsilon)
        self.dropout = QuickDropout(config.dropout)

    def forward(self, text: TextInput) -> Tensor:
        rows = self.words(text.token_ids) + self.positions(text.positions) + self.segments(text.segments)
        return self.dropout(self.norm(rows))


class RegionEmbedding(nn.Module):
    """The sum of a region's projected features and its projected box, normalised."""

    def __init__(self, config: ModelConfig, feature_width: int) -> None:
        super().__init__()
        self.feature_dropout = QuickDropout(config.feature_dropout)
        self.features = nn.Linear(feature_width, config.visual_width)
        self.boxes = AlignedLinear(5, config.visual_width)
        self.norm = nn.LayerNorm(config.visual_width, config.norm_epsilon)
        self.dropout = QuickDropout(config.dropout)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        return self.dropout(self.norm(self.features(self.feature_dropout(features)) + self.boxes(boxes)))


class ErnieVil(nn.Module):
    """The two-stream backbone: from packed text and regions to their fused vector and the targets' rows."""

    def __init__(self, config: ModelConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.text_embedding = TextEmbedding(config, vocabulary_size)
        self.region_embedding = RegionEmbedding(config, feature_width)
        self.text_layers = nn.ModuleList(
            TransformerLayer(config.text_width, config.text_heads, config.text_ffn, config)
            for _ in range(config.text_layers)
        )
        self.visual_layers = nn.ModuleList(
            TransformerLayer(config.visual_width, config.visual_heads, config.visual_ffn, config)
            for _ in range(config.visual_layers)
        )
        self.co_attention = nn.ModuleList(CoAttention(config) for _ in range(config.visual_layers))
        self.text_pooler = nn.Linear(config.text_width, config.co_width)
        self.visual_pooler = nn.Linear(config.visual_width, config.co_width)
        self.text_only_layers = config.text_layers - config.visual_layers
        initialise(config, self)

    def forward(self, text: TextInput, regions: RegionInput, *, with_attention: bool = False) -> Encoding:
        words, visual = self.encode_apart(text, regions)
        return self.fuse(words, visual, text.layout, regions.layout, with_attention=with_attention)

    def encode_apart(self, text: TextInput, regions: RegionInput) -> tuple[Tensor, Tensor]:
        """Run both streams up to the first co-attention block: [T, text_width] and [R, visual_width]."""
        words = self.encode_text(text)
        return words, self.region_embedding(regions.features.to(words.dtype), regions.boxes.to(words.dtype))

    def encode_text(self, text: TextInput) -> Tensor:
        """Run the text stream up to the first co-attention block: [T, text_width]."""
        words = self.text_embedding(text)
        for depth in range(self.text_only_layers):
            words = self.text_layers[depth](words, text.layout)
        return words

    def fuse(
        self,
        words: Tensor,
        visual: Tensor,
        text_layout: PackedIndex,
        visual_layout: PackedIndex,
        *,
        with_attention: bool = False,
    ) -> Encoding:
        """Run the co-attention blocks and the poolers on the rows that `encode_apart` gives."""
        for depth, co_attention in enumerate(self.co_attention):
            last = depth == len(self.co_attention) - 1
            words, visual, attention = co_attention(
                words, visual, text_layout, visual_layout, with_attention=last and with_attention
            )
            words = self.text_layers[self.text_only_layers + depth](words, text_layout, last=last)
            visual = self.visual_layers[depth](visual, visual_layout, last=last)

        # The last layers return each sample's first row, and then the targets.
        samples = len(text_layout.grid.occupied)
        fused = F.relu(self.text_pooler(words[:samples])) * F.relu(self.visual_pooler(visual[:samples]))
        return Encoding(fused, words[samples:], visual[samples:], attention)

    def layers_from_top(self) -> dict[nn.Module, int]:
        """Return each layer's depth below the poolers, as the official layer-wise decay counts it."""
        alone, joined = self.text_layers[: self.text_only_layers], self.text_layers[self.text_only_layers :]
        text = [self.text_embedding, *alone, *chain(*zip(self.co_attention, joined, strict=True))]
        visual = [self.region_embedding, *chain(*zip(self.co_attention, self.visual_layers, strict=True))]
        return {layer: depth for stream in (text, visual) for depth, layer in enumerate(reversed(stream), 1)}
