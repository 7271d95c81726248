"""Bottom-up and top-down attention with weight norm and ReLU: the form that LMH and AttReg build on."""

from dataclasses import dataclass

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from finetune.vqa.models.base import Encoded
from finetune.vqa.models.inputs import for_each_row, pooled
from finetune.vqa.models.words import WordModel, WordModelConfig
from pretrain.model.config import Dropout
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.primitives import QuickDropout


@dataclass
class UpDnConfig(WordModelConfig):
    width: PositiveInt = 1024
    dropout: Dropout = 0.2


class NormedLinear(nn.Linear):
    """A linear layer under weight norm, with one gain for the whole matrix, not one for each row."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.gain = nn.Parameter(self.weight.detach().norm().view(1))

    def forward(self, rows: Tensor) -> Tensor:
        scale = self.gain / self.weight.float().norm()
        return F.linear(rows, self.weight * scale.to(self.weight.dtype), self.bias)


class UpDn(WordModel):
    """A GRU over the question, and one glimpse of product attention over the regions."""

    config_type = UpDnConfig

    def build(self) -> tuple[int, int]:
        width, features = self.config.width, self.extractor.feature_width
        self.build_reader(nn.GRU, width)
        self.attention_region = NormedLinear(features, width)
        self.attention_question = NormedLinear(width, width)
        self.attention_score = nn.Sequential(QuickDropout(self.config.dropout), NormedLinear(width, 1))
        self.fuse_question = NormedLinear(width, width)
        self.fuse_image = NormedLinear(features, width)
        self.classifier = NormedLinear(width, 2 * width)
        return width, 2 * width

    def new_decoder(self, width: int, answers: int) -> nn.Linear:
        return NormedLinear(width, answers)

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        question, grid = self.read_to_end(text), regions.layout.grid
        features = regions.features.to(question.dtype)
        wanted = for_each_row(self.attention_question(question).relu(), grid)
        scores = self.attention_score(self.attention_region(features).relu() * wanted)
        image, attention = pooled(features, scores, grid)
        fused = self.fuse_question(question).relu() * self.fuse_image(image).relu()
        return Encoded(fused, self.classifier(fused).relu(), attention)
