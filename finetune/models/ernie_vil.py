"""ERNIE-ViL with an answer head."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from finetune.models.base import Encoded, VqaModel
from finetune.models.inputs import Packer
from pretrain.model.backbone import ErnieVil, initialise
from pretrain.model.bert import start_text_stream
from pretrain.model.config import ModelConfig
from pretrain.model.layers import CoAttention
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.tokenizer import Tokenizer


class ErnieVilVqa(VqaModel):
    config_type = ModelConfig

    @classmethod
    def new_tokenizer(cls, config: ModelConfig, questions: Sequence[str]) -> Tokenizer:
        return Tokenizer.of_checkpoint(config.text_checkpoint)

    def start_text(self, glove: Path | None) -> None:
        start_text_stream(self.backbone, self.config)

    @property
    def packer(self) -> Packer:
        return Packer(self.tokenizer, self.config.max_tokens, self.config.image_token)

    def build(self) -> tuple[int, int]:
        width = self.config.co_width
        self.backbone = ErnieVil(self.config, self.tokenizer.size, self.extractor.feature_width)
        self.answer_hidden = nn.Linear(width, 2 * width)
        initialise(self.config, self.answer_hidden)
        return width, 2 * width

    def new_decoder(self, width: int, answers: int) -> nn.Linear:
        decoder = nn.Linear(width, answers)
        initialise(self.config, decoder)
        return decoder

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        """The attention is that of [CLS] in the last co-attention block, averaged over the heads."""
        # Fused attention never forms its weights, so this one row of them is worked out again.
        block = cast(CoAttention, self.backbone.co_attention[-1])
        projections: list[tuple[Tensor, ...]] = []
        with (
            block.text_qkv.register_forward_hook(lambda _, __, grids: projections.append(grids)),
            block.visual_qkv.register_forward_hook(lambda _, __, grids: projections.append(grids)),
        ):
            fused = self.backbone(text, regions).fused
        (queries, _, _), (_, keys, _) = projections
        with torch.no_grad():
            scores = (queries[:, :, :1] @ keys[:, :, 1:].mT)[:, :, 0].float() / math.sqrt(keys.shape[-1])
            absent = ~regions.layout.grid.occupied[:, None, 1:]
            attention = scores.masked_fill(absent, -math.inf).softmax(-1).mean(1)
        return Encoded(fused, self.answer_hidden(fused).relu(), attention)
