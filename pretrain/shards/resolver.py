"""Finding the image that a name means, and telling which images are the same.

Two images are the same if they share their bytes, a COCO id or a name. A running number is no name, as every
corpus has its own 42, and within one shard set two records are two files, however alike their names.
Bytes, ids and names are hashed to keys, so that millions of images compare in seconds.
"""

import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pretrain.common.errors import InputError, first_few
from pretrain.common.rng import Indices, mix_bits
from pretrain.corpora.names import PathEndings, is_coco_corpus, path_endings
from pretrain.corpora.records import Record, coco_id_in, twelve_digits_in
from pretrain.shards.catalog import Index, StoredShard, indexes_of
from pretrain.shards.format import IMAGE_ENTRY
from pretrain.shards.lookup import ImageLookup, Name
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

Keys = NDArray[np.uint64]

BYTES, COCO_ID, WHOLE_PATH, PATH_ENDING = range(4)
"""What a key stands for, in its two lowest bits."""
BLOCK_IMAGES = 4096

_COLUMNS = ("ids", "files", "coco_ids", "digests", "images")
_LIKE_COCO = re.compile(r"000000\d{6}")
_FILTER_BITS = 23


class ImageSet(NamedTuple):
    """One shard set of a resolver, or all its records."""

    name: str
    size: int
    shards: Sequence[StoredShard] = ()


class ImageBlock(NamedTuple):
    """The names of a few thousand consecutive images of one shard set."""

    set_number: int
    first: int
    columns: Index
    coco_ids: Indices
    """Those of the index, and those that only the names show; -1 where there is none."""
    endings: PathEndings


class BlockKeys(NamedTuple):
    """The keys of a block's images, and for each key the row of its image."""

    set_number: int
    first: int
    keys: Keys
    rows: NDArray[np.uint16]
    has_captions: NDArray[np.bool_]
    """For each image, not for each key."""


class ImageResolver:
    """Finds images by name, and their copies, among shards, a list of records, or whatever has `records()`.

    Nothing is read before it is needed. The keys take about 40 bytes an image, until it is dropped.
    """

    def __init__(self, images: Any, name: object = None) -> None:
        self.images, self.name = images, str(name or ("the images" if isinstance(images, list) else images))
        self._keys: list[BlockKeys] | None = None

    def __str__(self) -> str:
        return self.name

    @cached_property
    def lookup(self) -> ImageLookup:
        return ImageLookup(self.images.records() if hasattr(self.images, "records") else self.images)

    @cached_property
    def sets(self) -> list[ImageSet]:
        if not isinstance(shards := self.images, Shards):
            return [ImageSet(self.name, len(self.lookup.records))]
        return list(map(ImageSet, map(str, shards.folders), shards.images_per_set, shards.sets))

    @property
    def image_count(self) -> int:
        return sum(each.size for each in self.sets)

    def sets_of(self, images: Indices) -> Indices:
        """The number of each image's set."""
        return np.searchsorted(np.cumsum([each.size for each in self.sets]), images, side="right")

    def find(
        self, names: Sequence[Name], source: object, places: Sequence[str] = (), *, missing_ok: bool = False
    ) -> Indices:
        """The number of each name's image. A missing one is refused by its place, or else by `source`.

        With `missing_ok` it is -1 instead, unless all are missing.
        """
        try:
            numbers = self.lookup.find_all(names)
        except InputError as error:
            raise InputError(f"{source}, against {self}: {error}") from error
        rows = [row for row, number in enumerate(numbers) if number is None]
        if missing := list(dict.fromkeys(names[row] for row in rows)):
            lack = f"{len(missing):,} of its images are missing"
            if places and not missing_ok:
                raise InputError(f"{places[rows[0]]}: image {missing[0]} is not in {self} ({lack})")
            if not missing_ok:
                raise InputError(f"{source}, against {self}: {lack}: {first_few(missing)}")
            if len(rows) == len(names):
                raise InputError(
                    f"{source}: none of its {len(missing):,} images is in {self}: {first_few(missing)}"
                )
            log.warning(f"{source}: {len(missing):,} of its images are not in {self}: {first_few(missing)}")
        return np.array([-1 if number is None else number for number in numbers], np.int64)

    def copies_of(self, images: ArrayLike, other: "ImageResolver | None" = None) -> Indices:
        """The sorted numbers of all images here that are the same as `images`, which may be `other`'s."""
        found = self.mask_of([] if other else images)
        keys, owners = (other or self).keys_of(images)
        sources = np.full(len(keys), -1) if other else self.sets_of(owners)
        while len(keys):
            new = np.zeros_like(found)
            for number, blocks in groupby(self.keys, attrgetter("set_number")):
                wanted = KeySet(matching_keys(keys[(keys & 3 <= COCO_ID) | (sources != number)]))
                for block in blocks:
                    new[block.first :][block.rows[wanted.holds(block.keys)]] = True
            # A copy's bytes and COCO id lead further. Its name does not: `a/dog` is no `b/dog`.
            keys = self.keys_of(new & ~found)[0]
            found, keys = found | new, keys[keys & 3 <= COCO_ID]
            sources = np.full(len(keys), -1)
        return np.flatnonzero(found)

    def originals(self, images: ArrayLike) -> Indices:
        """Map each of `images` to the lowest number among those of them that are the same image."""
        keys, owners = self.keys_of(images)
        distinct, groups = np.unique(keys - (keys & 3 == PATH_ENDING), return_inverse=True)

        def lowest(values: Indices) -> Indices:
            """For each key, the lowest of the values in its group."""
            least = np.full(len(distinct), self.image_count)
            np.minimum.at(least, groups, values)
            return least[groups]

        # A name links images only if it is a whole path, and occurs in several sets.
        sets = self.sets_of(owners)
        is_shared_name = (lowest(sets) != -lowest(-sets)) & np.isin(distinct, keys)[groups]
        is_linking = (keys & 3 <= COCO_ID) | is_shared_name
        groups, owners, labels = groups[is_linking], owners[is_linking], np.arange(self.image_count)
        while ((least := lowest(labels[owners])) != labels[owners]).any():
            np.minimum.at(labels, owners, least)
        return labels[np.asarray(images, np.int64)]

    def mask_of(self, images: ArrayLike) -> NDArray[np.bool_]:
        """Whether each image is among `images`, which are numbers, or such a mask already."""
        mask, images = np.zeros(self.image_count, bool), np.asarray(images)
        mask[images if images.dtype == bool else images.astype(np.int64)] = True
        return mask

    def keys_of(self, images: ArrayLike) -> tuple[Keys, Indices]:
        """The keys of these images, and the image of each key."""
        chosen = self.mask_of(images)
        keys, owners = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        for block in self.keys if chosen.any() else ():
            own = chosen[block.first :][block.rows]
            keys.append(block.keys[own])
            owners.append(block.rows[own].astype(np.int64) + block.first)
        return np.concatenate(keys), np.concatenate(owners)

    def captioned(self) -> NDArray[np.bool_]:
        """Whether each image of the shards has a caption."""
        return np.concatenate([block.has_captions for block in self.keys])

    @property
    def keys(self) -> list[BlockKeys]:
        if self._keys is None:
            deque(self.blocks(), maxlen=0)
        return self._keys or []

    def blocks(self) -> Iterator[ImageBlock]:
        """Read the names of all images. Their keys are kept on the way, which spares a second pass."""
        keys, first, is_coco = [], 0, cache(self._is_coco)
        for number in range(len(self.sets)):
            for index in self._indexes(number):
                paths, coco_ids = _paths_in(index), index["coco_ids"]
                if (coco_ids < 0).any() and _LIKE_COCO.search("\n".join(paths)):
                    read = map(twelve_digits_in if is_coco(number) else coco_id_in, paths)
                    in_names = [-1 if each is None else each for each in read]
                    coco_ids = np.where(coco_ids < 0, in_names, coco_ids)
                block = ImageBlock(number, first, index, coco_ids, path_endings(paths))
                keys.append(_keys_in(block))
                first += len(paths)
                yield block
        self._keys = keys

    def _is_coco(self, set_number: int) -> bool:
        return is_coco_corpus(chain.from_iterable(map(_paths_in, self._indexes(set_number))))

    def _indexes(self, set_number: int) -> Iterator[Index]:
        """The columns of each block of a set."""
        shards = self.sets[set_number].shards
        for index in indexes_of(shards) if shards else [_index_of(self.lookup.records)]:
            whole = {name: index[name] for name in _COLUMNS}
            for start in range(0, len(whole["ids"]), BLOCK_IMAGES):
                yield {name: column[start : start + BLOCK_IMAGES] for name, column in whole.items()}


