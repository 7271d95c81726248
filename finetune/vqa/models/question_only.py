"""A blind baseline: what the questions alone give away."""

from dataclasses import dataclass

from pydantic import PositiveInt
from torch import nn

from finetune.vqa.models.base import Encoded
from finetune.vqa.models.words import WordModel, WordModelConfig
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.primitives import QuickDropout


@dataclass
class QuestionOnlyConfig(WordModelConfig):
    width: PositiveInt = 512


class QuestionOnly(WordModel):
    config_type = QuestionOnlyConfig
    exposes_attention = False

    def build(self) -> tuple[int, int]:
        width = self.config.width
        self.build_reader(nn.GRU, width)
        self.classifier = nn.Sequential(QuickDropout(self.config.dropout), nn.Linear(width, width), nn.ReLU())
        return width, width

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        question = self.read_to_end(text)
        return Encoded(question, self.classifier(question))
