"""The base of the models that score candidates, and the rule for a correct choice."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.common.accuracy import count_ahead
from pretrain.model.backbone import ErnieVil, initialise
from pretrain.model.config import ModelConfig
from pretrain.model.metadata import ModelMetadata
from pretrain.model.primitives import QuickDropout
from pretrain.model.stored import StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import ExtractorInfo

ABSENT = -1e4
"""The score of a candidate that is not there: finite, but with no loss, no gradient and no probability."""


class ScoreHead(nn.Linear):
    """A linear head that computes in fp32, as bf16's few values would tie in a ranking."""

    def forward(self, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return F.linear(rows.float(), self.weight.float(), self.bias.float())


class ScoringModel(StoredModel):
    """ERNIE-ViL with linear heads, which a subclass creates in `build_heads`."""

    config_type = ModelConfig

    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, extractor: ExtractorInfo, head_dropout: float = 0.0
    ) -> None:
        super().__init__(config, tokenizer, extractor)
        self.backbone = ErnieVil(config, tokenizer.size, extractor.feature_width)
        self.head_dropout = QuickDropout(head_dropout)
        for name, head in self.build_heads().items():
            initialise(config, head)
            self.add_module(name, head)

    def build_heads(self) -> dict[str, ScoreHead]:
        """Create the heads, keyed by the names of the attributes that will hold them."""
        raise NotImplementedError

    def head_settings(self) -> dict[str, Any]:
        return {"head_dropout": self.head_dropout.p}

    def reusable_parts(self, earlier: ModelMetadata) -> set[str]:
        return self.parts if earlier.kind == self.kind else {"backbone"}


def is_hit(scores: Tensor, right: Tensor) -> Tensor:
    """Whether, in each row of `scores` [B, K], a candidate marked `right` beats all others. A tie is none."""
    return count_ahead(scores, right) == 0