def _paths_in(index: Index) -> list[str]:
    """The file of each image, or its id where it has none."""
    return np.where(index["files"] == "", index["ids"], index["files"]).tolist()


def _index_of(records: Sequence[Record]) -> Index:
    return {
        "ids": np.array([record.id for record in records], object),
        "files": np.array([record.file for record in records], object),
        "coco_ids": np.array([-1 if record.coco_id is None else record.coco_id for record in records]),
        "digests": np.array([record.digest for record in records], np.uint64),
        "images": np.zeros(len(records), IMAGE_ENTRY),
    }


def _keys_in(block: ImageBlock) -> BlockKeys:
    endings, digests, stored = block.endings, block.columns["digests"], block.columns["images"]
    # Where the source's bytes are unknown, the name and the checksum of the regions stand for them.
    contents = np.where(digests, digests, endings.hashes[endings.is_whole] + stored["crc32"])
    has_coco_id, is_name = block.coco_ids >= 0, ~endings.is_counter
    keys = [
        as_keys(contents, BYTES),
        as_keys(block.coco_ids[has_coco_id], COCO_ID),
        name_keys(endings)[is_name],
    ]
    rows = np.concatenate([np.arange(len(digests)), np.flatnonzero(has_coco_id), endings.rows[is_name]])
    rows, has_captions = rows.astype(np.uint16), stored["caption_count"] > 0
    return BlockKeys(block.set_number, block.first, np.concatenate(keys), rows, has_captions)


def as_keys(values: NDArray[Any], kinds: ArrayLike) -> Keys:
    """Spread values over all 64 bits, and mark their kind. Models store the result."""
    return mix_bits(values.astype(np.uint64)) >> 2 << 2 | np.asarray(kinds, np.uint64)


def name_keys(endings: PathEndings) -> Keys:
    return as_keys(endings.hashes, PATH_ENDING - endings.is_whole)


def matching_keys(keys: Keys) -> Keys:
    """The keys [2, N] by which each would be found elsewhere. An ending matches only a whole path."""
    as_whole = keys - (keys & 3 == PATH_ENDING)
    return np.stack([as_whole, as_whole + (keys & 3 == WHOLE_PATH)])


class KeySet:
    """A set of keys, in which a table of their top bits rules out most others without a search."""

    def __init__(self, keys: Keys) -> None:
        self._sorted = np.sort(keys, axis=None)
        self._filter = np.zeros(2**_FILTER_BITS, bool)
        self._filter[keys >> 64 - _FILTER_BITS] = True

    def holds(self, keys: Keys) -> NDArray[np.bool_]:
        held = self._filter[(keys >> 64 - _FILTER_BITS).view(np.int64)]
        held[held] = self._sorted.take(self._sorted.searchsorted(keys[held]), mode="clip") == keys[held]
        return held
