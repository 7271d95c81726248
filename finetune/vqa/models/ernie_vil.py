"""ERNIE-ViL with an answer head."""

import torch.nn.functional as F
from torch import nn

from finetune.vqa.models.base import Encoded, VqaModel
from finetune.vqa.models.inputs import Packer
from pretrain.model.backbone import ErnieVil, initialise
from pretrain.model.config import ModelConfig
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.primitives import AlignedLinear


class ErnieVilVqa(VqaModel):
    """The two-stream backbone, with a two-layer MLP on its fused vector."""

    config_type = ModelConfig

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
        decoder = AlignedLinear(width, answers)
        initialise(self.config, decoder)
        return decoder

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        encoding = self.backbone(text, regions, with_attention=True)
        return Encoded(encoding.fused, F.relu(self.answer_hidden(encoding.fused)), encoding.attention)
