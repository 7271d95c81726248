"""The record that every caption reader yields, and the rules for image ids."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pretrain.errors import InputError

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})

_COCO_NAME = re.compile(r"(?:.*/)?(?:COCO_[a-z]+\d{4}_|(?=0))(\d{12})", re.ASCII)


@dataclass
class Record:
    """An image and its captions."""

    id: str
    file: str = ""
    """The path under the image folder; empty where the source has none."""
    captions: list[str] = field(default_factory=list)
    coco_id: int | None = None


def without_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else name


def coco_id_in(name: str) -> int | None:
    """The number in a COCO file name of 2014 or 2017."""
    match = _COCO_NAME.fullmatch(without_image_suffix(name))
    return int(match[1]) if match else None


def image_id(name: str | int) -> str:
    """One spelling per image: `391895` and `COCO_val2014_000000391895.jpg` give the same id."""
    coco_id = coco_id_in(str(name))
    return without_image_suffix(str(name)) if coco_id is None else str(coco_id)


def records_of_folder(folder: Path) -> list[Record]:
    """A record without captions for each image under `folder`, at any depth."""
    records: dict[str, Record] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if path.suffix.lower() not in IMAGE_SUFFIXES or any(part.startswith(".") for part in relative.parts):
            continue
        file = relative.as_posix()
        record = Record(image_id(file), file, coco_id=coco_id_in(file))
        first = records.setdefault(record.id, record)
        if first is not record:
            raise InputError(f"{folder}: {first.file} and {file} would both get the image id {record.id}")
    return list(records.values())
