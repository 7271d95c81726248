"""Reading every byte of a corpus, to find all that is damaged in one pass."""

import json
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from tqdm import tqdm

from pretrain.common.errors import InputError
from pretrain.shards.catalog import StoredShard, check_present, indexes_of
from pretrain.shards.damage import bad_checksum
from pretrain.shards.storage.reading import Extent, ExtentReader

_PIECES_READ_TOGETHER = 128
_MOST_THREADS = 8


def find_damage(shards: Sequence[StoredShard]) -> Iterator[str]:
    """A line for each fault, in the order of the shards."""
    total = sum(shard.about.tar_bytes for shard in shards)
    with (
        ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool,
        tqdm(total=total, unit="B", unit_scale=True, disable=None) as progress,
    ):
        for shard, faults in zip(shards, pool.map(_faults_of, shards), strict=True):
            progress.update(shard.about.tar_bytes)
            yield from faults


def _faults_of(shard: StoredShard) -> list[str]:
    try:
        check_present([shard])
        return list(_Verifier(shard).faults())
    except InputError as error:
        return [str(error)]


class _Verifier:
    """The tar is cut into pieces where the index puts each image's regions, so no fault hides another."""

    def __init__(self, shard: StoredShard) -> None:
        (index,) = indexes_of([shard])
        self._shard, self._reader = shard, ExtentReader()
        self._images, self._captions = index["images"], index["captions"]
        columns = (index[column].tolist() for column in ("ids", "files", "coco_ids"))
        self._names = [
            {"id": image_id, "file": file, "coco_id": None if coco_id < 0 else coco_id}
            for image_id, file, coco_id in zip(*columns, strict=True)
        ]

    def faults(self) -> Iterator[str]:
        cuts = [0, *(self._images["offset"] - tarfile.BLOCKSIZE).tolist(), self._shard.about.tar_bytes]
        pieces = [Extent(self._shard.tar, start, end - start) for start, end in pairwise(cuts)]
        for first in range(0, len(pieces), _PIECES_READ_TOGETHER):
            some = pieces[first : first + _PIECES_READ_TOGETHER]
            for number, (piece, content) in enumerate(zip(some, self._reader.read(some), strict=True), first):
                # A second reading tells damage in storage from damage on the way.
                if self._fault_in(number, piece.offset, content) and (
                    fault := self._fault_in(number, piece.offset, next(self._reader.read([piece])))
                ):
                    yield fault

    def _fault_in(self, number: int, start: int, content: bytes) -> str | None:
        """Piece n holds the regions and the captions of image n - 1, and then the names of image n."""
        if number:
            *extent, first, count = self._images.item(number - 1)
            for offset, length, crc32, *_ in [extent, *self._captions[first : first + count].tolist()]:
                if zlib.crc32(memoryview(content)[offset - start :][:length]) != crc32:
                    return bad_checksum(self._shard.tar, self._names[number - 1]["id"], content, offset)
        names = self._names[min(number, len(self._names) - 1)] if self._names else {}
        if (place := _bad_member(content, names)) is not None:
            return (
                f"{self._shard.tar}: the tar member at byte {start + place}, near image {names.get('id')},"
                " is damaged in a part that only other programs read"
            )
        return None


def _bad_member(content: bytes, names: dict[str, Any]) -> int | None:
    """Checks what no checksum in the index covers: headers, padding, and the JSON around the captions."""
    place = 0
    while place < len(content):
        start = place + tarfile.BLOCKSIZE
        try:
            member = tarfile.TarInfo.frombuf(content[place:start], "utf-8", "replace")
            end = start + member.size
            kind = member.name.partition(".")[2]
            value = json.loads(content[start:end]) if kind.endswith("json") else None
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            return place if _is_written(content[place:]) else None
        except (tarfile.HeaderError, ValueError):
            return place
        following = end + -end % tarfile.BLOCKSIZE
        if _is_written(content[end:following]) or (kind == "json" and not _has(value, names)):
            return place
        place = following
    return None


def _has(value: Any, names: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(value.get(key, ...) == name for key, name in names.items())


def _is_written(padding: bytes) -> bool:
    return bool(np.frombuffer(padding, np.uint8).any())
