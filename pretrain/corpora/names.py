"""The one rule for finding an image by name: one path must end with the other, or both spell one number.

Slashes, `./`, drive letters, the image suffix and the Unicode form do not matter. Letter case matters only
where it tells two files apart.
"""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, Protocol
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from pretrain.corpora.records import (
    IMAGE_SUFFIXES,
    Record,
    clean_name,
    coco_id_in,
    image_id,
    twelve_digits_in,
    whole_number,
    without_image_suffix,
)

LARGEST_COCO_ID = 600_000

_ANY_ROOT = r"(?:file:/+)?(?:[a-z]:(?=/))?(?:\.\./|/)*"
_ROOT = re.compile(f"^{_ANY_ROOT}", re.IGNORECASE)
_SUFFIXES = re.compile(rf"\.(?:{'|'.join(suffix[1:] for suffix in sorted(IMAGE_SUFFIXES))})\n")
_BARE_ID = re.compile(r"0|[1-9]\d{0,11}", re.ASCII)
_HASH_BASE = 0x9E3779B97F4A7C15
_LONGEST_COUNTER = 9  # digits; Flickr's ids have more


def parts_of(name: str) -> list[str]:
    """The file's stem, and then its folders, the innermost first."""
    path = _ROOT.sub("", posixpath.normpath(name.replace("\\", "/")), count=1)
    return without_image_suffix(path).split("/")[::-1]


def path_key(name: str) -> str:
    """Spell `A/b/c.jpg` as `c/b/a/`, so that the paths which end alike stand together in a sorted index."""
    stem, *folders = parts_of(normalize("NFC", normalize("NFD", name).casefold()))
    return "/".join([whole_number(stem), *folders, ""])


def keys_to_search(name: str) -> tuple[list[str], str, str]:
    """The keys of the shorter paths that `name` ends with, and the range of the keys that end with it."""
    *shorter, key = accumulate(f"{part}/" for part in path_key(name).split("/")[:-1])
    return shorter, key, f"{key[:-1]}0"  # "0" follows "/"


def closest(name: str, candidates: Mapping[int, str]) -> list[int]:
    """Choose the best of the paths that `keys_to_search` found. Several mean that `name` is ambiguous."""
    if len(candidates) < 2:
        return list(candidates)
    own, suffix = parts_of(name), name.removeprefix(without_image_suffix(name))

    def distance(other: str) -> tuple[bool, int, bool, bool]:
        theirs = parts_of(other)
        differing = [pair for pair in zip(own, theirs, strict=False) if pair[0] != pair[1]]
        is_respelt = any(normalize("NFC", one) != normalize("NFC", two) for one, two in differing)
        # The path itself, then any in a subfolder, then the longest of the shorter ones.
        depth = 1 if len(theirs) > len(own) else 2 * (len(own) - len(theirs))
        return is_respelt, depth, not other.lower().endswith(suffix.lower()), not other.endswith(suffix)

    distances = {number: distance(other) for number, other in candidates.items()}
    least = min(distances.values())
    return sorted(number for number in distances if distances[number] == least)


class NameIndex:
    """An index of paths in memory, which finds those that end like a name."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        keys = list(map(path_key, self.names))
        self._order = sorted(range(len(keys)), key=keys.__getitem__)
        self._keys = [keys[number] for number in self._order]

    def find(self, name: str) -> list[int]:
        """The positions of the paths that `name` may mean."""
        shorter, *longer = keys_to_search(name)
        candidates = {
            number: self.names[number]
            for start, stop in (longer, *((key, f"{key}\0") for key in shorter))
            for number in self._order[bisect_left(self._keys, start) : bisect_left(self._keys, stop)]
        }
        return closest(name, candidates)


class PathEndings(NamedTuple):
    """Hashes of every ending of some paths, such as `a/b/c`, `b/c` and `c`, for the rule at a large scale.

    Two paths end alike if the whole of one is among the endings of the other.
    """

    hashes: NDArray[np.uint64]
    rows: NDArray[np.int64]
    """The path that each belongs to."""
    is_whole: NDArray[np.bool_]
    is_counter: NDArray[np.bool_]
    """Whether that path's stem is a running number, which another corpus may give to another image."""


def path_endings(paths: Sequence[str]) -> PathEndings:
    """Hash a few thousand paths, spelt as by `path_key`, without any Python work for each."""
    text = "\0".join(["", *paths, ""]).replace("\n", " ").replace("\0", "\n").replace("\\", "/")
    text = text.lower() if text.isascii() else normalize("NFC", normalize("NFD", text).casefold())
    if "./" in text or "//" in text or "/\n" in text or "/.\n" in text:
        text = "\n".join(line and posixpath.normpath(line) for line in text.split("\n"))
    if "\n/" in text or ":/" in text or "\n../" in text:
        text = re.sub(f"\n{_ANY_ROOT}", "\n", text)
    text = _SUFFIXES.sub("\n", text)
    if ".0" in text:
        text = re.sub(r"(?<=[\n/])([0-9]+)\.0+(?=\n)", r"\1", text)
    return _endings_of_lines(text)


