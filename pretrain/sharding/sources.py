"""What the sharding job needs of a source of regions, and what all sources share.

A source first lists where each image lies, without decoding any. The job then asks for the images of one
shard at a time, in shuffled order. So a shard can be written, or written again, without any other.
"""

import hashlib
import json
import logging
import os
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from glob import glob
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from braceexpand import braceexpand
from tqdm import tqdm

from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import atomic_write, make_folder, reading
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.records import ReadStats
from pretrain.regions.images import MAX_BYTES, read_bytes
from pretrain.regions.types import ExtractorInfo, Regions, Vector
from pretrain.shards.format import FORMAT_VERSION, WORK_FOLDER
from pretrain.shards.storage.bucket import Bucket, RemoteFile, files_at, local_copies
from pretrain.shards.storage.location import Location, Url, is_url, location
from pretrain.shards.storage.reading import Extent, ExtentReader
from sgparse.workers import Workers

log = logging.getLogger(__name__)

File = Path | RemoteFile

SECONDS_BETWEEN_LOGS = 30


class Item(NamedTuple):
    """The location of one image, or of its features, and what its source knows about it."""

    name: str
    place: str
    file: str
    """A path, or a URL with its credentials."""
    offset: int = 0
    length: int | None = None
    """The number of bytes; None for the whole file."""
    url: str = ""
    captions: Sequence[str] = ()
    details: Any = None
    """Whatever else the source wants back, as JSON."""
    split: str = ""
    digest: int = 0
    """The hash of its bytes, where the source knows it without reading them again."""
    boxes: GivenBoxes | None = None

    def content(self, most: int | None = None) -> bytes:
        """Read its bytes, or the first `most` of them."""
        if not is_url(self.file):
            return read_bytes(Path(self.file), self.offset, most or self.length)
        if not 0 < (length := min(self.length or 0, most or MAX_BYTES + 1)) <= MAX_BYTES:
            raise InputError(f"{self.place}: has {self.length:,} bytes, and an image 1 to {MAX_BYTES:,}")
        try:
            return next(ExtentReader().read([Extent(location(self.file), self.offset, length)]))
        except InputError as error:  # such as expired credentials, which must not count as damage
            raise CommandError(str(error)) from None


class ExtractedRegions(NamedTuple):
    """An image's regions, and the digest of the bytes that they came from."""

    regions: Regions
    digest: int


class _LogWriter:
    """A file for tqdm, which turns each progress bar into a log line."""

    def write(self, text: str) -> None:
        if text.strip():
            log.info(text.strip())


def progress(what: str, items: Iterable[Any] | None = None, total: int | None = None, done: int = 0) -> tqdm:
    """Make a progress bar on a terminal. A batch job's log gets a line twice a minute instead."""
    if sys.stderr.isatty():
        return tqdm(items, what, total, leave=False, initial=done)
    line = "{desc}: {n:,} of {total:,}, {remaining} left" if total else "{desc}: {n:,}"
    seconds = SECONDS_BETWEEN_LOGS
    timing: dict[str, Any] = {"mininterval": seconds, "delay": seconds, "miniters": 1}
    return tqdm(items, what, total, False, _LogWriter(), initial=done, bar_format=line, position=0, **timing)


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


class FileChunk(NamedTuple):
    """A piece of a large file, for one worker to scan."""

    file: File
    start: int = 0


@dataclass
class Scanner:
    """Scans large files once. The results are kept for a second attempt, and for the other parts."""

    folder: Path
    workers: Workers
    head_start: float = 0.0
    """The share of the files after which this part begins, so that concurrent parts share the work."""
    bucket: Bucket | None = None
    """The job's bucket, if it has one. Parts on other machines find the scans of remote files there."""

    def scan(
        self, read: Callable[[Path, int], Any], chunks: Sequence[FileChunk], settings: str = ""
    ) -> Iterator[Any]:
        """Run `read` on each chunk's path and start, and yield the results after a trip through JSON."""
        tasks = [(chunk, self._result_path(chunk, settings)) for chunk in chunks]
        first = int(self.head_start * len(tasks))
        make_folder(self.folder)
        done = self.workers.map(partial(_scan, read, self.bucket), tasks[first:] + tasks[:first], 1)
        for _ in progress("scanning", done, len(tasks)):
            pass
        return (json.loads(path.read_bytes()) for _, path in tasks)

    def _result_path(self, chunk: FileChunk, settings: str) -> Path:
        if isinstance(file := chunk.file, RemoteFile):
            version: tuple[object, ...] = (str(file), file.size, file.tag)
        else:
            with reading(file):
                status = file.stat()
            version = (file.resolve(), status.st_size, status.st_mtime_ns)
        key = ascii((FORMAT_VERSION, *version, chunk.start, settings))
        return self.folder / f"scan-{digest_of(key.encode()):016x}.json"


