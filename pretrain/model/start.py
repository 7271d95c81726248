"""Where a run's model comes from: its own checkpoint, an earlier model, or a text checkpoint."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from pretrain.errors import InputError
from pretrain.model.bert import start_text_stream
from pretrain.model.config import ModelConfig
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.stored import ERNIE_VIL, StoredModel, read_description
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import ExtractorInfo, check_extractor
from pretrain.tensor_files import WEIGHTS_FILE, load_checked_tensors

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=StoredModel)

FREE_KEYS = ("dropout", "feature_dropout", "max_tokens")


def inherited_config(config: Any, folder: Path, architecture: str = ERNIE_VIL) -> Any:
    """The settings of the model in `folder`, with those that its weights leave free taken from `config`."""
    description = read_description(folder)
    if description.architecture != architecture:
        raise InputError(
            f"{folder}: is a model of architecture {description.architecture}, not {architecture}"
        )
    theirs = description.config(folder, type(config))
    try:
        inherited = replace(theirs, **{key: value for key, value in vars(config).items() if key in FREE_KEYS})
    except ValueError as error:
        raise InputError(f"{folder}: model.{error}") from error
    changed = [f"{key}={value}" for key, value in asdict(inherited).items() if value != getattr(config, key)]
    if changed:
        log.warning("the model of --init overrides the recipe's: %s", ", ".join(changed))
    return inherited


def check_shards_fit(config: object, extractor: ExtractorInfo) -> None:
    if isinstance(config, ModelConfig) and config.image_token == "pooled" and not extractor.has_pooled:
        raise InputError(f"model.image_token is 'pooled', but the shards of {extractor} hold no pooled map")


def load_model_for(
    model_class: type[Model], folder: Path, extractor: ExtractorInfo, allow_other_extractor: bool
) -> Model:
    """An exported model that may be run on shards from `extractor`."""
    model = model_class.from_pretrained(folder)
    flag = "--allow_other_extractor"
    check_extractor(folder, model.extractor, extractor, allow_other=allow_other_extractor, flag=flag)
    check_shards_fit(model.config, extractor)
    return model


def start_model(
    config: ModelConfig,
    extractor: ExtractorInfo,
    *,
    checkpoint: Path | None,
    init: Path | None,
    allow_other_extractor: bool,
) -> PretrainingModel:
    check_shards_fit(config, extractor)
    if checkpoint:
        return PretrainingModel.from_pretrained(checkpoint)
    if init is None:
        model = PretrainingModel(config, Tokenizer.of_checkpoint(config.text_checkpoint), extractor)
        start_text_stream(model.backbone, config)
        return model

    earlier = read_description(init)
    flag = "--data.allow_other_extractor true"
    check_extractor(init, earlier.extractor, extractor, allow_other=allow_other_extractor, flag=flag)
    model = PretrainingModel(config, Tokenizer.load(init), extractor)
    keeps_head = model.can_take_head(earlier)
    model.load_weights(
        init, load_checked_tensors(init / WEIGHTS_FILE), prefix="" if keeps_head else "backbone."
    )
    log.info("starting from %s, %s", init, "heads included" if keeps_head else "with new heads")
    return model
