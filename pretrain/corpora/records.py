"""The record that every caption reader yields, and the rules for image ids."""

import re
from dataclasses import dataclass, field

IMAGE_SUFFIXES = frozenset({".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})

_COCO_NAME = re.compile(r"(?:.*/)?(?:COCO_[a-z]+\d{4}_|(?=0))(\d{12})", re.ASCII)


@dataclass
class Record:
    """An image and its captions. Records of one id are one image, whose captions add up."""

    id: str
    file: str = ""
    """The path under the image folder; empty where the source has none."""
    captions: list[str] = field(default_factory=list)
    coco_id: int | None = None
    url: str = ""
    place: str = field(default="", compare=False)
    """The file and the line or entry that it was read from, for messages."""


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


def coco_id_at(url: str) -> int | None:
    return coco_id_in(url) if "cocodataset.org/" in url or "/COCO_" in url else None