def _scan(
    read: Callable[[Path, int], Any], bucket: Bucket | None, tasks: Sequence[tuple[FileChunk, Path]]
) -> list[Path]:
    [((file, start), path)] = tasks
    if not path.exists():
        name, bucket = f"{WORK_FOLDER}/{path.name}", bucket if isinstance(file, RemoteFile) else None
        # Under a name of its own first, since another part may be at the same chunk.
        with atomic_write(own := path.with_suffix(f".{uuid.uuid4().hex}")) as temporary:
            if shared := bucket and bucket.files(name).get(name):
                shared.download(temporary)
            else:
                with local_copies([file]) as (copy,):
                    temporary.write_text(json.dumps(read(copy, start)), encoding="utf-8")
                if bucket:
                    bucket.upload({name: temporary})
        own.replace(path)
    return [path]


class Source(Protocol):
    """A source of regions for a job: image files, feature files or finished shards."""

    holds_images: bool
    """Whether items are named like image files. Features may also be named by a bare id."""

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]: ...

    def extractor_info(self) -> ExtractorInfo: ...

    def regions(self, items: Sequence[Item], workers: Workers) -> Iterator[ExtractedRegions | InputError]:
        """Yield, for each item in order, its regions or the reason why it is damaged."""

    def embed_captions(self, items: Sequence[Item], captions: Sequence[str]) -> Iterator[Vector]:
        """Yield the vector of each caption of these items, if the extractor has a `vector_width`."""
        return iter(())


def expand(patterns: Sequence[str | Location], suffixes: tuple[str, ...] = ("",)) -> list[File]:
    """Find the files that paths and URLs with `{00000..00331}` or `*` stand for, sorted, and each once.

    A local folder stays one, and a bucket's gives its files with `suffixes`.
    """
    paths, urls = {}, []
    for pattern in (each.with_secrets() if isinstance(each, Url) else str(each) for each in patterns):
        for name in _without_braces(pattern) if is_url(pattern) or not Path(pattern).exists() else [pattern]:
            if isinstance(place := location(name), Url):
                urls.append(place)
                continue
            for path in [place] if place.exists() else map(Path, glob(name) or [name]):  # noqa: PTH207
                with reading(path):
                    path.stat()  # refuses a missing one
                paths[path.resolve()] = path
    return [*sorted(paths.values()), *(files_at(urls, suffixes) if urls else [])]


def label_of(patterns: Sequence[str]) -> str:
    """Name some files in a message, by the first of their patterns."""
    return str(location(patterns[0])) + ", ..." * (len(patterns) > 1)


def _without_braces(pattern: str) -> list[str]:
    try:
        return list(braceexpand(pattern))
    except ValueError:
        raise InputError(f"{location(pattern)}: its braces do not match") from None


def all_files_under(folder: Path) -> Iterator[str]:
    return chain.from_iterable(files_under(folder))


def files_under(
    folder: Path, prefix: str = "", above: tuple[Path, ...] = (), counts: Counter[str] | None = None
) -> Iterator[list[str]]:
    """The relative paths of the files that are not hidden: a sorted list per folder, through links too.

    Hidden files are added to `counts`. Hidden folders, such as `.git`, are not entered.
    """
    if folder.resolve() in above:
        return
    files, folders = list[str](), list[str]()
    with reading(folder), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith("."):
                (folders if entry.is_dir() else files).append(entry.name)
            elif counts is not None and not entry.is_dir():
                counts["hidden"] += 1
    yield [prefix + name for name in sorted(files)]
    for name in sorted(folders):
        yield from files_under(folder / name, f"{prefix}{name}/", (*above, folder.resolve()), counts)
