"""What `match`, `search` and `embed` need of a stored model, whichever task it was trained for."""

from pathlib import Path
from typing import Self

from torch import nn

from pretrain.common.errors import InputError
from pretrain.model.backbone import ErnieVil
from pretrain.model.config import ModelConfig
from pretrain.model.metadata import ERNIE_VIL, ModelMetadata
from pretrain.model.pretraining import NO_HEADS
from pretrain.model.stored import StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.model.vectors import VectorHead


class Scorer(StoredModel):
    """The backbone of any ERNIE-ViL model, with its matching head and its vector head if it has them."""

    is_partial = True
    stored_kind: str
    vector_head: VectorHead | None

    @classmethod
    def from_metadata(cls, name: object, folder: Path, metadata: ModelMetadata, parts: set[str]) -> Self:
        if metadata.architecture != ERNIE_VIL:
            raise InputError(f"{name}: has the architecture {metadata.architecture}, not {ERNIE_VIL}")
        config = metadata.config(folder, ModelConfig)
        model = cls(config, Tokenizer.load(folder), metadata.extractor)
        model.stored_kind = metadata.kind
        model.backbone = ErnieVil(config, model.tokenizer.size, model.extractor.feature_width)
        model.vector_head = VectorHead(config, model.extractor) if "vector_head" in parts else None
        if "matching_decoder" in parts:
            model.matching_decoder = nn.Linear(config.co_width, 2)
        return model

    def require_trained(self, layer: str) -> None:
        if layer == "matching_decoder" and layer not in self.parts:
            other = (
                f"is a {self.stored_kind} model, and has no matching head; pretrained and retrieval models do"
            )
            raise InputError(
                f"{self.sight.owner}: {NO_HEADS if self.stored_kind == 'pretraining' else other}"
            )
        super().require_trained(layer)
