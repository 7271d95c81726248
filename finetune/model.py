"""ERNIE-ViL with an answer head."""

import math
from typing import Any

from torch import Tensor, nn

from pretrain.model.backbone import initialise
from pretrain.model.config import ModelConfig
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.stored import Description, StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import ExtractorInfo


class VqaModel(StoredModel):
    kind = "vqa"
    lacking = "trained answer head; fine-tune it with `vil-finetune train --init`"

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        extractor: ExtractorInfo,
        answers: list[str],
        head_dropout: float,
    ) -> None:
        super().__init__(config, tokenizer, extractor)
        self.answers = answers
        self.answer_hidden = nn.Linear(config.co_width, 2 * config.co_width)
        self.answer_dropout = nn.Dropout(head_dropout)
        self.answer_decoder = nn.Linear(2 * config.co_width, len(answers))
        initialise(config, self.answer_hidden, self.answer_decoder)
        # Start at one right answer in all. From even odds, the first steps only push every logit down.
        nn.init.constant_(self.answer_decoder.bias, -math.log(len(answers)))

    def head_settings(self) -> dict[str, Any]:
        return {"answers": self.answers, "head_dropout": self.answer_dropout.p}

    def can_take_head(self, other: Description) -> bool:
        return super().can_take_head(other) and other.head["answers"] == self.answers

    def forward(self, text: TextInput, regions: RegionInput) -> Tensor:
        """Logits, [B, answers]."""
        fused = self.backbone(text, regions).fused
        return self.answer_decoder(self.answer_dropout(self.answer_hidden(fused).relu()))
