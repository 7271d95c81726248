"""The extractors that can be run, by name."""

import inspect
import pkgutil
from typing import TYPE_CHECKING, Any

from pretrain.errors import InputError
from pretrain.regions.types import ExtractorInfo

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

# Named rather than imported: each brings libraries that take seconds to load.
EXTRACTORS = {
    "bottom-up": "pretrain.regions.bottom_up.extractor:BottomUpExtractor",
    "detr": "pretrain.regions.detr:DetrExtractor",
    "grid": "pretrain.regions.grid:GridExtractor",
}


def build_extractor(name: str, settings: dict[str, Any]) -> "Extractor":
    extractor = pkgutil.resolve_name(EXTRACTORS[name])
    if unknown := settings.keys() - inspect.signature(extractor).parameters.keys():
        raise InputError(f"the {name} extractor has no setting --{min(unknown)}")
    return extractor(**settings)


def extractor_of_model(model: object, info: ExtractorInfo) -> "Extractor":
    """The very extractor that made the shards `model` was trained on."""
    if info.name not in EXTRACTORS:
        raise InputError(
            f"{model} was trained on features from {info}, which cannot be computed here from a photograph;"
            " import its features as shards and use `vil-finetune predict`"
        )
    extractor = build_extractor(info.name, info.settings)
    if not extractor.info.is_same(info):
        raise InputError(f"{model} was trained on {info}, but its weights now give {extractor.info}")
    return extractor
