"""Reading any images or captions of one or several shard sets, by number."""

import hashlib
import json
import tarfile
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from pretrain.common.errors import InputError
from pretrain.common.rng import Indices
from pretrain.corpora.records import Record
from pretrain.regions.types import ExtractorInfo, Regions, Vector, check_sets_match
from pretrain.shards.catalog import StoredShard, check_present, indexes_of, manifest_at, records_in, shards_at
from pretrain.shards.damage import Damage, SkipAllowance, bad_checksum
from pretrain.shards.format import caption_vectors
from pretrain.shards.storage.cache import Sample, ShardCache, Tar
from pretrain.shards.storage.ledger import TAR_SUFFIX
from pretrain.shards.storage.location import Location, Url, location
from pretrain.shards.storage.reading import Extent, ExtentReader

INDEX_BYTES_PER_SET = 256 * 2**20
"""What a process keeps of indexes that it cannot map."""
_MAPPED_INDEX_BYTES = 2**15  # a nominal size, which bounds the number of maps

Numbers = Sequence[int] | Indices
GraphJson = dict[str, Any]
"""A caption and its scene graph, in the stored JSON form."""


class _OpenShard(NamedTuple):
    """A shard with the columns of its index that reading needs."""

    stored: StoredShard
    tar: Tar
    first_image: int
    first_caption: int
    images: NDArray[np.void]
    captions: NDArray[np.void]
    digests: NDArray[np.uint64]

    def text_hashes_of(self, image_row: int) -> NDArray[np.uint64]:
        *_, first, count = self.images.item(image_row)
        return self.captions["text_hash"][first : first + count]

    @property
    def index_bytes(self) -> int:
        if not self.images.flags.writeable:
            return _MAPPED_INDEX_BYTES
        return self.images.nbytes + self.captions.nbytes + self.digests.nbytes


