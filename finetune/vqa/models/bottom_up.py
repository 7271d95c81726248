"""Bottom-up and top-down attention (Anderson et al., CVPR 2018), in its two forms."""

import math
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
class ButdConfig(WordModelConfig):
    """The `model` keys of BUTD."""

    width: PositiveInt = 512
    normalise_features: bool = True
    """Scale each region's features to one length, at which their mean square is 1."""


def gated_tanh(both_halves: Tensor) -> Tensor:
    values, gates = both_halves.chunk(2, -1)
    return values.tanh() * gates.sigmoid()


class Butd(WordModel):
    """BUTD as in the paper: a GRU, and one glimpse of attention over the regions, in gated tanh layers."""

    config_type = ButdConfig

    def build(self) -> tuple[int, int]:
        width, features = self.config.width, self.extractor.feature_width
        self.build_reader(nn.GRU, width)
        # One layer over [region; question], in two blocks, so that the question's is computed once.
        self.attention_region = nn.Linear(features, 2 * width)
        self.attention_question = nn.Linear(width, 2 * width, bias=False)
        self.attention_score = nn.Sequential(
            QuickDropout(self.config.dropout), nn.Linear(width, 1, bias=False)
        )
        self.fuse_question = nn.Linear(width, 2 * width)
        self.fuse_image = nn.Linear(features, 2 * width)
        self.classifier = nn.Linear(width, 2 * width)
        for layer in (
            self.attention_region,
            self.attention_question,
            self.fuse_question,
            self.fuse_image,
            self.classifier,
        ):
            # A half-open gate halves the signal. At torch's own scale, two layers' product is near zero.
            nn.init.normal_(layer.weight, std=2 / math.sqrt(layer.in_features))
        return width, width

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        question, grid = self.read_to_end(text), regions.layout.grid
        features = regions.features.float()
        if self.config.normalise_features:
            features = F.normalize(features) * math.sqrt(features.shape[1])
        features = features.to(question.dtype)
        joint = self.attention_region(features) + for_each_row(self.attention_question(question), grid)
        image, attention = pooled(features, self.attention_score(gated_tanh(joint)), grid)
        fused = gated_tanh(self.fuse_question(question)) * gated_tanh(self.fuse_image(image))
        return Encoded(fused, gated_tanh(self.classifier(fused)), attention)


@dataclass
class UpDnConfig(WordModelConfig):
    """The `model` keys of UpDn."""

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
    """UpDn, the form that LMH and AttReg build on: weight norm, ReLU, and product attention."""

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
