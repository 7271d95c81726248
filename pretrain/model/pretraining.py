"""The backbone with its three pretraining heads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.backbone import ErnieVil, initialise
from pretrain.model.config import ModelConfig
from pretrain.model.dropout import QuickDropout
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.stored import Description, StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import ExtractorInfo


class Predictions(NamedTuple):
    tokens: Tensor  # [token targets, vocabulary]
    regions: Tensor  # [region targets, classes], or [region targets, F] where the shards have no classes
    matching: Tensor  # [B, 2]; column 1 is "the caption describes the image"


def _transform(width: int, config: ModelConfig) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, config.norm_epsilon))


class PretrainingModel(StoredModel):
    kind = "pretraining"
    lacking = "pretraining heads"
    config_type = ModelConfig

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, extractor: ExtractorInfo) -> None:
        super().__init__(config, tokenizer, extractor)
        self.backbone = ErnieVil(config, tokenizer.size, extractor.feature_width)
        self.token_transform = _transform(config.text_width, config)
        self.token_bias = nn.Parameter(torch.zeros(tokenizer.size))
        self.region_transform = _transform(config.visual_width, config)
        self.region_decoder = nn.Linear(config.visual_width, extractor.class_count or extractor.feature_width)
        self.matching_dropout = QuickDropout(config.dropout)
        self.matching_decoder = nn.Linear(config.co_width, 2)
        initialise(
            config, self.token_transform, self.region_transform, self.region_decoder, self.matching_decoder
        )

    def can_take_head(self, other: Description) -> bool:
        """Whether the outputs of `other`'s head mean the same as ours."""
        return other.kind == self.kind and other.extractor.class_count == self.extractor.class_count

    def forward(self, text: TextInput, regions: RegionInput) -> Predictions:
        # Every head runs even on zero rows: ZeRO needs all ranks to touch the same parameters in order.
        encoding = self.backbone(text, regions)
        tokens = self.token_transform(encoding.token_targets)
        return Predictions(
            tokens=F.linear(tokens, self.backbone.text_embedding.words.weight, self.token_bias),
            regions=self.region_decoder(self.region_transform(encoding.region_targets)),
            matching=self.matching_decoder(self.matching_dropout(encoding.fused)),
        )
