"""Opening a shard set's manifest and indexes, from a folder or a URL, with their checks."""

import ctypes
import hashlib
import io
import mmap
import os
import struct
import weakref
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from pretrain.common.errors import InputError
from pretrain.common.files import check_version, validating
from pretrain.corpora.records import Record
from pretrain.shards.format import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    Manifest,
    Shard,
    index_path,
    read_manifest,
    tar_path,
)
from pretrain.shards.storage.cache import ShardCache, is_private
from pretrain.shards.storage.ledger import INDEX_SUFFIX
from pretrain.shards.storage.location import Location
from pretrain.shards.storage.reading import contents_of, sizes_of

Index = Mapping[str, NDArray[Any]]
"""A shard's columns by name. Those of a mapped file are read-only."""

_INDEXES_READ_TOGETHER = 32
_ZIP_MEMBER_HEADER = struct.Struct("<26x2H")  # ends with the lengths of the two fields that follow it

# Every worker holds the Python objects of thousands of indexes, so those share their types.
_DTYPES: dict[np.dtype, np.dtype] = {}
_Memory = ctypes.c_char * 2**40

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t


class StoredShard(NamedTuple):
    """A shard's entry in the manifest, its two files, and the cache that they are read through, if any."""

    about: Shard
    tar: Location
    index_file: Location
    cache: ShardCache | None = None

    def cached_name(self, suffix: str) -> str:
        """Name the cache's copy of its tar or index by their content: a URL may hold a token."""
        # Hashed again, as a manifest may hold any text there.
        return hashlib.sha256(self.about.index_sha256.encode()).hexdigest()[:32] + suffix


def manifest_at(folder: Location) -> Manifest:
    if isinstance(folder, Path):
        return read_manifest(folder)
    url = folder / MANIFEST_FILE
    (content,) = contents_of([url])
    with validating(url):
        fields = TypeAdapter(dict[str, Any]).validate_json(content)
        if isinstance(version := fields.get("format_version"), int):
            check_version(url, version, FORMAT_VERSION)
        return TypeAdapter(Manifest).validate_python(fields)


def shards_at(folder: Location, manifest: Manifest, cache: ShardCache | None = None) -> list[StoredShard]:
    here = Path()
    return [
        StoredShard(shard, folder / tar_path(here, shard.name), folder / index_path(here, shard.name), cache)
        for shard in manifest.shards
    ]


def check_present(shards: Sequence[StoredShard]) -> None:
    """Raise unless each file is there. A tar that was cut between two members shows only by its size."""
    sizes = sizes_of([file for shard in shards for file in (shard.index_file, shard.tar)])
    for shard, size in zip(shards, sizes[1::2], strict=True):
        if size != shard.about.tar_bytes:
            raise InputError(
                f"{shard.tar}: has {size} bytes, but the manifest says {shard.about.tar_bytes}; copy it again"
            )


def indexes_of(shards: Sequence[StoredShard]) -> Iterator[Index]:
    """Open each shard's index. One on a disk is mapped, so that all the processes of a node share it."""
    for first in range(0, len(shards), _INDEXES_READ_TOGETHER):
        some = shards[first : first + _INDEXES_READ_TOGETHER]
        indexes = list(map(_mapped, some))
        fetched = iter(_fetched([shard for shard, index in zip(some, indexes, strict=True) if not index]))
        yield from (index or next(fetched) for index in indexes)


def records_in(index: Index) -> Iterator[Record]:
    """The names of a shard's images, without captions."""
    columns = (index[column].tolist() for column in ("ids", "files", "coco_ids", "digests"))
    for image_id, file, coco_id, digest in zip(*columns, strict=True):
        yield Record(image_id, file, coco_id=None if coco_id < 0 else coco_id, digest=digest)


def _fetched(shards: Sequence[StoredShard]) -> list[Index]:
    """Read indexes that could not be mapped, and leave them in the cache for the node's other processes."""
    cache = next((shard.cache for shard in shards if shard.cache), None)
    names = [shard.cached_name(INDEX_SUFFIX) for shard in shards]
    with cache.fetching(names) if cache else nullcontext():
        indexes = list(map(_mapped, shards))  # another process may have fetched them meanwhile
        missing = [place for place, index in enumerate(indexes) if not index]
        contents = contents_of([shards[place].index_file for place in missing])
        for place, content in zip(missing, contents, strict=True):
            shard = shards[place]
            # A second reading tells damage in storage from damage on the way.
            if not (_fits(shard, content) or _fits(shard, content := contents_of([shard.index_file])[0])):
                raise InputError(f"{shard.index_file}: is damaged: its checksum differs from the manifest's")
            if shard.cache:
                shard.cache.store_index(names[place], content)
            indexes[place] = _mapped(shard) or np.load(io.BytesIO(content))
    return indexes


def _fits(shard: StoredShard, index: bytes) -> bool:
    return hashlib.sha256(index).hexdigest() == shard.about.index_sha256


def _mapped(shard: StoredShard) -> Index:
    """Map the index from the cache, or else from its folder. Empty unless it is there and whole."""
    path = shard.cache.folder / shard.cached_name(INDEX_SUFFIX) if shard.cache else shard.index_file
    if isinstance(path, Path) and (not shard.cache or is_private(path.parent)):
        with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == shard.about.index_sha256:
                return dict(_views_of_npz(file))
    return {}


def _views_of_npz(file: BinaryIO) -> Iterator[tuple[str, NDArray[Any]]]:
    """Map the arrays of an uncompressed npz, which `np.load` would copy."""
    content = _map(file)
    for member in zipfile.ZipFile(file).infolist():
        lengths = _ZIP_MEMBER_HEADER.unpack_from(content.data, member.header_offset)
        file.seek(member.header_offset + _ZIP_MEMBER_HEADER.size + sum(lengths))
        np.lib.format.read_magic(file)
        (rows,), _, dtype = np.lib.format.read_array_header_1_0(file)
        column = content[file.tell() :][: rows * dtype.itemsize].view(_DTYPES.setdefault(dtype, dtype))
        yield member.filename.removesuffix(".npy"), column


def _map(file: BinaryIO) -> NDArray[np.uint8]:
    """Map a file without keeping it open, as Python's `mmap` would: a corpus has thousands of indexes."""
    size = ctypes.c_size_t(os.fstat(file.fileno()).st_size)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_int64(0))
    if address == -1:
        raise OSError("cannot be mapped")
    memory = _Memory.from_address(address)
    weakref.finalize(memory, _libc.munmap, ctypes.c_void_p(address), size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8, size.value)
