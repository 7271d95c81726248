"""Writing a shard set: tars, an index beside each, and the manifest last."""

import io
import json
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

import sgparse
from pretrain.corpora.records import Record
from pretrain.errors import InputError
from pretrain.files import locked, published, sha256_of, visible_entries, write_json
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards.format import (
    CAPTION_ENTRY,
    FORMAT_VERSION,
    IMAGE_ENTRY,
    MANIFEST_FILE,
    Manifest,
    Shard,
    index_path,
    tar_path,
    text_hash,
)

IMAGES_PER_SHARD = 5000
COUNTED = ("images", "regions", "captions", "objects", "attributes", "relationships")

# Marks a folder as ours while it has no manifest, so that a new attempt may clear it.
_UNFINISHED_FILE = ".unfinished"
_SHARD_FILE = re.compile(r"shard-\d+\.(tar|index\.npz)")


class Sample(NamedTuple):
    record: Record
    regions: Regions
    graphs: list[sgparse.Graph]


def check_destination(folder: Path) -> None:
    if (folder / MANIFEST_FILE).exists():
        raise InputError(f"{folder}: already holds finished shards; choose another --out")
    unfinished = (folder / _UNFINISHED_FILE).exists()
    for entry in visible_entries(folder):
        if not (unfinished and _SHARD_FILE.fullmatch(entry.name)):
            raise InputError(f"{folder}: is not empty (it holds {entry.name}); choose another --out")


def write_shards(
    folder: Path,
    samples: Iterable[Sample],
    *,
    corpus: str,
    extractor: ExtractorInfo,
    skipped: Mapping[str, int],
    images_per_shard: int = IMAGES_PER_SHARD,
) -> Manifest:
    """`skipped` is read once `samples` is exhausted, so their producer may count into it."""
    with locked(folder):
        check_destination(folder)
        for leftover in visible_entries(folder):
            leftover.unlink()
        (folder / _UNFINISHED_FILE).touch()

        counts = Counter(dict.fromkeys(COUNTED, 0))
        shards: list[Shard] = []
        remaining = iter(samples)
        for first in remaining:
            members = chain([first], islice(remaining, images_per_shard - 1))
            shards.append(_write_shard(folder, f"shard-{len(shards):05d}", members, counts))

        manifest = Manifest(
            FORMAT_VERSION, corpus, extractor, sgparse.PARSER_VERSION, dict(counts), dict(skipped), shards
        )
        write_json(folder / MANIFEST_FILE, asdict(manifest))
        (folder / _UNFINISHED_FILE).unlink()
    return manifest


def _write_shard(folder: Path, name: str, samples: Iterator[Sample], counts: Counter[str]) -> Shard:
    records: list[Record] = []
    images: list[tuple[int, ...]] = []
    captions: list[tuple[int, ...]] = []
    with published(tar_path(folder, name)) as draft, tarfile.open(draft, "w") as tar:
        for record, regions, graphs in samples:
            # A running number, because webdataset would cut an id at its first dot.
            key = f"{counts['images']:09d}"
            about = {"id": record.id, "file": record.file, "coco_id": record.coco_id}
            _add_member(tar, f"{key}.json", json.dumps(about).encode())
            images.append((*_add_regions(tar, key, regions), len(captions), len(graphs)))
            for graph, extent in zip(graphs, _add_captions(tar, key, graphs), strict=True):
                captions.append((*extent, len(records), text_hash(graph.text)))
                counts.update(
                    objects=len(graph.objects),
                    attributes=len(graph.attributes),
                    relationships=len(graph.relationships),
                )
            counts.update(images=1, regions=len(regions.boxes), captions=len(graphs))
            records.append(record)

    with published(index_path(folder, name)) as draft, draft.open("wb") as file:
        np.savez(
            file,
            images=np.array(images, IMAGE_ENTRY),
            captions=np.array(captions, CAPTION_ENTRY),
            ids=[record.id for record in records],
            files=[record.file for record in records],
            coco_ids=[-1 if record.coco_id is None else record.coco_id for record in records],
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


def _add_captions(tar: tarfile.TarFile, key: str, graphs: list[sgparse.Graph]) -> list[tuple[int, int, int]]:
    """One JSON list for other readers, with the extent of each element for ours."""
    elements = [json.dumps(graph.to_dict(), separators=(",", ":")).encode() for graph in graphs]
    offset = _add_member(tar, f"{key}.captions.json", b"[" + b",".join(elements) + b"]")
    extents = []
    for element in elements:
        extents.append((offset + 1, len(element), zlib.crc32(element)))
        offset += 1 + len(element)
    return extents
