"""The one rule for splits: how one is known from a column, a file's name or a folder, and which are used.

A split is a name in lower case. It is empty where nothing names one.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path, PurePath
from typing import TypeVar
from unicodedata import normalize

from pretrain.common.errors import InputError, first_few
from pretrain.corpora.records import is_absolute

log = logging.getLogger(__name__)

T = TypeVar("T")

ALL = "all"
BLANK = "(blank)"
"""The split of a row whose cell for it is empty. It may be anything, so it does not count as training."""

_SYNONYMS = (("train", "training"), ("val", "valid", "validation", "dev"), ("test", "testing"))
_TRAINING = {*_SYNONYMS[0], "trainval", "restval"}
_HELD_OUT = {*_SYNONYMS[1], *_SYNONYMS[2], "eval", "evaluation", "minival", "testdev", "holdout", "heldout"}
_SPLIT_WORDS = _TRAINING | _HELD_OUT
# As in RefCOCO's own tools, `test` takes them all, and `testA` also takes `testAB`.
_REFCOCO_TEST = re.compile("test[a-c]*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# `train_images` is a split, and `test_tubes` is not.
_FILLERS = {"a", "b", "data", "image", "images", "img", "imgs", "photos", "set", "split"}
# Karpathy's splits, VQA and the in-domain recipes all train on most of it; `data.exclude` names the rest.
_COCO_VAL_2014 = re.compile("val2014", re.IGNORECASE)
# A user may be called Dev or Val, and files may lie in /dev/shm.
_SYSTEM_FOLDER = re.compile(r"^(?:\w:)?/(?:(?:home|Users)/[^/]+|dev)(?=/|$)")


@lru_cache(1024)
def split_name(text: str) -> str:
    """A split as a user typed it, in its plain spelling."""
    return normalize("NFKC", text).casefold().strip().strip(".'\"")


@lru_cache(1024)
def split_of_cell(column: str, cell: str) -> str:
    """The split in a cell. A column such as `subset` may hold other things, so only usual names count."""
    split = split_name(cell)
    if "split" in column.lower():
        return split or BLANK
    return split if _split_named(split) or _REFCOCO_TEST.fullmatch(split) else ""


def _words(name: str) -> list[str]:
    return [re.sub(r"(?<=...)set$", "", word.lower()) for word in _WORD.findall(name)]


def _split_among(words: Iterable[str]) -> str:
    """The last word that names a held-out split, or else the last that names a training split."""
    named = [word for word in words if word in _SPLIT_WORDS]
    return ([word for word in named if word in _HELD_OUT] or named or [""])[-1]


def _split_named(name: str) -> str:
    """The split that a name stands for, if it says nothing else: `test-dev`, `val2017`, `train_images`."""
    words = set(_words(name)) - _FILLERS
    return _split_among(sorted(words)) if words <= _SPLIT_WORDS else ""


@lru_cache(1024)
def is_training(split: str) -> bool:
    """Whether a split is meant for training: `train`, `restval`, `train2014`, `train_balanced`..."""
    return _split_among(_words(split)) in _TRAINING


@lru_cache(4096)
def split_of_folder(folder: str) -> str:
    """The split of the images in a folder, from the outermost part of its path that is a split's name."""
    return next(filter(None, map(_split_named, _COCO_VAL_2014.sub("", folder).split("/"))), "")


def split_of_image(name: str) -> str:
    """The split of an image by the folders in its name. Those of an absolute path only next to the image."""
    folder = _SYSTEM_FOLDER.sub("", name.replace("\\", "/").rpartition("/")[0])
    return split_of_folder("/".join(folder.split("/")[-2:]) if is_absolute(name) else folder)