@lru_cache(maxsize=1)  # images' ids are often just their paths
def _endings_of_lines(text: str) -> PathEndings:
    """Hash each line's endings. One running sum of a polynomial hash gives that of every substring."""
    codes = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    is_separator = (codes == ord("\n")) | (codes == ord("/"))
    separators = np.flatnonzero(is_separator)
    is_line_end = codes[separators] == ord("\n")
    starts, rows, is_whole = separators[:-1] + 1, np.cumsum(is_line_end[:-1]) - 1, is_line_end[:-1]
    ends, is_stem = separators[is_line_end][1:], is_line_end[1:]
    powers, inverses = _powers(len(codes).bit_length())
    sums = np.cumsum(codes * powers[: len(codes)])
    hashes = (sums[ends - 1][rows] - sums[starts - 1]) * inverses[starts]

    has_letters = np.logical_or.reduceat((codes - ord("0") > 9) & ~is_separator, starts)[is_stem]
    is_short = (ends - starts[is_stem] <= _LONGEST_COUNTER) | (codes[starts[is_stem]] == ord("0"))
    return PathEndings(hashes, rows, is_whole, (is_short & ~has_letters)[rows])


@lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[NDArray[np.uint64], ...]:
    bases = _HASH_BASE, pow(_HASH_BASE, -1, 2**64)
    return tuple(np.cumprod(np.full(2**bits, base, np.uint64), dtype=np.uint64) for base in bases)


def ends_alike(one: str, other: str) -> bool:
    shorter, longer = sorted([path_key(one), path_key(other)], key=len)
    return longer.startswith(shorter)


def is_bare_twelve_digits(name: str) -> bool:
    """Whether a name is twelve digits, like COCO's, with no sign that they are COCO's."""
    return twelve_digits_in(name) is not None and coco_id_in(name) is None


def number_in(name: str) -> int | None:
    """The number that a name spells: a bare id, or twelve digits like COCO's."""
    return int(name) if _BARE_ID.fullmatch(name) else twelve_digits_in(name)


def same_number(one: str, other: str) -> bool:
    """Whether two names spell one number, as `42`, `COCO_val2014_000000000042` and `000000000042` do.

    Two names of the last kind never do: bar codes and frame numbers recur in other folders.
    """
    are_both_bare = is_bare_twelve_digits(one) and is_bare_twelve_digits(other)
    return number_in(one) == number_in(other) is not None and not are_both_bare


def same_image(one: str | int, other: str | int) -> bool:
    """Whether two names may be spellings of one image."""
    one, other = clean_name(one), clean_name(other)
    return one == other or ends_alike(one, other) or same_number(*map(without_image_suffix, (one, other)))


class ImageIndex(Protocol):
    """A store of images' names. Both methods give the names that they find, by their rows."""

    def named(self, name: str) -> dict[int, str]:
        """Find the `closest` of the paths that end like `name`."""

    def numbered(self, digits: int | None) -> dict[int, str]:
        """Find the names that have this number in twelve digits."""


def find_image(record: Record, index: ImageIndex, *, bare_ids: bool) -> list[int]:
    """Find the rows that may be a record's image. With `bare_ids`, a row may also be named by an id alone."""

    def with_id(identifier: str) -> dict[int, str]:
        return {row: name for row, name in index.named(identifier).items() if image_id(name) == identifier}

    number = number_in(record.name)
    # Ids are scoped to their corpus, so a number is taken for COCO's only if no path names the image.
    found = index.named(record.name) or {
        row: name
        for row, name in index.numbered(record.coco_id or number).items()
        if record.coco_id or same_number(record.name, name)
    }
    if bare_ids and not found and number is not None:
        found = with_id(str(number))
    if bare_ids and record.id not in (str(number), image_id(record.name)):
        found |= with_id(record.id)
    return sorted(found)


def is_coco_corpus(names: Iterable[str]) -> bool:
    """Whether the bare twelve-digit names of a corpus are COCO's of 2017.

    COCO's numbers are small, have gaps between them, and each occurs in one folder only.
    """
    seen: dict[int, str] = {}
    for name in filter(is_bare_twelve_digits, names):
        number = twelve_digits_in(name) or 0
        if not 0 < number < LARGEST_COCO_ID or not ends_alike(seen.setdefault(number, name), name):
            return False
    return len(seen) < 2 or max(seen) > len(seen)
