"""Loading a stored model for shards that it must fit."""

from pathlib import Path
from typing import TypeVar

from pretrain.common.errors import InputError
from pretrain.model.config import ModelConfig
from pretrain.model.stored import StoredModel
from pretrain.regions.types import ExtractorInfo, check_extractor

Model = TypeVar("Model", bound=StoredModel)


def check_shards_fit(config: object, extractor: ExtractorInfo) -> None:
    if isinstance(config, ModelConfig) and config.image_token == "pooled" and not extractor.has_pooled:
        raise InputError(f"model.image_token is 'pooled', but the shards of {extractor} hold no pooled map")


def load_model_for(
    model_class: type[Model], folder: Path, extractor: ExtractorInfo, allow_other_extractor: bool
) -> Model:
    """An exported model that may be run on shards from `extractor`."""
    model = model_class.from_pretrained(folder)
    check_model_fits(model, extractor, allow_other_extractor)
    return model


def check_model_fits(model: StoredModel, extractor: ExtractorInfo, allow_other: bool) -> None:
    flag = "--allow_other_extractor"
    check_extractor(model.sight.owner, model.extractor, extractor, allow_other=allow_other, flag=flag)
    check_shards_fit(model.config, extractor)