class Shards:
    """A reader of one shard set or several.

    Images and captions are each numbered from 0, through all the sets. Indexes load on first use.
    Every checksum is verified. A bad one raises `InputError`, except that the `..._or_none` methods give
    None for as many images as `allowance` covers. `damage.with_replacements` fills such gaps in a batch.
    """

    def __init__(
        self,
        folders: Sequence[str | Location],
        like: "Shards | None" = None,
        allowance: SkipAllowance | None = None,
        remote_share: slice = slice(None),
        cache: ShardCache | None = None,
        *,
        allow_other_extractor: bool = False,
    ) -> None:
        """Open the sets, which must all come from one extractor: that of `like`, if given.

        Every local shard is checked for its presence and size, and `remote_share` of the others.
        """
        self.folders, self.allowance = [location(folder) for folder in folders], allowance
        self.manifests = [manifest_at(folder) for folder in self.folders]
        self.extractor: ExtractorInfo = (like or self.manifests[0]).extractor
        self._reference: Location = like._reference if like else self.folders[0]
        self.allow_other_extractor: bool = allow_other_extractor or bool(like and like.allow_other_extractor)
        self.sets: list[list[StoredShard]] = []
        for folder, manifest in zip(self.folders, self.manifests, strict=True):
            both = f"{self._reference} and {folder}"
            check_sets_match(both, self.extractor, manifest.extractor, allow_other=self.allow_other_extractor)
            stored = shards_at(folder, manifest, cache if cache and cache.serves(folder) else None)
            check_present(stored[remote_share] if isinstance(folder, Url) else stored)
            self.sets.append(stored)
        self._shards = [shard for stored in self.sets for shard in stored]
        self.cache = cache if any(shard.cache for shard in self._shards) else None
        self._first_images = [0, *accumulate(shard.about.images for shard in self._shards)]
        self._first_captions = [0, *accumulate(shard.about.captions for shard in self._shards)]
        self.image_count, self.caption_count = self._first_images[-1], self._first_captions[-1]
        self.images_per_set = [sum(shard.about.images for shard in stored) for stored in self.sets]
        self.captions_per_set = [sum(shard.about.captions for shard in stored) for stored in self.sets]
        self._open: OrderedDict[int, _OpenShard] = OrderedDict()
        self._open_bytes = 0
        self._extents = ExtentReader()

    def __str__(self) -> str:
        return ", ".join(map(str, self.folders))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": OrderedDict(), "_open_bytes": 0}

    @property
    def fingerprint(self) -> str:
        """A hash of every stored byte and of the order of the sets, but not of their location."""
        checksums = "".join(shard.about.index_sha256 for shard in self._shards)
        return hashlib.sha256(checksums.encode()).hexdigest()

    def check_fit_for_pretraining(self) -> None:
        """Raise unless every set has captions, and all regions have one kind of target."""
        for folder, manifest in zip(self.folders, self.manifests, strict=True):
            if not manifest.counts["captions"]:
                raise InputError(
                    f"{folder}: holds no captions; pretraining needs shards made with --captions"
                )
            theirs, ours = manifest.extractor, self.extractor
            if (theirs.class_scores, theirs.class_count) != (ours.class_scores, ours.class_count):
                raise InputError(f"{folder}: its regions have other class scores than {self._reference}'s")

    def regions(self, image: int) -> Regions:
        return self.regions_of([image])[0]

    def graph(self, caption: int) -> GraphJson:
        return self.graphs_of([caption])[0]

    def regions_of(self, images: Numbers) -> list[Regions]:
        return [_regions(_intact(content)) for content in self._read(images=images)]

    def graphs_of(self, captions: Numbers) -> list[GraphJson]:
        return _graphs(map(_intact, self._read(captions=captions)))

    def regions_or_errors(self, images: Numbers) -> list[Regions | InputError]:
        found = self._read(images=images)
        return [InputError(each.message) if isinstance(each, Damage) else _regions(each) for each in found]

    def regions_or_none(self, images: Numbers) -> list[Regions | None]:
        return [_regions(content) if content else None for content in self._read_or_skip(images=images)]

    def graphs_or_none(self, captions: Numbers) -> list[GraphJson | None]:
        return _graphs(self._read_or_skip(captions=captions))

    def pairs_or_none(self, images: Numbers, captions: Numbers) -> list[tuple[Regions, GraphJson] | None]:
        contents = self._read_or_skip(captions, images)
        pairs = zip(contents[len(captions) :], _graphs(contents[: len(captions)]), strict=True)
        return [(_regions(regions), graph) if regions and graph else None for regions, graph in pairs]

    def prefetch(self, blocks: Indices) -> None:
        """Have the cache fetch and keep these rows of (first caption, last caption), with their images."""
        firsts, parts = self._first_captions, []
        for first, last in blocks.tolist():
            for number in range(bisect_right(firsts, first) - 1, bisect_right(firsts, last)):
                if self._shards[number].cache and firsts[number] < firsts[number + 1]:
                    parts.append((max(first, firsts[number]), min(last, firsts[number + 1] - 1)))
        ends, extents = self._locate(firsts, np.ravel(parts)), []
        for (shard, first), (_, last) in zip(ends[::2], ends[1::2], strict=True):
            start = shard.images["offset"].item(shard.captions["image"].item(first))
            extents.append((shard.tar, start, sum(shard.captions.item(last)[:2])))
        if self.cache:
            self.cache.plan(extents)

    def caption_vectors_of(self, images: Numbers) -> dict[str, Vector]:
        """Read whichever vectors these images' captions have, by their text. Damaged ones are left out."""
        vectors: dict[str, Vector] = {}
        for captions in self.captions_of(images) if self.extractor.vector_width else []:
            with suppress(InputError):
                for graph in self.graphs_of(captions):  # also as a table's reader would give the text
                    vectors[graph["text"]] = vectors[graph["text"].strip()] = caption_vectors([graph])[0]
        return vectors

    def images_of(self, captions: Numbers) -> list[int]:
        return [
            shard.first_image + shard.captions["image"].item(row)
            for shard, row in self._locate(self._first_captions, captions)
        ]

    def captions_of(self, images: Numbers) -> list[range]:
        images = np.asarray(images, np.int64)
        numbers = np.searchsorted(self._first_images, images, side="right") - 1
        starts, stops = np.empty((2, len(images)), np.int64)
        order = np.argsort(numbers)
        distinct, borders = np.unique(numbers[order], return_index=True)
        for number, places in zip(distinct.tolist(), np.split(order, borders[1:]), strict=False):
            shard = self._opened({number})[number]
            entries = shard.images[images[places] - shard.first_image]
            starts[places] = entries["first_caption"].astype(np.int64) + shard.first_caption
            stops[places] = starts[places] + entries["caption_count"]
        return list(map(range, starts.tolist(), stops.tolist()))

    def digests_of(self, images: Numbers) -> list[int]:
        """Look up a hash of each image's file, which is 0 where its bytes were not known."""
        return [shard.digests.item(row) for shard, row in self._locate(self._first_images, images)]

    def text_hashes_of(self, images: Numbers) -> list[NDArray[np.uint64]]:
        """Look up the `text_hash` of all the captions of each image. Only indexes are consulted."""
        return [shard.text_hashes_of(row) for shard, row in self._locate(self._first_images, images)]

    def have_text_of(self, images: Numbers, captions: Numbers) -> list[bool]:
        """Whether each caption reads like one of its image's, or is of an image with the same bytes.

        Such a caption is no negative. Only indexes are consulted.
        """
        places = self._locate(self._first_images, images), self._locate(self._first_captions, captions)
        answers = []
        for (shard, row), (other, caption) in zip(*places, strict=True):
            *_, other_row, text_hash = other.captions.item(caption)
            is_copy = 0 != shard.digests.item(row) == other.digests.item(other_row)
            answers.append(is_copy or text_hash in shard.text_hashes_of(row).tolist())
        return answers

    def records(self) -> Iterator[Record]:
        """The names of every image, in order, without captions."""
        return chain.from_iterable(map(records_in, indexes_of(self._shards)))

    def _locate(self, firsts: list[int], items: Numbers) -> list[tuple[_OpenShard, int]]:
        """The shard and the row of each item."""
        items = np.asarray(items, np.int64).tolist()
        numbers = [bisect_right(firsts, item) - 1 for item in items]
        shards = self._opened(set(numbers))
        return [(shards[number], item - firsts[number]) for number, item in zip(numbers, items, strict=True)]

    def _opened(self, numbers: set[int]) -> dict[int, _OpenShard]:
        new = [number for number in numbers if number not in self._open]
        for number, index in zip(new, indexes_of([self._shards[number] for number in new]), strict=True):
            firsts = self._first_images[number], self._first_captions[number]
            columns = index["images"], index["captions"], index["digests"]
            stored = self._shards[number]
            tar = Tar(stored.tar, stored.about.tar_bytes, stored.cached_name(TAR_SUFFIX))
            self._open[number] = _OpenShard(stored, tar, *firsts, *columns)
            self._open_bytes += self._open[number].index_bytes
        for number in numbers:
            self._open.move_to_end(number)
        while self._open_bytes > INDEX_BYTES_PER_SET * len(self.sets) and len(self._open) > len(numbers):
            self._open_bytes -= self._open.popitem(last=False)[1].index_bytes
        return {number: self._open[number] for number in numbers}

    def _read(self, captions: Numbers = (), images: Numbers = ()) -> list[bytes | Damage]:
        """Read the graphs of `captions`, and then the regions of `images`."""
        samples, owners = [], []
        for shard, row in self._locate(self._first_captions, captions):
            offset, length, crc32, image_row, *_ = shard.captions.item(row)
            samples.append(Sample(shard.tar, offset, length, crc32))
            owners.append((shard, image_row))
        for shard, row in self._locate(self._first_images, images):
            samples.append(Sample(shard.tar, *shard.images.item(row)[:3]))
            owners.append((shard, row))

        contents: list[Any] = [None] * len(samples)
        cached = [place for place, (shard, _) in enumerate(owners) if shard.stored.cache]
        direct = [place for place, (shard, _) in enumerate(owners) if not shard.stored.cache]
        found = self._read_source([samples[place] for place in direct])
        if self.cache:
            found += self.cache.read([samples[place] for place in cached], self._read_source)
        for place, content in zip(direct + cached, found, strict=True):
            contents[place] = content or self._damage(samples[place], *owners[place])
            if not contents[place]:
                return self._read(captions, images)
        return contents

    def _read_source(self, samples: Sequence[Sample]) -> list[bytes | None]:
        extents = [Extent(tar.source, offset, length) for tar, offset, length, _ in samples]
        contents: list[bytes | None] = []
        for sample, extent, content in zip(samples, extents, self._extents.read(extents), strict=True):
            if not (is_intact := zlib_ng.crc32(content) == sample.crc32):
                # A second reading tells damage in storage from damage on the way.
                (content,) = self._extents.read([extent])
                is_intact = zlib_ng.crc32(content) == sample.crc32
            contents.append(content if is_intact else None)
        return contents

    def _read_or_skip(self, captions: Numbers = (), images: Numbers = ()) -> list[bytes | None]:
        contents = self._read(captions, images)
        if not self.allowance:
            return list(map(_intact, contents))
        for damage in contents:
            if isinstance(damage, Damage):
                self.allowance.spend(damage)
        return [None if isinstance(content, Damage) else content for content in contents]

    def _damage(self, sample: Sample, shard: _OpenShard, row: int) -> Damage | None:
        """Describe a failed checksum. None if the fault lay in the cached index, which is then replaced."""
        (index,) = indexes_of([stored := shard.stored])
        if (index["images"] != shard.images).any() or (index["captions"] != shard.captions).any():
            self._open, self._open_bytes = OrderedDict(), 0
            return None
        header_offset = shard.images["offset"].item(row) - tarfile.BLOCKSIZE
        (header,) = self._extents.read([Extent(stored.tar, header_offset, tarfile.BLOCKSIZE)])
        message = bad_checksum(stored.tar, index["ids"][row], header, sample.offset)
        return Damage(f"{stored.about.index_sha256[:16]}-{row}", message)


def _intact(content: bytes | Damage) -> bytes:
    if isinstance(content, Damage):
        raise InputError(content.message)
    return content


def _graphs(contents: Iterable[bytes | None]) -> list[Any]:
    """Parse the graphs as one list, which is faster than one by one."""
    return json.loads(b"[%b]" % b",".join(content or b"null" for content in contents))


def _regions(content: bytes) -> Regions:
    """Read-only views of a safetensors file. The library's copies would take an eighth of a loader's time."""
    start = 8 + int.from_bytes(content[:8], "little")
    arrays = {
        name: np.ndarray(shape, dtype, content, start + offset)
        for name, shape, dtype, offset in _arrays_in(content[8:start])
    }
    return Regions(**arrays)


@lru_cache(maxsize=256)  # images with equally many regions have the same header
def _arrays_in(header: bytes) -> list[tuple[str, list[int], np.dtype, int]]:
    arrays = []
    for name, entry in json.loads(header).items():
        kind, bits = entry["dtype"][0].lower(), int(entry["dtype"][1:])  # such as F16
        arrays.append((name, entry["shape"], np.dtype(f"<{kind}{bits // 8}"), entry["data_offsets"][0]))
    return arrays
