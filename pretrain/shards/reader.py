"""Reading any images or captions of one or several shard sets, by number."""

import hashlib
import json
import logging
import tarfile
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards.catalog import StoredShard, check_present, indexes_of, manifest_at, shards_at
from pretrain.shards.damage import Damage, SkipAllowance, bad_checksum
from pretrain.shards.order import Indices
from pretrain.shards.storage.location import Location, Url, location
from pretrain.shards.storage.reading import Extent, ExtentReader

log = logging.getLogger(__name__)

# What a process keeps of indexes: enough for the shards that one window of the order touches.
INDEX_BYTES_PER_SET = 256 * 2**20
_LOCATED_TOGETHER = 64  # all their indexes are in memory at once

Numbers = Sequence[int] | Indices
GraphJson = dict[str, Any]
"""A caption and its scene graph, in the stored JSON form."""


class _OpenShard(NamedTuple):
    stored: StoredShard
    first_image: int
    first_caption: int
    images: NDArray[np.void]
    captions: NDArray[np.void]
    digests: NDArray[np.uint64]

    @property
    def index_bytes(self) -> int:
        return self.images.nbytes + self.captions.nbytes + self.digests.nbytes


class _Wanted(NamedTuple):
    extent: Extent
    crc32: int
    shard: _OpenShard
    image_row: int


