"""The `model` section of a recipe. The defaults are ERNIE-ViL base."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

Dropout = Annotated[float, Field(ge=0, lt=1)]


@dataclass
class ModelConfig:
    """The network's sizes. The tokenizer decides the vocabulary, and the shards the features and classes."""

    text_checkpoint: str = "google-bert/bert-base-uncased"
    """A BERT-shaped transformers checkpoint, by hub name or folder. It gives the tokenizer."""
    text_init: Literal["all", "words", "none"] = "all"
    """What else it gives: the whole text stream, only word embeddings (reduced to fit), or nothing."""
    text_layers: PositiveInt = 12
    text_width: PositiveInt = 768
    text_heads: PositiveInt = 12
    text_ffn: PositiveInt = 3072
    visual_layers: PositiveInt = 6
    """Also the number of co-attention blocks: one precedes each of the last text layers."""
    visual_width: PositiveInt = 1024
    visual_heads: PositiveInt = 8
    visual_ffn: PositiveInt = 1024
    co_width: PositiveInt = 1024
    """The width of co-attention, and of the two poolers."""
    co_heads: PositiveInt = 8
    positions: PositiveInt = 512
    segments: PositiveInt = 4
    max_tokens: Annotated[int, Field(ge=3)] = 36
    """Text is cut to this length, [CLS] and [SEP] included."""
    image_token: Literal["mean", "pooled"] = "mean"
    """The feature of [IMG]: the mean of the visible regions, or the extractor's of the whole image."""
    dropout: Dropout = 0.1
    feature_dropout: Dropout = 0.0
    """Dropout on the regions' features, so that a small corpus's images are not learnt by heart."""
    norm_epsilon: PositiveFloat = 1e-5
    init_scale: Literal["paper", "fan_in"] = "paper"
    """The deviation of new linear weights: 0.02, or one over the root of their inputs. At 0.02 a
    narrow model hardly notices the boxes, and attends to everything alike for hundreds of steps."""

    def __post_init__(self) -> None:
        for part in ("text", "visual", "co"):
            width, heads = getattr(self, f"{part}_width"), getattr(self, f"{part}_heads")
            if width % heads:
                raise ValueError(f"{part}_width {width} is not a multiple of {part}_heads {heads}")
        if self.visual_layers > self.text_layers:
            raise ValueError(f"visual_layers {self.visual_layers} exceeds text_layers {self.text_layers}")
        if self.max_tokens > self.positions:
            raise ValueError(f"max_tokens {self.max_tokens} exceeds positions {self.positions}")
