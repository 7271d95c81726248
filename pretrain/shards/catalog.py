"""A shard set's manifest and indexes, checked as they are read, wherever the set is."""

import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from pretrain.common.errors import InputError
from pretrain.common.files import check_version, validating
from pretrain.shards.format import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    Manifest,
    Shard,
    index_path,
    read_manifest,
    tar_path,
)
from pretrain.shards.storage.location import Location
from pretrain.shards.storage.reading import contents_of, sizes_of

Index = Mapping[str, NDArray[Any]]

_INDEXES_READ_TOGETHER = 16


class StoredShard(NamedTuple):
    about: Shard
    tar: Location
    index_file: Location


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


def shards_at(folder: Location, manifest: Manifest) -> list[StoredShard]:
    here = Path()
    return [
        StoredShard(shard, folder / tar_path(here, shard.name), folder / index_path(here, shard.name))
        for shard in manifest.shards
    ]


def check_present(shards: Sequence[StoredShard]) -> None:
    """A tar that was cut between two members looks whole from the inside, but not by its size."""
    sizes = sizes_of([file for shard in shards for file in (shard.index_file, shard.tar)])
    for shard, size in zip(shards, sizes[1::2], strict=True):
        if size != shard.about.tar_bytes:
            raise InputError(
                f"{shard.tar}: has {size} bytes, but the manifest says {shard.about.tar_bytes}; copy it again"
            )


def indexes_of(shards: Sequence[StoredShard]) -> Iterator[Index]:
    for first in range(0, len(shards), _INDEXES_READ_TOGETHER):
        some = shards[first : first + _INDEXES_READ_TOGETHER]
        for shard, content in zip(some, contents_of([shard.index_file for shard in some]), strict=True):
            # A second reading tells damage in storage from damage on the way.
            if not (_fits(shard, content) or _fits(shard, content := contents_of([shard.index_file])[0])):
                raise InputError(f"{shard.index_file}: is damaged: its checksum differs from the manifest's")
            yield np.load(io.BytesIO(content))


def _fits(shard: StoredShard, index: bytes) -> bool:
    return hashlib.sha256(index).hexdigest() == shard.about.index_sha256
