"""The record that every caption reader yields, the rules for image ids, and the counts of what was read."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from pretrain.common.errors import InputError, first_few

log = logging.getLogger(__name__)

# Left out of an image's id. A file with another suffix is an image if its content says so.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
MAX_DAMAGED_SHARE = 0.05
MAX_DEAD_LINKS_SHARE = 0.5
# A share says little about a handful of files.
ALWAYS_TOLERATED = 3

_TWELVE_DIGITS = re.compile(r"(?:.*/)?(?:COCO_[a-z]+\d{4}_)?(\d{12})", re.ASCII | re.IGNORECASE)
# COCO's prefix of 2014, a folder named after it, or one of its own folders.
_NAMES_COCO = re.compile(
    r"(?<![a-z])(?:ms)?coco(?![a-z])|(?:train|val|test|unlabeled)201[457]/", re.IGNORECASE
)
_SECRETS = re.compile(r"(?<=://)[^/?#]*@|(?:[?#]|;\w+=).*", re.DOTALL)
_ABSOLUTE = re.compile(r"(?:~|file:|[a-z]:)?[/\\]", re.IGNORECASE)
_HASHED = re.compile("#sha256=[0-9a-f]{16}")
_SAVED_AS_FLOAT = re.compile(r"(\d+)\.0+", re.ASCII)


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
    digest: int = field(default=0, compare=False)
    """The hash of the image's bytes, for a record of shards; 0 if they are unknown."""
    split: str = field(default="", compare=False)
    """The split that its column, its file's name or its folder names; empty if none does."""
    neighbour: str = field(default="", compare=False)
    """The file that it would name if rows were numbered from 1 instead of 0, or the reverse."""

    @property
    def name(self) -> str:
        """The name that a user knows the image by."""
        return self.file or self.id

    @classmethod
    def named(cls, name: str, captions: list[str], place: str, identifier: str = "") -> Self:
        """The record of a file whose name is as a user spelt it."""
        name, identifier = without_secrets(name), without_secrets(identifier)
        return cls(image_id(identifier or name), clean_name(name), captions, coco_id_in(name), place=place)


def without_secrets(url: str) -> str:
    """A URL without its login and query, but with a hash of the whole to join by. Other text is unchanged."""
    if "://" not in url or (public := _SECRETS.sub("", url)) == url or _HASHED.fullmatch(url, len(public)):
        return url
    return f"{public}#sha256={hashlib.sha256(url.encode(errors='replace')).hexdigest()[:16]}"


def without_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else name


def is_absolute(name: str) -> bool:
    """Whether a name is a whole path on some machine, Windows included."""
    return bool(_ABSOLUTE.match(name))


def whole_number(text: str) -> str:
    """Undo the `7.0` that pandas or a spreadsheet makes of `7`."""
    return match[1] if (match := _SAVED_AS_FLOAT.fullmatch(text)) else text


def clean_name(name: str | int) -> str:
    """The name with forward slashes, and without `./`, or the `.0` of a number."""
    return whole_number(str(name).replace("\\", "/").removeprefix("./"))


def twelve_digits_in(name: str) -> int | None:
    """The number in a name like COCO's. Bar codes and frame numbers look the same: see `coco_id_in`."""
    match = _TWELVE_DIGITS.fullmatch(without_image_suffix(name.replace("\\", "/")))
    return int(match[1]) if match else None


def coco_id_in(name: str) -> int | None:
    """The number in a name that shows itself to be COCO's, by its prefix or by a folder."""
    number = twelve_digits_in(name)
    return number if number is not None and _NAMES_COCO.search(name.replace("\\", "/")) else None


def image_id(name: str | int) -> str:
    """A name without its suffix. `391895` and `COCO_val2014_000000391895.jpg` give the same id."""
    coco_id = coco_id_in(name := clean_name(name))
    return without_image_suffix(name) if coco_id is None else str(coco_id)


def coco_id_at(url: str) -> int | None:
    return twelve_digits_in(url) if "cocodataset.org/" in url or "/COCO_" in url else None


@dataclass
class ReadStats:
    """Counts of what was read and what was skipped, by cause."""

    max_damaged: float = MAX_DAMAGED_SHARE
    read: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    suffixes: set[str] = field(default_factory=set)
    """The suffixes of the source's files, to show when no image or caption is found among them."""

    def skip(self, cause: str, message: object) -> None:
        log.warning("skipped %s", message)
        self.skipped[cause] += 1

    def check_damage(self, source: object, cause: str, total: int, examples: Sequence[str] = ()) -> None:
        """Refuse the input if too many of its `total` entries were skipped for this cause."""
        if excess := too_many(self.skipped[cause], total, self.max_damaged):
            listed = f" ({first_few(examples)})" if examples else ""
            raise InputError(
                f"{source}: {self.skipped[cause]:,} {cause.replace('_', ' ')} {excess}{listed};"
                " mend them, or allow a larger share with --max_damaged"
            )

    def of_downloads(self) -> "ReadStats":
        """The same counts under the limit for a list of URLs, in which dead links are normal."""
        return replace(self, max_damaged=self.max_damaged and max(self.max_damaged, MAX_DEAD_LINKS_SHARE))


def too_many(count: int, total: int, share: float) -> str:
    """Word the excess if `count` is over this share of the total, and over a handful. Otherwise empty."""
    tolerated = share and max(share * total, min(ALWAYS_TOLERATED, (total + 1) // 2))
    return f"among {total:,} are more than {100 * share:g}%" if count > tolerated else ""