def splits_of_files(paths: Sequence[Path]) -> list[str]:
    """The split of each data file, from a word in its name or in a folder that not all of them share.

    Unless the folders name several splits, one must end with the word: `cc_val` does, and `test_tubes` not.
    """
    absolute = [Path("/", _SYSTEM_FOLDER.sub("", str(path.absolute()))) for path in paths]
    root = os.path.commonpath([path.parent for path in absolute]) if paths else ""
    parts = [PurePath(_COCO_VAL_2014.sub("", os.path.relpath(path, root))).parts for path in absolute]
    folders = {folder: _words(folder) for each in parts for folder in each[:-1]}
    if len(_SPLIT_WORDS.intersection(chain(*folders.values()))) < 2:
        folders = {name: own if _split_named(name) else own[-1:] for name, own in folders.items()}
    words = [[*chain(*map(folders.__getitem__, each[:-1])), *_words("".join(each[-1:]))] for each in parts]
    # A word that all have, as in `eval_data-train` and `eval_data-test`, tells none from another.
    shared = set.intersection(*map(set, words)) if words else set()
    own = [_split_among(word for word in each if word not in shared) for each in words]
    return own if any(own) else list(map(_split_among, words))


def choose_splits(
    present: Collection[str], wanted: Collection[str], source: object, flag: str = "--split"
) -> set[str]:
    """The splits to use, among those that `source` has.

    By default a single split is used whole, and of several those for training. `wanted` names others, or
    `all`; `val` also finds `validation`. `flag` is how the user names them, for the refusal.
    """
    present, wanted = set(present), set(map(split_name, wanted))
    if ALL in wanted or not present or (not wanted and len(present) == 1):
        return present
    if present <= {"", BLANK} and wanted:
        raise InputError(f"{source}: no column, file name or folder names a split; leave out {flag}")
    listed = f"{source}: its splits are {first_few(sorted(present - {''}), 10)}"
    advice = f"choose with {flag}, which also takes `{ALL}`"
    if not wanted:
        if chosen := {split for split in present if not split or is_training(split)}:
            return chosen
        raise InputError(f"{listed}, and none is for training; {advice}")
    chosen = set()
    for name in sorted(wanted):
        if not (matches := _splits_named(name, present)):
            raise InputError(f"{listed}, not {name}; {advice}")
        chosen |= matches
    return chosen


def _splits_named(name: str, present: set[str]) -> set[str]:
    matches = present & {name}
    if _REFCOCO_TEST.fullmatch(name):
        matches = {split for split in present if _REFCOCO_TEST.fullmatch(split) and name[4:] in split[4:]}
    return matches or present.intersection(next((words for words in _SYNONYMS if name in words), ()))


def select_splits(
    items: Iterable[T],
    split_of: Callable[[T], str],
    wanted: Collection[str],
    source: object,
    flag: str = "--split",
) -> list[T]:
    """The items in the splits that `choose_splits` picks. The others are counted in the log."""
    items = list(items)
    chosen = choose_and_log_splits(Counter(map(split_of, items)), wanted, source, flag)
    return [item for item in items if split_of(item) in chosen]


def choose_and_log_splits(
    counts: Counter[str], wanted: Collection[str], source: object, flag: str = "--split"
) -> set[str]:
    """Apply `choose_splits`, and log how many entries its default leaves out."""
    chosen = choose_splits(counts, wanted, source, flag)
    others = [f"{count:,} of {split}" for split, count in sorted(counts.items()) if split not in chosen]
    if others and not wanted:
        log.info("%s: left out %s; %s chooses other splits", source, first_few(others, 10), flag)
    return chosen


def is_surely_chosen(split: str, wanted: Collection[str]) -> bool:
    """Whether `choose_splits` picks this split whatever others there are, so that a stream need not wait."""
    return not {ALL, split}.isdisjoint(map(split_name, wanted)) if wanted else not split or is_training(split)


def held_out_splits(present: Collection[str]) -> set[str]:
    """The splits that a list of images keeps out of training: those not for training, or else all."""
    return {split for split in present if not is_training(split)} or set(present)
