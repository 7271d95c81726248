"""What `match`, `search` and `embed` need of a stored model, whichever task it was trained for."""

from pathlib import Path
from typing import Self

import torch
from torch import nn

from pretrain.common.errors import InputError
from pretrain.common.tensors import WEIGHTS_FILE, load_checked_tensors
from pretrain.model.backbone import ErnieVil
from pretrain.model.config import ModelConfig
from pretrain.model.metadata import ERNIE_VIL, model_folder, read_metadata
from pretrain.model.pretraining import NO_HEADS
from pretrain.model.stored import StoredModel, parts_of
from pretrain.model.tokenizer import Tokenizer
from pretrain.model.vectors import VectorHead


class Scorer(StoredModel):
    """The backbone of any ERNIE-ViL model, and its matching head if that is wanted."""

    vector_head: VectorHead | None

    @classmethod
    def load(cls, name: Path, *, matching: bool, extractor_weights: str | None = None) -> Self:
        folder = model_folder(name)
        description = read_metadata(folder)
        if description.architecture != ERNIE_VIL:
            raise InputError(f"{name}: has the architecture {description.architecture}, not {ERNIE_VIL}")
        weights = load_checked_tensors(folder / WEIGHTS_FILE)
        if matching and "matching_decoder" not in parts_of(weights):
            kind = description.kind
            other = f"is a {kind} model, and has no matching head; pretrained and retrieval models do"
            raise InputError(f"{name}: {NO_HEADS if kind == 'pretraining' else other}")
        config = description.config(folder, ModelConfig)
        model = cls(config, Tokenizer.load(folder), description.extractor)
        with torch.device("meta"):
            model.backbone = ErnieVil(config, model.tokenizer.size, model.extractor.feature_width)
            model.vector_head = (
                VectorHead(config, model.extractor) if "vector_head" in parts_of(weights) else None
            )
            if matching:
                model.matching_decoder = nn.Linear(config.co_width, 2)
        model.load_weights(folder, weights, model.parts)
        return model.ready(name, extractor_weights)
