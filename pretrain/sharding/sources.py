"""What the sharding job needs of a source of regions, and what all sources share.

A source first lists where each image lies, without decoding any. The job then asks for the images of one
shard at a time, in shuffled order. So a shard can be written, or written again, without any other.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from glob import glob
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from braceexpand import braceexpand
from tqdm import tqdm

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, reading
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.records import ReadStats
from pretrain.regions.images import read_bytes
from pretrain.regions.types import ExtractorInfo, Regions, Vector
from pretrain.shards.format import FORMAT_VERSION
from sgparse.workers import Workers


class Item(NamedTuple):
    """Where one image, or its features, can be read."""

    name: str
    place: str
    file: str
    offset: int = 0
    length: int | None = None
    """None for the whole file."""
    url: str = ""
    captions: Sequence[str] = ()
    details: Any = None
    """Whatever else the source wants back, as JSON."""
    digest: int = 0
    """Of its bytes, where the source knows it without reading them again."""
    boxes: GivenBoxes | None = None

    def content(self) -> bytes:
        return read_bytes(Path(self.file), self.offset, self.length)


class ExtractedRegions(NamedTuple):
    regions: Regions
    digest: int


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


class FileChunk(NamedTuple):
    """A piece of a large file, for one worker to scan."""

    path: Path
    start: int = 0


@dataclass
class Scanner:
    """Scans large files once: the findings are kept for a second attempt, and for the other parts."""

    folder: Path
    workers: Workers
    head_start: float = 0.0
    """Parts that run together begin at different places, and so share the work without waiting."""

    def scan(
        self, read: Callable[[FileChunk], Any], stretches: Sequence[FileChunk], settings: str = ""
    ) -> Iterator[Any]:
        """What `read` returns for each stretch, after a trip through JSON."""
        tasks = [(stretch, self._findings_path(stretch, settings)) for stretch in stretches]
        first = int(self.head_start * len(tasks))
        with reading(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        done = self.workers.map(partial(_scan, read), tasks[first:] + tasks[:first], 1)
        for _ in tqdm(done, "scanning", len(tasks), leave=False, disable=None):
            pass
        return (json.loads(findings.read_bytes()) for _, findings in tasks)

    def _findings_path(self, stretch: FileChunk, settings: str) -> Path:
        path, start = stretch
        with reading(path):
            status = path.stat()
        key = (FORMAT_VERSION, path.resolve(), start, status.st_size, status.st_mtime_ns, settings)
        return self.folder / f"scan-{digest_of(ascii(key).encode()):016x}.json"


def _scan(read: Callable[[FileChunk], Any], tasks: Sequence[tuple[FileChunk, Path]]) -> list[Path]:
    for stretch, findings in tasks:
        if not findings.exists():
            # Under a name of its own first, since another part may be at the same stretch.
            with atomic_write(own := findings.with_suffix(f".{uuid.uuid4().hex}")) as temporary:
                temporary.write_text(json.dumps(read(stretch)), encoding="utf-8")
            own.replace(findings)
    return [findings for _, findings in tasks]


class Source(Protocol):
    holds_photographs: bool
    """If so, items are named like image files. Features may also be named by a bare id."""

    def items(self, scanner: Scanner, account: ReadStats) -> Iterator[Item]: ...

    def extractor_info(self) -> ExtractorInfo: ...

    def regions(self, items: Sequence[Item], workers: Workers) -> Iterator[ExtractedRegions | InputError]:
        """For each item in order, its regions or the reason why it is damaged."""


class VectorSource(Source, Protocol):
    """A source whose extractor has a `vector_width`."""

    def embed_captions(self, items: Sequence[Item], captions: Sequence[str]) -> Iterator[Vector]:
        """Yield the vector of each caption, all of which are about these items."""


def expand(patterns: Sequence[str]) -> list[Path]:
    """The existing paths that `{00000..00331}` and `*` stand for, sorted, and each once."""
    paths = {}
    for pattern in patterns:
        try:
            names = [pattern] if Path(pattern).exists() else braceexpand(pattern)
        except ValueError as error:
            raise InputError(f"{pattern}: its braces do not match") from error
        for name in names:
            for path in map(Path, [name] if Path(name).exists() else glob(name) or [name]):  # noqa: PTH207
                with reading(path):
                    paths[path.resolve(strict=True)] = path
    return sorted(paths.values())


def all_files_under(folder: Path) -> Iterator[str]:
    return chain.from_iterable(files_under(folder))


def files_under(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[list[str]]:
    """The relative paths of the files that are not hidden: a sorted list per folder, through links too."""
    if folder.resolve() in above:
        return
    files, folders = list[str](), list[str]()
    with reading(folder), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith("."):
                (folders if entry.is_dir() else files).append(entry.name)
    yield [prefix + name for name in sorted(files)]
    for name in sorted(folders):
        yield from files_under(folder / name, f"{prefix}{name}/", (*above, folder.resolve()))
