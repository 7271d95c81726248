"""Building an extractor by name, or again from the description that shards and models store."""

import inspect
import logging
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard
from urllib.parse import quote

from pydantic import TypeAdapter

from pretrain.common import plugins
from pretrain.common.errors import InputError
from pretrain.common.files import validating
from pretrain.regions.types import ExtractorInfo

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

log = logging.getLogger(__name__)

# Named rather than imported: each brings libraries that take seconds to load.
EXTRACTORS = {
    "bottom-up": "pretrain.regions.bottom_up.extractor:BottomUpExtractor",
    "detr": "pretrain.regions.detr:DetrExtractor",
    "dino": "pretrain.regions.grid:DinoExtractor",
    "encoder": "pretrain.regions.grid:EncoderExtractor",
    "grid": "pretrain.regions.grid:GridExtractor",
    "siglip": "pretrain.regions.siglip:SiglipExtractor",
}
NAME_SETTINGS = ("class_names", "attribute_names")
FILE_SETTINGS = ("weights", *NAME_SETTINGS)


def _extractor_class(name: str, source: object = None) -> Any:
    return plugins.load("extractor", name, plugins.with_plugins("extractors", EXTRACTORS), source)


def build_extractor(name: str, settings: dict[str, Any]) -> "Extractor":
    """Build an extractor. `settings` are its constructor's arguments, checked against their annotations."""
    extractor_class, checked = _extractor_class(name), dict(settings)
    parameters = inspect.signature(extractor_class, eval_str=True).parameters
    for key, value in settings.items():
        if key not in parameters:
            raise InputError(f"the {name} extractor has no setting --{key}; it has {', '.join(parameters)}")
        annotation = parameters[key].annotation
        if key not in FILE_SETTINGS and annotation is not inspect.Parameter.empty:
            with validating(f"the {name} extractor's setting {key}"):
                checked[key] = TypeAdapter(annotation).validate_python(value)
    for key, parameter in parameters.items():
        if key not in settings and parameter.default is inspect.Parameter.empty:
            raise InputError(f"the {name} extractor needs its setting {key}")
    extractor = extractor_class(**checked)
    if extractor.info.name != name:  # or a model trained on its features would not find it again
        raise InputError(f"the extractor that is installed as {name} calls itself {extractor.info.name}")
    return extractor


def check_can_extract(model: object, info: ExtractorInfo, *, with_boxes: bool = False) -> None:
    if info.name == "imported":
        raise InputError(
            f"{model} was trained on features from {info}, which cannot be computed here from an image;"
            " import such features with `vil-pretrain shard --features`, and give the model those shards"
        )
    _extractor_class(info.name, model)
    if info.given_boxes and not with_boxes:
        log.warning("%s was trained on given boxes, but will get those of %s", model, info.name)


def without_local_paths(info: ExtractorInfo) -> ExtractorInfo:
    """Make a description fit to store: local weights go by file name and hash, but not by folder.

    A link in the user's cache remembers the folder, so that this machine finds them without `--weights`.
    """
    if not _is_local(weights := info.settings.get("weights")):
        return info
    if _is_here(path := Path(weights)):
        with suppress(OSError):  # the cache may be read-only
            link = _weights_link(info)
            (temporary := link.with_suffix(f".{uuid.uuid4().hex}")).symlink_to(path)
            temporary.replace(link)
    return replace(info, settings=info.settings | {"weights": f"./{path.name}"})


def _is_local(weights: object) -> TypeGuard[str]:
    return isinstance(weights, str) and (weights.startswith("./") or Path(weights).is_absolute())


def _is_here(weights: Path) -> bool:
    return weights.is_absolute() and weights.exists()


def _weights_link(info: ExtractorInfo) -> Path:
    from huggingface_hub import cached_assets_path  # slow to import, and rarely needed

    return cached_assets_path("scenevil", "weights", "local") / quote(info.identity, safe="")


def extractor_of_model(model: object, info: ExtractorInfo, changes: dict[str, Any]) -> "Extractor":
    """Build the extractor that made the shards `model` was trained on, but for `changes` to its settings."""
    settings = {name: value for name, value in info.settings.items() if name not in NAME_SETTINGS}
    if _is_local(weights := settings.get("weights")) and not _is_here(Path(weights)):
        with suppress(OSError):
            settings["weights"] = str(_weights_link(info).readlink())
    settings |= changes
    try:
        extractor = build_extractor(info.name, settings)
    except InputError as error:
        advice = "; if the extractor's weights have moved, give them with --weights or `extractor_weights`"
        raise InputError(f"{model}: {error}{'' if changes else advice}") from error
    if not extractor.info.is_same(info):
        source = settings.get("weights", "the one that is installed")
        raise InputError(f"{model} was trained on {info}, but {source} gives {extractor.info}")
    # The model has the names, so the files that they came from are not needed.
    extractor.info.class_names, extractor.info.attribute_names = info.class_names, info.attribute_names
    return extractor
