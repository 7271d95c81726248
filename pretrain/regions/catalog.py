"""The extractors that can be run, by name."""

import inspect
import logging
import pkgutil
from typing import TYPE_CHECKING, Any

from pretrain.errors import InputError
from pretrain.regions.types import ExtractorInfo

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

log = logging.getLogger(__name__)

# Named rather than imported: each brings libraries that take seconds to load.
EXTRACTORS = {
    "bottom-up": "pretrain.regions.bottom_up.extractor:BottomUpExtractor",
    "detr": "pretrain.regions.detr:DetrExtractor",
    "dino": "pretrain.regions.dino:DinoExtractor",
    "grid": "pretrain.regions.grid:GridExtractor",
}
NAME_SETTINGS = ("class_names", "attribute_names")
FILE_SETTINGS = ("weights", *NAME_SETTINGS)


def build_extractor(name: str, settings: dict[str, Any]) -> "Extractor":
    extractor = pkgutil.resolve_name(EXTRACTORS[name])
    if unknown := settings.keys() - inspect.signature(extractor).parameters.keys():
        raise InputError(f"the {name} extractor has no setting --{min(unknown)}")
    return extractor(**settings)


def check_can_extract(model: object, info: ExtractorInfo, *, with_boxes: bool = False) -> None:
    if info.name not in EXTRACTORS:
        raise InputError(
            f"{model} was trained on features from {info}, which cannot be computed here from a photograph;"
            " import such features with `vil-pretrain shard --features`, and give the model those shards"
        )
    if info.given_boxes and not with_boxes:
        log.warning("%s was trained on given boxes, but will get those of %s", model, info.name)


def extractor_of_model(model: object, info: ExtractorInfo, changes: dict[str, Any]) -> "Extractor":
    """The very extractor that made the shards `model` was trained on, but for `changes` to its settings."""
    settings = {name: value for name, value in info.settings.items() if name not in NAME_SETTINGS} | changes
    try:
        extractor = build_extractor(info.name, settings)
    except InputError as error:
        advice = "; if the extractor's weights have moved, give them with --weights or `extractor_weights`"
        raise InputError(f"{model}: {error}{'' if changes else advice}") from error
    if not extractor.info.is_same(info):
        raise InputError(f"{model} was trained on {info}, but {settings['weights']} gives {extractor.info}")
    # The model has the names, so the files that they came from are not needed.
    extractor.info.class_names, extractor.info.attribute_names = info.class_names, info.attribute_names
    return extractor
