"""Damage in shards: replacing a run's samples that fail their checksum, and finding every fault in a set."""

import json
import logging
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from pretrain.common.errors import InputError
from pretrain.common.files import visible_entries
from pretrain.common.rng import Indices, Stream, below
from pretrain.corpora.records import Record
from pretrain.shards.catalog import StoredShard, check_present, indexes_of, records_in
from pretrain.shards.storage.reading import Extent, ExtentReader

log = logging.getLogger(__name__)

Sample = TypeVar("Sample")

DAMAGED_FOLDER = "damaged"
DAMAGE_COUNTER = "replaced_samples"

# Near enough to lie in shards that are open anyway, and far enough to be seldom in the same batch.
_REPLACEMENT_REACH = 2**15
_REPLACEMENT_ATTEMPTS = 100
_PIECES_READ_TOGETHER = 128
_MOST_THREADS = 8


class Damage(NamedTuple):
    """A sample that failed its checksum twice."""

    key: str
    """The same for all damage to one image, wherever its shard is kept."""
    message: str


def bad_checksum(tar: object, image_id: str, tar_header: bytes, offset: int) -> str:
    """Word a checksum failure. `tar_header` is a member's, the only place that has the sample's key."""
    key = tar_header[: tarfile.LENGTH_NAME].partition(b".")[0].strip(b"\0").decode("ascii", "replace")
    return f"{tar}: image {image_id} is damaged: bad checksum at byte {offset}, under the key {key!r}"


@dataclass
class SkipAllowance:
    """Counts a run's skipped images against a limit, by a file for each that all ranks and attempts see."""

    limit: int
    folder: Path
    _skipped: set[str] = field(default_factory=set)

    def spend(self, damage: Damage) -> None:
        if damage.key in self._skipped:
            return
        # A dry run must not be the first to write there, or the real one would find the folder taken.
        if visible_entries(self.folder.parent):
            self.folder.mkdir(exist_ok=True)
            (self.folder / f"{damage.key}.txt").write_text(f"{damage.message}\n", encoding="utf-8")
        count = len({damage.key, *self._skipped, *(path.stem for path in self.folder.glob("*.txt"))})
        if count > self.limit:
            raise InputError(
                f"{damage.message}; that makes {count} damaged images, listed in {self.folder},"
                f" and data.max_damaged_images is {self.limit}"
            )
        self._skipped.add(damage.key)
        log.error("skipping %s", damage.message)  # the level at which every rank is heard


def with_replacements(
    read: Callable[[Indices], Sequence[Sample | None]], positions: Indices, seed: int
) -> tuple[list[Sample], int]:
    """Read the sample at each position, and count those that are replacements.

    `read` gives None for a damaged sample. One from a little further along the stream takes its place, so
    every other position keeps its sample, and the stream stays a function of the seed and the position.
    """
    samples = list(read(positions))
    damaged = pending = [place for place, sample in enumerate(samples) if sample is None]
    for attempt in range(_REPLACEMENT_ATTEMPTS):
        if not pending:
            return [sample for sample in samples if sample is not None], len(damaged)
        own = positions[np.array(pending)]
        others = own + 1 + below(_REPLACEMENT_REACH, seed, Stream.REPLACEMENT, own, attempt)
        for place, sample in zip(pending, read(others), strict=True):
            samples[place] = sample
        pending = [place for place in pending if samples[place] is None]
    raise InputError(
        "the shards hold hardly an image that is not damaged; see `vil-pretrain inspect --verify`"
    )


def find_damage(shards: Sequence[StoredShard]) -> Iterator[str]:
    """Read every byte, and yield a line for each fault, in the order of the shards."""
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
        return list(_verify(shard))
    except InputError as error:
        return [str(error)]


def _verify(shard: StoredShard) -> Iterator[str]:
    """Check a tar in pieces, cut where the index puts each image's regions, so no fault hides another."""
    (index,) = indexes_of([shard])
    images, records, reader = index["images"], list(records_in(index)), ExtentReader()
    cuts = [0, *(images["offset"] - tarfile.BLOCKSIZE).tolist(), shard.about.tar_bytes]
    pieces = [Extent(shard.tar, start, end - start) for start, end in pairwise(cuts)]

    def fault_in(number: int, content: bytes) -> str | None:
        """Check piece n: the regions and the captions of image n - 1, and then the names of image n."""
        if number:
            *regions, first, count = images.item(number - 1)
            for offset, length, crc32, *_ in [regions, *index["captions"][first : first + count].tolist()]:
                if zlib.crc32(memoryview(content)[offset - cuts[number] :][:length]) != crc32:
                    return bad_checksum(shard.tar, records[number - 1].id, content, offset)
        record = records[min(number, len(records) - 1)] if records else Record("")
        if (place := _bad_member(content, record)) is None:
            return None
        return (
            f"{shard.tar}: the tar member at byte {cuts[number] + place}, near image {record.id},"
            " is damaged in a part that only other programs read"
        )

    for first in range(0, len(pieces), _PIECES_READ_TOGETHER):
        for number, content in enumerate(reader.read(pieces[first : first + _PIECES_READ_TOGETHER]), first):
            # A second reading tells damage in storage from damage on the way.
            if fault_in(number, content) and (fault := fault_in(number, *reader.read([pieces[number]]))):
                yield fault


def _bad_member(content: bytes, record: Record) -> int | None:
    """Check what no checksum in the index covers: headers, padding, and the JSON around the captions."""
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
        if _is_written(content[end:following]) or (kind == "json" and not _is_about(value, record)):
            return place
        place = following
    return None


def _is_about(value: Any, record: Record) -> bool:
    names = {"id": record.id, "file": record.file, "coco_id": record.coco_id}
    return isinstance(value, dict) and value.items() >= names.items()


def _is_written(padding: bytes) -> bool:
    return bool(np.frombuffer(padding, np.uint8).any())
