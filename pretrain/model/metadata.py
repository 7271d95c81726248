"""A stored model's config.json, which can be read without torch."""

import logging
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from pretrain.common.errors import InputError
from pretrain.common.files import read_json, read_versioned_json, validating
from pretrain.common.hub import MODEL_FILES, TRAINING_IMAGES_FILE, is_hub_name, weights_folder
from pretrain.common.migrations import refuse
from pretrain.common.model_card import without_paths
from pretrain.regions.types import ExtractorInfo

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
ERNIE_VIL = "ernie-vil"
FREE_KEYS = ("dropout", "feature_dropout", "max_tokens")
"""The `model` keys that may change while the weights keep their meaning."""

# The weights come last, so an upload that has them in the cache is whole.
_HUB_FILES = (CONFIG_FILE, "tokenizer.json", "tokenizer_config.json", TRAINING_IMAGES_FILE, MODEL_FILES[1])

Config = TypeVar("Config")


@dataclass
class ModelMetadata:
    """All that a stored model says of itself: its task (`kind`), its settings and its head's."""

    format_version: int
    kind: str
    model: dict[str, Any]
    extractor: ExtractorInfo
    head: dict[str, Any] = field(default_factory=dict)
    architecture: str = ERNIE_VIL

    def config(self, folder: Path, config_type: type[Config]) -> Config:
        with validating(folder / CONFIG_FILE):
            return TypeAdapter(config_type).validate_python(self.model)


def model_folder(name: str | Path) -> Path:
    """The folder of a model, which for a name such as `owner/name` is fetched from the Hugging Face hub."""
    if not is_hub_name(name):
        return Path(name)
    # The config comes first, to spare gigabytes of another library's weights.
    _read(newest := weights_folder(str(name), [CONFIG_FILE], newest=True), name)
    return weights_folder(str(name), _HUB_FILES, newest=not (newest / _HUB_FILES[-1]).exists())


def read_metadata(name: Path) -> ModelMetadata:
    return _read(model_folder(name), name)


def _read(folder: Path, name: object) -> ModelMetadata:
    if not (folder / CONFIG_FILE).exists():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        if folder.name == "model" and len(folder.parts) == 2 and not folder.parent.exists():
            hint = f"; if it is on the hub, fetch it once with `hf download {folder}`"
        lack = CONFIG_FILE if folder.exists() else "such folder"
        raise InputError(f"{folder}: no exported model here (no {lack}){hint}")
    content = read_json(folder / CONFIG_FILE, dict[str, Any])
    if content.get("kind") == "detector":
        raise InputError(f"{name}: is a detector; it goes to `shard --extractor bottom-up --weights`")
    if "format_version" not in content and content.keys() & {"model_type", "architecture"}:
        raise InputError(f"{name}: is a model of another library, not of SceneViL")
    return read_versioned_json(folder / CONFIG_FILE, ModelMetadata, FORMAT_VERSION)


def inherited_config(
    config: Any, folder: Path, architecture: str = ERNIE_VIL, flags: Collection[str] = ()
) -> Any:
    """The settings of the model in `folder`, with those that its weights leave free taken from `config`.

    A setting among the typed `flags` is refused if it would be overridden.
    """
    metadata = read_metadata(folder)
    if metadata.architecture != architecture:
        raise InputError(f"{folder}: is a model of architecture {metadata.architecture}, not {architecture}")
    theirs = metadata.config(folder, type(config))
    try:
        inherited = replace(theirs, **{key: value for key, value in vars(config).items() if key in FREE_KEYS})
    except ValueError as error:
        raise InputError(f"{folder}: model.{error}") from error
    ours, stored = (without_paths(asdict(each)) for each in (config, inherited))
    changed = {key: value for key, value in stored.items() if value != ours[key]}
    for key in (key for key in changed if f"model.{key}" in flags):
        refuse(
            f"--model.{key} {getattr(config, key)}: the run starts from {folder}, which has {changed[key]},"
            " and its weights fix that; leave the flag out, or start from another model"
        )
    if changed:
        shown = ", ".join(f"{key}={value}" for key, value in changed.items())
        log.info("the model of --init overrides the recipe's: %s", shown)
    return inherited
