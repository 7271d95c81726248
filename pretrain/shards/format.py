"""What a shard set holds on disk. docs/shards.md describes it for readers in other programs."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pretrain.errors import InputError
from pretrain.files import read_versioned_json
from pretrain.regions.types import ExtractorInfo

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"

_EXTENT = [("offset", "<i8"), ("length", "<u4"), ("crc32", "<u4")]
IMAGE_ENTRY = np.dtype([*_EXTENT, ("first_caption", "<u4"), ("caption_count", "<u4")])
CAPTION_ENTRY = np.dtype([*_EXTENT, ("image", "<u4"), ("text_hash", "<u8")])


@dataclass
class Shard:
    name: str
    images: int
    captions: int
    tar_bytes: int
    index_sha256: str


def tar_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.tar"


def index_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.index.npz"


@dataclass
class Manifest:
    format_version: int
    corpus: str
    extractor: ExtractorInfo
    parser_version: str
    counts: dict[str, int]
    skipped: dict[str, int]
    shards: list[Shard]


def read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder of shards")
    if not (folder / MANIFEST_FILE).exists():
        raise InputError(f"{folder}: no {MANIFEST_FILE}, so `vil-pretrain shard` has not finished here")
    return read_versioned_json(folder / MANIFEST_FILE, Manifest, FORMAT_VERSION)


def text_hash(caption: str) -> int:
    """Equal for captions that differ only in letter case, spacing and punctuation."""
    words = " ".join(re.findall(r"\w+", caption.casefold()))
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest(), "little")
