"""Loading a model to score and embed with: SigLIP, or a stored ERNIE-ViL of any task."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from torch import nn

from pretrain.common.errors import InputError
from pretrain.model.backbone import ErnieVil
from pretrain.model.config import ModelConfig
from pretrain.model.embedder import SIGLIP, Embedder, Siglip
from pretrain.model.metadata import CONFIG_FILE, ERNIE_VIL, ModelMetadata
from pretrain.model.pretraining import NO_HEADS
from pretrain.model.stored import StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.model.vectors import VectorHead
from pretrain.regions.types import ExtractorInfo
from pretrain.shards.catalog import manifest_at
from pretrain.shards.storage.location import Location


class Scorer(StoredModel, Embedder):
    """The backbone of any ERNIE-ViL model, with its matching head and its vector head if it has them."""

    is_partial = True
    stored_kind: str

    @classmethod
    def from_metadata(cls, name: object, folder: Path, metadata: ModelMetadata, parts: set[str]) -> Self:
        if metadata.architecture != ERNIE_VIL:
            raise InputError(f"{name}: has the architecture {metadata.architecture}, not {ERNIE_VIL}")
        config = metadata.config(folder, ModelConfig)
        model = cls(config, Tokenizer.load(folder), metadata.extractor)
        model.stored_kind = metadata.kind
        model.backbone = ErnieVil(config, model.tokenizer.size, model.extractor.feature_width)
        model.vector_head = (
            VectorHead(config, model.extractor, model.tokenizer.size) if "vector_head" in parts else None
        )
        if "matching_decoder" in parts:
            model.matching_decoder = nn.Linear(config.co_width, 2)
        return model

    @property
    def has_matching_head(self) -> bool:
        return "matching_decoder" in self.parts and self.is_trained("matching_decoder")

    def require_trained(self, layer: str) -> None:
        if layer == "matching_decoder" and layer not in self.parts:
            other = (
                f"is a {self.stored_kind} model, and has no matching head; pretrained and retrieval models do"
            )
            raise InputError(
                f"{self.lazy_extractor.owner}: {NO_HEADS if self.stored_kind == 'pretraining' else other}"
            )
        super().require_trained(layer)


def load_embedder(
    name: Path, weights: str | None, shards: Sequence[Location] | None, of_index: ExtractorInfo | None
) -> Scorer | Siglip:
    """Load a stored model, or `siglip`: the dual encoder of `weights`, else of the index or the shards."""
    if str(name) != SIGLIP or (name / CONFIG_FILE).exists():
        return Scorer.from_pretrained(name, extractor_weights=weights)
    encoder = manifest_at(shards[0]).extractor if shards else of_index
    if shards and encoder and not encoder.vector_width:
        raise InputError(f"{shards[0]}: holds no vectors; give --images, or shards of --extractor {SIGLIP}")
    if encoder and not weights:
        return Siglip(encoder)  # its towers load only if they are needed
    model = Siglip.from_pretrained(weights)
    if encoder and model.extractor.is_same(encoder):  # the grid of the shards is then no mismatch
        model.extractor = replace(
            encoder, settings=encoder.settings | {"weights": model.extractor.settings["weights"]}
        )
    return model
