"""The images that a command runs a model on: shards, or image files that are extracted on the way."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count, repeat
from pathlib import Path

from jsonargparse import Namespace
from PIL import Image

from pretrain.common.errors import InputError
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.model.lazy_extractor import LazyExtractor, readable
from pretrain.model.stored import StoredModel, check_model_fits
from pretrain.regions.types import Regions
from pretrain.sharding.images import ImageFolder, decode_item, listed_items
from pretrain.sharding.sources import digest_of
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

_READ_TOGETHER = 256


class ImageFolderRegions:
    """A folder's images by number, whose regions it extracts where `Shards` would read them."""

    def __init__(self, folder: ImageFolder, extractor: LazyExtractor) -> None:
        with listed_items(folder) as items:
            self._items = list(items)
        self.folder, self._extractor, self.image_count = folder.folder, extractor, len(self._items)
        if not self._items:
            raise InputError(f"{folder}: holds no images")

    def __str__(self) -> str:
        return str(self.folder)

    def records(self) -> Iterator[Record]:
        return (Record(image_id(item.name), item.name, coco_id=coco_id_in(item.name)) for item in self._items)

    def regions_or_errors(self, images: Sequence[int]) -> Iterable[Regions | InputError]:
        return self._extractor.extractor.extract([partial(self._decoded, image) for image in images])

    def regions_of(self, images: Sequence[int]) -> list[Regions]:
        """Extract these images' regions, and raise if one cannot be read."""
        return list(map(readable, self.regions_or_errors(images)))

    def files(self) -> Iterator[Path]:
        return (Path(item.file) for item in self._items)

    def digests_of(self, images: Sequence[int]) -> list[int]:
        """Hash each file's bytes, as shards do. One that cannot be read gives 0."""
        digests = [0] * len(images)
        for place, image in enumerate(images):
            with suppress(InputError):  # it is named and counted when it is extracted
                digests[place] = digest_of(self._items[image].content())
        return digests

    def _decoded(self, image: int) -> Image.Image:
        return decode_item(self._items[image], self._items[image].content())


Images = Shards | ImageFolderRegions


def images_for(model: StoredModel, options: Namespace, *, any_name: bool = True) -> Images:
    """Open the images of --shards, or else of --images, where `any_name` is as for `ImageFolder`."""
    if not options.shards:
        return ImageFolderRegions(ImageFolder(options.images, any_name), model.lazy_extractor)
    shards = Shards(options.shards, allow_other_extractor=options.allow_other_extractor)
    check_same_encoder(model, shards)
    check_model_fits(model, shards.extractor, options.allow_other_extractor)
    return shards


def check_same_encoder(model: StoredModel, shards: Shards) -> None:
    """Refuse another dual encoder's vectors than the model's, whatever --allow_other_extractor says."""
    own, theirs = model.extractor, shards.extractor
    if own.vector_width and getattr(model, "has_vectors", False) and not own.is_same(theirs):
        raise InputError(
            f"{shards}: comes from {theirs}, and the vectors of {model.lazy_extractor.owner} compare only"
            f" with those of {own}; use that encoder's shards, or the image files"
        )


def folder_names(images: Images) -> Iterator[str]:
    """Yield, for each image, the last name of its folder or its shard set."""
    if isinstance(images, ImageFolderRegions):
        return repeat(images.folder.resolve().name, images.image_count)
    names = (Path(str(folder)).name for folder in images.folders)
    return chain.from_iterable(map(repeat, names, images.images_per_set))


def claim_name(name: str, folder: str, taken: set[str]) -> str:
    """Add an image's name to `taken`. If another has it, it becomes `folder/name`, or `folder-2/name`."""
    names = chain([name, f"{folder}/{name}"], (f"{folder}-{number}/{name}" for number in count(2)))
    taken.add(free := next(each for each in names if each not in taken))
    return free


def readable_regions(images: Images, numbers: Sequence[int]) -> Iterator[Regions | None]:
    """Yield regions in order, a few at a time. An image that cannot be read is logged, and gives None."""
    for start in range(0, len(numbers), _READ_TOGETHER):
        for found in images.regions_or_errors(numbers[start : start + _READ_TOGETHER]):
            if isinstance(found, InputError):
                log.error("no result for %s", found)  # the level at which every rank is heard
            yield None if isinstance(found, InputError) else found
