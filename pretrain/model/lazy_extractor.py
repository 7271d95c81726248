"""Extracting an image's regions as a model's training shards would have held them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from pretrain.common.errors import InputError
from pretrain.corpora.layouts.coco_boxes import lies_within
from pretrain.model.arguments import WrongType
from pretrain.regions.catalog import check_can_extract, extractor_of_model
from pretrain.regions.images import in_rgb, load_image
from pretrain.regions.types import ExtractorInfo, Regions, Vector

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

ImageLike = str | PathLike[str] | Image.Image | Regions
ImagesLike = ImageLike | Iterable[ImageLike]


def checked_image(photograph: object, name: str) -> Path | Image.Image | Regions:
    if isinstance(photograph, str | PathLike):
        return Path(photograph)
    if isinstance(photograph, Image.Image | Regions):
        return photograph
    raise WrongType(name, "a path, a PIL image or Regions", photograph)


@dataclass
class LazyExtractor:
    """A model's extractor, loaded on first use. The latest regions are kept, as they are costly."""

    info: ExtractorInfo
    owner: str = "this model"
    loaded: "Extractor | None" = None
    """The extractor, if the caller has built it already."""
    _latest: tuple[Image.Image, Regions] | None = None

    @cached_property
    def extractor(self) -> "Extractor":
        check_can_extract(self.owner, self.info)
        return self._for_given_boxes

    @cached_property
    def _for_given_boxes(self) -> "Extractor":
        """The same one, without the warning to a model that expects such boxes."""
        check_can_extract(self.owner, self.info, with_boxes=True)
        return self.loaded or extractor_of_model(self.owner, self.info, {})

    def embed_texts(self, texts: Sequence[str]) -> Iterator[Vector]:
        return self._for_given_boxes.embed_texts(texts)

    def regions(self, photograph: ImageLike) -> Regions:
        given = checked_image(photograph, "photograph")
        if isinstance(given, Regions):
            return self._fitting(given)
        extractor, image = self.extractor, _pixels(given)
        if not self._latest or self._latest[0] != image:
            self._latest = image, readable(next(extractor.extract([lambda: image])))
        return self._latest[1]

    def regions_at(self, photograph: ImageLike, boxes: Sequence[Sequence[float]]) -> Regions:
        """A region for each box: x1, y1, x2, y2 in the photograph's pixels."""
        if isinstance(given := checked_image(photograph, "photograph"), Regions):
            raise WrongType("with boxes, photograph", "a path or a PIL image", photograph)
        image = _pixels(given)
        if np.asarray(boxes, object).shape[1:] != (4,) or not len(boxes):
            raise InputError("boxes must be a list of one or more [x1, y1, x2, y2]")
        for box in boxes:
            if box[0] >= box[2] or box[1] >= box[3] or not lies_within(box, image.size):
                raise InputError(
                    f"the box {list(box)} is not x1, y1, x2, y2, or lies outside the photograph's"
                    f" {image.width} x {image.height} pixels"
                )
        shares = np.divide(boxes, image.size * 2).clip(0, 1).tolist()
        return readable(next(self._for_given_boxes.extract([lambda: image], [shares])))

    def regions_of_each(
        self, photographs: Sequence[Path | Image.Image | Regions]
    ) -> Iterator[tuple[int, Regions]]:
        """Each place in the list with its regions, in any order. A repeated photograph is extracted once."""
        places = defaultdict(list)
        for place, given in enumerate(photographs):
            if isinstance(given, Regions):
                yield place, self._fitting(given)
            else:
                places[given if isinstance(given, Path) else id(given)].append(place)
        distinct: list[Any] = [photographs[own[0]] for own in places.values()]
        if len(distinct) > 1:
            found = map(readable, self.extractor.extract([partial(_pixels, given) for given in distinct]))
        else:
            found = map(self.regions, distinct)
        for own, regions in zip(places.values(), found, strict=True):
            yield from ((place, regions) for place in own)

    def _fitting(self, regions: Regions) -> Regions:
        if (width := regions.features.shape[-1]) != self.info.feature_width:
            raise InputError(
                f"the photograph's regions have {width} features, but {self.owner} reads {self.info}"
            )
        return regions


def _pixels(photograph: Path | Image.Image) -> Image.Image:
    if isinstance(photograph, Path):
        return load_image(photograph)
    return in_rgb(ImageOps.exif_transpose(photograph))


def readable(found: Regions | InputError) -> Regions:
    if isinstance(found, InputError):
        raise found
    return found
