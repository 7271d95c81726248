"""Reading any image or caption of one or several shard sets, by number."""

import hashlib
import io
import json
import os
import zlib
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pretrain.corpora.records import Record
from pretrain.errors import InputError
from pretrain.files import reading
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards.format import Shard, index_path, read_manifest, tar_path

# Below the usual limit of 1,024 open files, and above what one window of the order touches.
MAX_OPEN_SHARDS = 512


def _load_index(folder: Path, shard: Shard) -> Any:
    path = index_path(folder, shard.name)
    with reading(path):
        content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != shard.index_sha256:
        raise InputError(f"{path}: is damaged: its checksum differs from the manifest's")
    return np.load(io.BytesIO(content))


class _OpenShard:
    def __init__(self, folder: Path, shard: Shard) -> None:
        index = _load_index(folder, shard)
        self.images, self.captions = index["images"], index["captions"]
        self.folder, self.shard = folder, shard
        self.path = tar_path(folder, shard.name)
        with reading(self.path):
            self.descriptor = os.open(self.path, os.O_RDONLY)

    def __del__(self) -> None:
        if hasattr(self, "descriptor"):
            os.close(self.descriptor)

    def read(self, entry: np.void, image: int) -> bytes:
        # pread keeps no file position, so forked loader workers can share the descriptor.
        content = os.pread(self.descriptor, entry["length"], entry["offset"])
        if zlib.crc32(content) != entry["crc32"]:
            image_id = _load_index(self.folder, self.shard)["ids"][image]
            raise InputError(
                f"{self.path}: image {image_id} is damaged: bad checksum at byte {entry['offset']}"
            )
        return content


class Shards:
    """Images and captions are each numbered from 0, through all the sets. Indexes load on first use."""

    def __init__(self, folders: Sequence[Path], like: "Shards | None" = None) -> None:
        """All the sets must come from one extractor: that of `like`, if given."""
        self.folders = list(folders)
        self.manifests = [read_manifest(folder) for folder in folders]
        self.extractor: ExtractorInfo = (like or self.manifests[0]).extractor
        self._reference: Path = like._reference if like else folders[0]
        self._shards: list[tuple[Path, Shard]] = []
        for folder, manifest in zip(folders, self.manifests, strict=True):
            if not manifest.extractor.is_same(self.extractor):
                raise InputError(
                    f"{self._reference} comes from the extractor {self.extractor},"
                    f" but {folder} from {manifest.extractor}"
                )
            for shard in manifest.shards:
                _check_present(folder, shard)
                self._shards.append((folder, shard))
        self._first_images = [0, *accumulate(shard.images for _, shard in self._shards)]
        self._first_captions = [0, *accumulate(shard.captions for _, shard in self._shards)]
        self.image_count, self.caption_count = self._first_images[-1], self._first_captions[-1]
        self.captions_per_set = [manifest.counts["captions"] for manifest in self.manifests]
        self._open: OrderedDict[int, _OpenShard] = OrderedDict()

    def __str__(self) -> str:
        return ", ".join(map(str, self.folders))

    def __getstate__(self) -> dict[str, Any]:
        """Descriptors do not survive the way into a spawned worker."""
        return {**vars(self), "_open": OrderedDict()}

    @property
    def fingerprint(self) -> str:
        """Changes with any stored byte or with the order of the sets, but not with their location."""
        return hashlib.sha256("".join(shard.index_sha256 for _, shard in self._shards).encode()).hexdigest()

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
        _, shard, entry = self._locate(self._first_images, image)
        return Regions(**safetensors.numpy.load(shard.read(shard.images[entry], entry)))

    def graph(self, caption: int) -> dict[str, Any]:
        """A caption and its scene graph, in the stored JSON form."""
        _, shard, entry = self._locate(self._first_captions, caption)
        return json.loads(shard.read(shard.captions[entry], shard.captions[entry]["image"]))

    def image_of(self, caption: int) -> int:
        number, shard, entry = self._locate(self._first_captions, caption)
        return self._first_images[number] + int(shard.captions[entry]["image"])

    def has_text_of(self, image: int, caption: int) -> bool:
        """Whether `caption` reads like one of the captions of `image`. Only indexes are consulted."""
        _, shard, entry = self._locate(self._first_captions, caption)
        text_hash = shard.captions[entry]["text_hash"]
        _, shard, entry = self._locate(self._first_images, image)
        first, count = shard.images[entry]["first_caption"], shard.images[entry]["caption_count"]
        return text_hash in shard.captions["text_hash"][first : first + count]

    def records(self) -> Iterator[Record]:
        """The names of every image, in order, without captions."""
        for folder, shard in self._shards:
            index = _load_index(folder, shard)
            columns = (index[column].tolist() for column in ("ids", "files", "coco_ids"))
            for image_id, file, coco_id in zip(*columns, strict=True):
                yield Record(image_id, file, coco_id=None if coco_id < 0 else coco_id)

    def _locate(self, firsts: list[int], item: int) -> tuple[int, _OpenShard, int]:
        number = bisect_right(firsts, item) - 1
        if number not in self._open:
            if len(self._open) == MAX_OPEN_SHARDS:
                self._open.popitem(last=False)
            self._open[number] = _OpenShard(*self._shards[number])
        self._open.move_to_end(number)
        return number, self._open[number], item - firsts[number]


def _check_present(folder: Path, shard: Shard) -> None:
    index, tar = index_path(folder, shard.name), tar_path(folder, shard.name)
    with reading(index):
        index.stat()
    with reading(tar):
        size = tar.stat().st_size
    if size != shard.tar_bytes:
        raise InputError(f"{tar}: has {size} bytes, but the manifest says {shard.tar_bytes}; copy it again")
