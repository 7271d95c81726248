"""Writing samples as tars, with an index beside each."""

import io
import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy

import sgparse
from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, require_empty, sha256_of
from pretrain.corpora.records import Record, without_secrets
from pretrain.regions.types import Regions, Vector
from pretrain.shards.format import (
    CAPTION_ENTRY,
    IMAGE_ENTRY,
    MANIFEST_FILE,
    Shard,
    encode_vector,
    index_path,
    tar_path,
    text_hash,
)

IMAGES_PER_SHARD = 5000
COUNTED = ("images", "regions", "captions", "objects", "attributes", "relationships")


class StoredGraph(NamedTuple):
    """A graph as a shard holds it. Workers make these, which leaves the one writer little to do."""

    content: bytes
    text_hash: int
    objects: int
    attributes: int
    relationships: int

    @classmethod
    def of(cls, graph: sgparse.Graph) -> Self:
        content = json.dumps(graph.to_dict(), separators=(",", ":")).encode()
        nodes = map(len, (graph.objects, graph.attributes, graph.relationships))
        return cls(content, text_hash(graph.text), *nodes)

    def with_vector(self, vector: Vector) -> Self:
        return self._replace(content=b'%b,"vector":"%b"}' % (self.content[:-1], encode_vector(vector)))


class StoredSample(NamedTuple):
    """An image as a shard holds it: its names, its regions and its captions' graphs."""

    record: Record
    regions: Regions
    graphs: list[StoredGraph]
    digest: int = 0
    """The hash of the bytes that the regions came from; 0 if they are unknown."""


def shard_name(number: int) -> str:
    return f"shard-{number:05d}"


def check_empty(folder: Path) -> None:
    if (folder / MANIFEST_FILE).exists():
        raise InputError(f"{folder}: already holds other finished shards; choose another --out")
    require_empty(folder)


def write_shard(
    folder: Path, name: str, samples: Iterable[StoredSample], first_key: int, counts: Counter[str]
) -> Shard:
    """Write one tar and its index, and add what it holds to `counts`."""
    records: list[Record] = []
    digests: list[int] = []
    images: list[tuple[int, ...]] = []
    captions: list[tuple[int, ...]] = []
    with atomic_write(tar_path(folder, name)) as temporary, tarfile.open(temporary, "w") as tar:
        for record, regions, graphs, digest in samples:
            # A running number, because webdataset would cut an id at its first dot.
            key = f"{first_key + len(records):09d}"
            about = {"id": record.id, "file": record.file, "coco_id": record.coco_id}
            about |= {"url": without_secrets(record.url)} if record.url else {}
            _add_member(tar, f"{key}.json", json.dumps(about).encode())
            images.append((*_add_regions(tar, key, regions), len(captions), len(graphs)))
            for graph, extent in zip(graphs, _add_captions(tar, key, graphs), strict=True):
                captions.append((*extent, len(records), graph.text_hash))
                counts["objects"] += graph.objects
                counts["attributes"] += graph.attributes
                counts["relationships"] += graph.relationships
            counts.update(images=1, regions=len(regions.boxes), captions=len(graphs))
            records.append(record)
            digests.append(digest)

    with atomic_write(index_path(folder, name)) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            images=np.array(images, IMAGE_ENTRY),
            captions=np.array(captions, CAPTION_ENTRY),
            ids=[record.id for record in records],
            files=[record.file for record in records],
            coco_ids=[-1 if record.coco_id is None else record.coco_id for record in records],
            digests=np.array(digests, np.uint64),
        )
    tar_bytes = tar_path(folder, name).stat().st_size
    return Shard(name, len(images), len(captions), tar_bytes, sha256_of(index_path(folder, name)))


def _add_member(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Append a file, and return the offset of its content."""
    member = tarfile.TarInfo(name)
    member.size = len(content)
    offset = tar.offset + tarfile.BLOCKSIZE
    tar.addfile(member, io.BytesIO(content))
    return offset


def _add_regions(tar: tarfile.TarFile, key: str, regions: Regions) -> tuple[int, int, int]:
    arrays = {name: np.ascontiguousarray(array) for name, array in vars(regions).items() if array is not None}
    content = safetensors.numpy.save(arrays)
    return _add_member(tar, f"{key}.regions.safetensors", content), len(content), zlib.crc32(content)


def _add_captions(tar: tarfile.TarFile, key: str, graphs: list[StoredGraph]) -> list[tuple[int, int, int]]:
    """Append the captions as one JSON list, for other readers, and return each one's extent, for ours."""
    elements = [graph.content for graph in graphs]
    offset = _add_member(tar, f"{key}.captions.json", b"[" + b",".join(elements) + b"]")
    extents = []
    for element in elements:
        extents.append((offset + 1, len(element), zlib.crc32(element)))
        offset += 1 + len(element)
    return extents