class Shards:
    """A reader of one shard set or several.

    Images and captions are each numbered from 0, through all the sets. Indexes load on first use.
    Every checksum is verified. A bad one raises `InputError`, except that the `..._or_none` methods give
    None for as many images as `allowance` covers. `damage.with_stand_ins` fills such gaps in a batch.
    """

    def __init__(
        self,
        folders: Sequence[str | Location],
        like: "Shards | None" = None,
        allowance: SkipAllowance | None = None,
        remote_share: slice = slice(None),
    ) -> None:
        """All the sets must come from one extractor: that of `like`, if given.

        Every local shard is checked for its presence and size, and `remote_share` of the others.
        """
        self.folders, self.allowance = [location(folder) for folder in folders], allowance
        self.manifests = [manifest_at(folder) for folder in self.folders]
        self.extractor: ExtractorInfo = (like or self.manifests[0]).extractor
        self._reference: Location = like._reference if like else self.folders[0]
        self.sets: list[list[StoredShard]] = []
        for folder, manifest in zip(self.folders, self.manifests, strict=True):
            if not manifest.extractor.is_same(self.extractor):
                raise InputError(
                    f"{self._reference} comes from the extractor {self.extractor},"
                    f" but {folder} from {manifest.extractor}; make both with one --extractor and --weights"
                )
            if (first := self.extractor.scale) != (own := manifest.extractor.scale):
                log.warning("%s was made at %s, but %s at %s", self._reference, first, folder, own)
            self.sets.append(stored := shards_at(folder, manifest))
            check_present(stored[remote_share] if isinstance(folder, Url) else stored)
        self._shards = [shard for stored in self.sets for shard in stored]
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
        """Changes with any stored byte or with the order of the sets, but not with their location."""
        checksums = "".join(shard.about.index_sha256 for shard in self._shards)
        return hashlib.sha256(checksums.encode()).hexdigest()

    def check_fit_for_pretraining(self) -> None:
        """Pretraining needs captions in every set, and one kind of target for all regions."""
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
        return [_regions(_intact(content)) for content in self._read(self._regions_wanted(images))]

    def graphs_of(self, captions: Numbers) -> list[GraphJson]:
        return _graphs(map(_intact, self._read(self._graphs_wanted(captions))))

    def regions_or_errors(self, images: Numbers) -> list[Regions | InputError]:
        found = self._read(self._regions_wanted(images))
        return [InputError(each.message) if isinstance(each, Damage) else _regions(each) for each in found]

    def regions_or_none(self, images: Numbers) -> list[Regions | None]:
        contents = self._read_or_skip(self._regions_wanted(images))
        return [None if content is None else _regions(content) for content in contents]

    def graphs_or_none(self, captions: Numbers) -> list[GraphJson | None]:
        return _graphs(self._read_or_skip(self._graphs_wanted(captions)))

    def pairs_or_none(self, images: Numbers, captions: Numbers) -> list[tuple[Regions, GraphJson] | None]:
        contents = self._read_or_skip(self._graphs_wanted(captions) + self._regions_wanted(images))
        graphs = _graphs(islice(contents, len(captions)))
        return [
            None if regions is None or graph is None else (_regions(regions), graph)
            for regions, graph in zip(contents, graphs, strict=True)
        ]

    def images_of(self, captions: Numbers) -> list[int]:
        return [
            shard.first_image + shard.captions["image"].item(row)
            for shard, row in self._locate(self._first_captions, captions)
        ]

    def captions_of(self, images: Numbers) -> list[range]:
        ranges = []
        for start in range(0, len(images), _LOCATED_TOGETHER):
            for shard, row in self._locate(self._first_images, images[start : start + _LOCATED_TOGETHER]):
                first = shard.first_caption + shard.images["first_caption"].item(row)
                ranges.append(range(first, first + shard.images["caption_count"].item(row)))
        return ranges

    def digests_of(self, images: Numbers) -> list[int]:
        """Equal for images of the same bytes, and 0 where those are not known."""
        return [shard.digests.item(row) for shard, row in self._locate(self._first_images, images)]

    def text_hashes_of(self, images: Numbers) -> list[NDArray[np.uint64]]:
        """Look up the `text_hash` of all the captions of each image. Only indexes are consulted."""
        return [
            shard.captions["text_hash"][shard.images["first_caption"].item(row) :][
                : shard.images["caption_count"].item(row)
            ]
            for shard, row in self._locate(self._first_images, images)
        ]

    def have_text_of(self, images: Numbers, captions: Numbers) -> list[bool]:
        """Whether each caption reads like one of its image's, or is of a photograph with the same bytes.

        Such a caption is no negative. Only indexes are consulted.
        """
        answers = []
        for (shard, row), (other, caption) in zip(
            self._locate(self._first_images, images),
            self._locate(self._first_captions, captions),
            strict=True,
        ):
            first, count = shard.images["first_caption"].item(row), shard.images["caption_count"].item(row)
            *_, other_row, text_hash = other.captions.item(caption)
            answers.append(
                0 != shard.digests.item(row) == other.digests.item(other_row)
                or text_hash in shard.captions["text_hash"][first : first + count].tolist()
            )
        return answers

    def records(self) -> Iterator[Record]:
        """The names of every image, in order, without captions."""
        for index in indexes_of(self._shards):
            columns = (index[column].tolist() for column in ("ids", "files", "coco_ids", "digests"))
            for image_id, file, coco_id, digest in zip(*columns, strict=True):
                yield Record(image_id, file, coco_id=None if coco_id < 0 else coco_id, digest=digest)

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
            self._open[number] = _OpenShard(self._shards[number], *firsts, *columns)
            self._open_bytes += self._open[number].index_bytes
        for number in numbers:
            self._open.move_to_end(number)
        while self._open_bytes > INDEX_BYTES_PER_SET * len(self.sets) and len(self._open) > len(numbers):
            self._open_bytes -= self._open.popitem(last=False)[1].index_bytes
        return {number: self._open[number] for number in numbers}

    def _regions_wanted(self, images: Numbers) -> list[_Wanted]:
        wanted = []
        for shard, row in self._locate(self._first_images, images):
            offset, length, crc32, *_ = shard.images.item(row)
            wanted.append(_Wanted(Extent(shard.stored.tar, offset, length), crc32, shard, row))
        return wanted

    def _graphs_wanted(self, captions: Numbers) -> list[_Wanted]:
        wanted = []
        for shard, row in self._locate(self._first_captions, captions):
            offset, length, crc32, image_row, *_ = shard.captions.item(row)
            wanted.append(_Wanted(Extent(shard.stored.tar, offset, length), crc32, shard, image_row))
        return wanted

    def _read(self, wanted: list[_Wanted]) -> Iterator[bytes | Damage]:
        for each, content in zip(wanted, self._extents.read([each.extent for each in wanted]), strict=True):
            if zlib_ng.crc32(content) == each.crc32:
                yield content
            else:  # a second reading tells damage in storage from damage on the way
                (content,) = self._extents.read([each.extent])
                yield content if zlib_ng.crc32(content) == each.crc32 else self._damage(each)

    def _read_or_skip(self, wanted: list[_Wanted]) -> Iterator[bytes | None]:
        for content in self._read(wanted):
            if isinstance(content, Damage) and self.allowance:
                self.allowance.spend(content)
                yield None
            else:
                yield _intact(content)

    def _damage(self, wanted: _Wanted) -> Damage:
        stored, row = wanted.shard.stored, wanted.image_row
        (index,) = indexes_of([stored])
        header_offset = wanted.shard.images["offset"].item(row) - tarfile.BLOCKSIZE
        (header,) = self._extents.read([Extent(stored.tar, header_offset, tarfile.BLOCKSIZE)])
        message = bad_checksum(stored.tar, index["ids"][row], header, wanted.extent.offset)
        return Damage(f"{stored.about.index_sha256[:16]}-{row}", message)


def _intact(content: bytes | Damage) -> bytes:
    if isinstance(content, Damage):
        raise InputError(content.message)
    return content


def _graphs(contents: Iterable[bytes | None]) -> list[Any]:
    """As one list, which parses faster than its elements."""
    return json.loads(b"[%b]" % b",".join(content or b"null" for content in contents))


def _regions(content: bytes) -> Regions:
    """Read-only views of a safetensors file. The library's copies would take an eighth of a loader's time."""
    start = 8 + int.from_bytes(content[:8], "little")
    return Regions(
        **{
            name: np.ndarray(shape, dtype, content, start + offset)
            for name, shape, dtype, offset in _arrays_in(content[8:start])
        }
    )


@lru_cache(maxsize=256)  # images with equally many regions have the same header
def _arrays_in(header: bytes) -> list[tuple[str, list[int], np.dtype, int]]:
    arrays = []
    for name, entry in json.loads(header).items():
        kind, bits = entry["dtype"][0].lower(), int(entry["dtype"][1:])  # such as F16
        arrays.append((name, entry["shape"], np.dtype(f"<{kind}{bits // 8}"), entry["data_offsets"][0]))
    return arrays
