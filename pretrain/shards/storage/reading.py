"""Bytes from files and from URLs. Each call takes many, so that remote ones travel together."""

import os
import resource
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.common.files import reading
from pretrain.shards.storage.location import Location, Url

# Above what one window of the order touches.
MAX_OPEN_FILES = 512


class Extent(NamedTuple):
    file: Location
    offset: int
    length: int


def sizes_of(files: Sequence[Location]) -> list[int]:
    remote = iter(_fetch("size_of", [(file,) for file in files if isinstance(file, Url)]))
    return [next(remote) if isinstance(file, Url) else _local_size(file) for file in files]


def contents_of(files: Sequence[Location]) -> list[bytes]:
    remote = iter(_fetch("content_of", [(file,) for file in files if isinstance(file, Url)]))
    return [next(remote) if isinstance(file, Url) else _local_content(file) for file in files]


class ExtentReader:
    """Keeps the local files open that it read last."""

    def __init__(self) -> None:
        self._descriptors: OrderedDict[str, int] = OrderedDict()
        self._most_open = _open_file_allowance()

    def __del__(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """Descriptors do not survive the way into a spawned worker."""
        return ExtentReader, ()

    def read(self, extents: Sequence[Extent]) -> Iterator[bytes]:
        """A local one is read only when asked for, and so is used while the processor has it cached."""
        remote = iter(_fetch("extent_of", [extent for extent in extents if isinstance(extent.file, Url)]))
        for file, offset, length in extents:
            yield next(remote) if isinstance(file, Url) else self._read_local(file, offset, length)

    def _read_local(self, path: Path, offset: int, length: int) -> bytes:
        try:
            if (descriptor := self._descriptors.get(name := str(path))) is None:
                if len(self._descriptors) == self._most_open:
                    os.close(self._descriptors.popitem(last=False)[1])
                descriptor = self._descriptors[name] = os.open(path, os.O_RDONLY)
            self._descriptors.move_to_end(name)
            # pread keeps no file position, so forked loader workers can share the descriptor.
            return os.pread(descriptor, length, offset)
        except OSError:
            with reading(path):  # entered only now, since it costs as much as the read
                raise


def _open_file_allowance() -> int:
    """A quarter of `ulimit -n`, raised where that is allowed: a process has other readers, and sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(4 * MAX_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted // 4


def _local_size(path: Path) -> int:
    with reading(path):
        return path.stat().st_size


def _local_content(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def _fetch(request: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
    if not arguments:
        return []
    from pretrain.shards.storage import remote  # slow to import, and most runs are local

    return remote.fetch_all(getattr(remote, request), arguments)
