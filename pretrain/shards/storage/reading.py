"""Reading bytes from files and from URLs, many in each call so that remote ones travel together."""

import mmap
import os
import resource
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pretrain.common.files import reading
from pretrain.shards.storage.location import Location, Url

MAX_OPEN_FILES = 4096
"""The limit for each reader. One window of the order touches fewer."""
_TRAFFIC_ROWS = 1024


class Traffic(NamedTuple):
    """Counts of what was read from the shards' own storage, and of what the cache served or lacked."""

    fetched_bytes: int = 0
    requests: int = 0
    hits: int = 0
    misses: int = 0
    hit_bytes: int = 0


# Forked workers share it. Each adds to a row of its own, so that one that is killed leaves no lock behind.
_shared_memory = mmap.mmap(-1, 8 * _TRAFFIC_ROWS * len(Traffic._fields))
_traffic = np.frombuffer(_shared_memory, np.int64).reshape(_TRAFFIC_ROWS, -1)


def count_traffic(traffic: Traffic) -> None:
    _traffic[os.getpid() % _TRAFFIC_ROWS] += traffic


def total_traffic(since: Traffic | None = None) -> Traffic:
    """What this process and its workers have read, beyond an earlier total."""
    return Traffic(*(_traffic.sum(0) - (since or 0)).tolist())


class Extent(NamedTuple):
    """A range of bytes in a file."""

    file: Location
    offset: int
    length: int


def sizes_of(files: Sequence[Location]) -> list[int]:
    remote = iter(fetch("size_of", [(file,) for file in files if isinstance(file, Url)]))
    return [next(remote) if isinstance(file, Url) else _local_size(file) for file in files]


def contents_of(files: Sequence[Location]) -> list[bytes]:
    remote = iter(fetch("content_of", [(file,) for file in files if isinstance(file, Url)]))
    contents = [next(remote) if isinstance(file, Url) else _local_content(file) for file in files]
    count_traffic(Traffic(sum(map(len, contents)), len(contents)))
    return contents


class ExtentReader:
    """Reads ranges of files and URLs, and keeps the files open that it read last."""

    def __init__(self) -> None:
        self._descriptors: OrderedDict[str, int] = OrderedDict()
        self._most_open = _open_file_allowance()

    def __del__(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without its descriptors, which do not survive the way into a spawned worker."""
        return ExtentReader, ()

    def read(self, extents: Sequence[Extent]) -> Iterator[bytes]:
        """Read each. A local one waits until it is asked for, so it is used while the CPU has it cached."""
        urls = [extent for extent in extents if isinstance(extent.file, Url)]
        remote = iter(fetch("extent_of", urls, max((extent.length for extent in urls), default=0)))
        count_traffic(Traffic(sum(extent.length for extent in extents), len(extents)))
        for file, offset, length in extents:
            if isinstance(file, Url):
                yield next(remote)
                continue
            try:
                yield self.read_file(str(file), offset, length)
            except OSError:
                with reading(file):  # entered only now, since it costs as much as the read
                    raise

    def read_file(self, path: str, offset: int, length: int) -> bytes:
        if (descriptor := self._descriptors.get(path)) is None:
            if len(self._descriptors) == self._most_open:
                os.close(self._descriptors.popitem(last=False)[1])
            descriptor = self._descriptors[path] = os.open(path, os.O_RDONLY)
        self._descriptors.move_to_end(path)
        # pread keeps no file position, so forked loader workers can share the descriptor.
        return os.pread(descriptor, length, offset)


def _open_file_allowance() -> int:
    """An eighth of `ulimit -n`, raised where that is allowed: a process has other readers, and sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(8 * MAX_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted // 8


def _local_size(path: Path) -> int:
    with reading(path):
        return path.stat().st_size


def _local_content(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def fetch(
    request: str, arguments: Sequence[tuple[Any, ...]], most_bytes: int = 0, patience: float | None = None
) -> list[Any]:
    """Make the request of that name in `remote` with each of `arguments`. None moves over `most_bytes`."""
    if not arguments:
        return []
    from pretrain.shards.storage import remote  # slow to import, and most runs are local

    return remote.fetch_all(getattr(remote, request), arguments, most_bytes, patience)
