"""What a shard set holds on disk. docs/shards.md describes it for readers in other programs."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.common.errors import InputError, first_few
from pretrain.common.files import read_versioned_json
from pretrain.regions.types import ExtractorInfo, Vector

FORMAT_VERSION = 2  # adds the vectors of images and captions
MANIFEST_FILE = "manifest.json"
# What an unfinished job keeps beside its shards, until the manifest takes its place.
WORK_FOLDER = ".job"
JOB_FILE = f"{WORK_FOLDER}/job.json"

_EXTENT = [("offset", "<i8"), ("length", "<u4"), ("crc32", "<u4")]
IMAGE_ENTRY = np.dtype([*_EXTENT, ("first_caption", "<u4"), ("caption_count", "<u4")])
CAPTION_ENTRY = np.dtype([*_EXTENT, ("image", "<u4"), ("text_hash", "<u8")])


@dataclass
class Shard:
    """A shard's entry in the manifest."""

    name: str
    images: int
    captions: int
    tar_bytes: int
    index_sha256: str


def tar_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.tar"


def index_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.index.npz"


def part_path(folder: Path, part: int) -> Path:
    """The marker file that exists once that part has written all its shards."""
    return folder / WORK_FOLDER / f"part-{part}.finished"


@dataclass
class Job:
    """The settings and the input of a sharding job. Its parts, and a second attempt, must agree on them."""

    format_version: int
    parts: int
    settings: dict[str, Any]
    input_sha256: str

    def missing_parts(self, folder: Path) -> list[int]:
        return [part for part in range(1, self.parts + 1) if not part_path(folder, part).exists()]


@dataclass
class IdenticalImages:
    """Images of the same bytes, such as a dead link's placeholder."""

    count: int
    examples: list[str]
    """Their files, or their ids where they have none."""


@dataclass
class Manifest:
    """The content of a shard set's `manifest.json`."""

    format_version: int
    corpus: str
    extractor: ExtractorInfo
    parser_version: str
    counts: dict[str, int]
    skipped: dict[str, int]
    shards: list[Shard]
    read: dict[str, int] = field(default_factory=dict)
    identical_images: int = 0
    """How many images have the same bytes as another."""
    most_identical: list[IdenticalImages] = field(default_factory=list)
    job: Job | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    """The given flags that decide what is left out: `split`, `max_damaged` and `max_identical`."""


def version_for(extractor: ExtractorInfo) -> int:
    """The oldest version that can hold this extractor's output, so that older releases read what they can."""
    return 2 if extractor.vector_width else 1


def read_job(folder: Path) -> Job | None:
    """The unfinished job in `folder`, if there is one."""
    path = folder / JOB_FILE
    return read_versioned_json(path, Job, FORMAT_VERSION) if path.exists() else None


def read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder of shards")
    if not (folder / MANIFEST_FILE).exists():
        if (job := read_job(folder)) and job.parts > 1 and (missing := job.missing_parts(folder)):
            raise InputError(
                f"{folder}: `vil-pretrain shard` has not finished {len(missing)} of its {job.parts} parts:"
                f" {first_few(missing, 64)}; run each again, as in --part {missing[0]}/{job.parts}"
            )
        raise InputError(f"{folder}: no {MANIFEST_FILE}, so `vil-pretrain shard` has not finished here")
    return read_versioned_json(folder / MANIFEST_FILE, Manifest, FORMAT_VERSION)


def encode_vector(vector: Vector) -> bytes:
    """Spell a caption's vector for its JSON. Lying there, it costs no second read and no second checksum."""
    return base64.b64encode(vector.astype("<f2").tobytes())


def caption_vectors(graphs: Iterable[Mapping[str, Any]]) -> Vector:
    """Decode the vectors of one or more stored captions, as [N, V]."""
    return np.stack([np.frombuffer(base64.b64decode(graph["vector"]), "<f2") for graph in graphs])


def text_hash(caption: str) -> int:
    """Hash a caption, regardless of its letter case, spacing and punctuation."""
    words = " ".join(re.findall(r"\w+", caption.casefold()))
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest(), "little")
