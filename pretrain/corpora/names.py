"""The one rule for finding an image by name: one path must end with the other.

Slashes, `./`, drive letters, the image suffix and the Unicode form do not matter. Letter case matters only
where it tells two files apart.
"""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import accumulate
from unicodedata import normalize

from pretrain.corpora.records import (
    clean_name,
    coco_id_in,
    image_id,
    twelve_digits_in,
    whole_number,
    without_image_suffix,
)

LARGEST_COCO_ID = 600_000

_ROOT = re.compile(r"^(?:file:/+)?(?:[a-z]:(?=/))?(?:\.\./|/)*", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The file's stem, and then its folders, the innermost first."""
    path = _ROOT.sub("", posixpath.normpath(name.replace("\\", "/")), count=1)
    return without_image_suffix(path).split("/")[::-1]


def path_key(name: str) -> str:
    """`A/b/c.jpg` as `c/b/a/`: the paths that end alike then stand together in a sorted index."""
    stem, *folders = parts_of(normalize("NFC", normalize("NFD", name).casefold()))
    return "/".join([whole_number(stem), *folders, ""])


def keys_to_search(name: str) -> tuple[list[str], str, str]:
    """The keys of the shorter paths that `name` ends with, and the range of the keys that end with it."""
    *shorter, key = accumulate(f"{part}/" for part in path_key(name).split("/")[:-1])
    return shorter, key, f"{key[:-1]}0"  # "0" follows "/"


def closest(name: str, candidates: Mapping[int, str]) -> list[int]:
    """Those that fit best among the paths which `keys_to_search` found. Several mean that it is ambiguous."""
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
    """Paths in memory, to be found by the rule."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        keys = list(map(path_key, self.names))
        self._order = sorted(range(len(keys)), key=keys.__getitem__)
        self._keys = [keys[number] for number in self._order]

    def find(self, name: str) -> list[int]:
        """The positions of the paths that `name` may mean."""
        shorter, *longer = keys_to_search(name)
        found = {
            number: self.names[number]
            for start, stop in (longer, *((key, f"{key}\0") for key in shorter))
            for number in self._order[bisect_left(self._keys, start) : bisect_left(self._keys, stop)]
        }
        return closest(name, found)


def ends_alike(one: str, other: str) -> bool:
    shorter, longer = sorted([path_key(one), path_key(other)], key=len)
    return longer.startswith(shorter)


def is_doubtful(name: str) -> bool:
    """Whether it is twelve digits with no sign of whose they are."""
    return twelve_digits_in(name) is not None and coco_id_in(name) is None


def same_image(one: str | int, other: str | int) -> bool:
    """Whether two names may be spellings of one image."""
    one, other = clean_name(one), clean_name(other)
    if one == other or ends_alike(one, other):
        return True
    numbers = {str(twelve_digits_in(name) or image_id(name)) for name in (one, other)}
    return len(numbers) == 1 and not (is_doubtful(one) and is_doubtful(other))


def is_coco_corpus(names: Iterable[str]) -> bool:
    """Whether the bare twelve-digit names of a corpus are COCO's of 2017.

    COCO's numbers are small, have gaps between them, and each occurs in one folder only.
    """
    seen: dict[int, str] = {}
    for name in filter(is_doubtful, names):
        number = twelve_digits_in(name) or 0
        if not 0 < number < LARGEST_COCO_ID or not ends_alike(seen.setdefault(number, name), name):
            return False
    return len(seen) < 2 or max(seen) > len(seen)
