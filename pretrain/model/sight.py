"""A photograph as a model's training shards would have held it."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageOps

from pretrain.errors import InputError
from pretrain.regions.catalog import check_can_extract, extractor_of_model
from pretrain.regions.images import in_rgb, load_image
from pretrain.regions.types import ExtractorInfo, Regions

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

Photograph = str | PathLike[str] | Image.Image


@dataclass
class Sight:
    """The extractor loads on first use. The latest regions are kept, as they cost far more than a text."""

    info: ExtractorInfo
    owner: str = "this model"
    _latest: tuple[Image.Image, Regions] | None = None

    @cached_property
    def _extractor(self) -> "Extractor":
        check_can_extract(self.owner, self.info)
        return extractor_of_model(self.owner, self.info, {})

    def regions(self, photograph: Photograph) -> Regions:
        extractor = self._extractor
        if isinstance(photograph, Image.Image):
            image = in_rgb(ImageOps.exif_transpose(photograph))
        else:
            image = load_image(Path(photograph))
        if not self._latest or self._latest[0] != image:
            [regions] = extractor.extract([lambda: image])
            if isinstance(regions, InputError):
                raise regions
            self._latest = image, regions
        return self._latest[1]
