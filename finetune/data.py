"""Examples about images: finding their images in the shards, and splitting them without a leak."""

import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from finetune.tasks import ExamplesData, QuestionsData
from pretrain.common.errors import InputError, first_few
from pretrain.common.migrations import is_legacy_run
from pretrain.common.rng import Indices, hold_out
from pretrain.corpora.splits import ALL, choose_splits, select_splits, split_of_image, splits_of_files
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

log = logging.getLogger(__name__)


@dataclass(slots=True, kw_only=True)
class Example:
    """A text about an image, as a file gives it. A task adds the label in a subclass."""

    image: int | str
    text: str
    split: str = ""
    place: str = ""
    """The file and the line, for messages."""
    label_error: str = ""
    """Why it has no label. That is an error only in a split that is trained on or scored."""

    def repeat_keys(self) -> list[Hashable]:
        """List keys for its content. Two examples about one image repeat each other if they share a key."""
        return [" ".join(re.findall(r"\w+", unicodedata.normalize("NFKC", self.text).casefold()))]


E = TypeVar("E", bound=Example)
ExampleFiles = Sequence[tuple[Path, list[E]]]


@dataclass
class Examples(Generic[E]):
    """Examples, each with the number of its image among those of `resolver`."""

    items: list[E]
    images: Indices
    resolver: ImageResolver
    labelled: bool = True
    """False for `predict`, which must not use any labels that the file has."""

    def __len__(self) -> int:
        return len(self.items)

    def __add__(self, other: Self) -> Self:
        return replace(self, items=self.items + other.items, images=np.append(self.images, other.images))

    @property
    def texts(self) -> list[str]:
        return [item.text for item in self.items]

    @cached_property
    def originals(self) -> Indices:
        """A number for each example's image, which it shares with its copies among these examples."""
        return self.resolver.originals(self.images)

    def are_about(self, images: Indices) -> NDArray[np.bool_]:
        """Mark the examples whose image is one of `images`, or a copy of one."""
        return np.isin(self.images, self.resolver.copies_of(images))

    def where(self, mask: ArrayLike) -> Self:
        rows = np.flatnonzero(mask)
        return replace(self, items=[self.items[row] for row in rows.tolist()], images=self.images[rows])


class Splits(NamedTuple, Generic[E]):
    """A run's examples, and the images of `data.exclude`."""

    training: Examples[E]
    validation: Examples[E]
    excluded_images: Indices


def require_labels(items: list[E]) -> list[E]:
    if error := next((item.label_error for item in items if item.label_error), None):
        raise InputError(error)
    return items


def in_split(items: list[E], split: str | None, source: object, flag: str = "--split") -> list[E]:
    """Select the examples to score. Where a file has several splits, the user must name one."""
    if split and is_legacy_run():  # it knew a split by its exact name only
        return [item for item in items if split == ALL or item.split in ("", split.lower())]
    if split and split != ALL:
        _name_splits([(Path(str(source)), items)])
    if not split and len(present := {item.split for item in items}) > 1:
        listed = first_few(sorted(present), 10)
        raise InputError(f"{source}: its splits are {listed}; choose with {flag}, which also takes `{ALL}`")
    return select_splits(items, lambda item: item.split, [split or ALL], source, flag)


def _name_splits(files: ExampleFiles[E]) -> None:
    """Give each example without a split that of its file's name, or else of its image's folder."""
    for (_, items), split in zip(files, splits_of_files([path for path, _ in files]), strict=True):
        for item in items:
            item.split = item.split or split or split_of_image(str(item.image))


def find_examples(
    items: list[E], shards: Any, source: Path, split: str | None, labelled: bool
) -> Examples[E]:
    """Find the images of a command's examples. Without labels, all splits are taken by default."""
    chosen = in_split(items, split or (None if labelled else ALL), source)
    return _with_images(chosen, ImageResolver(shards), source, labelled)


def split_examples(
    data: ExamplesData, shards: Shards, files: ExampleFiles[E], validation_files: ExampleFiles[E] = ()
) -> Splits[E]:
    """Divide a run's examples between training and validation.

    Training loses the images of `data.exclude` and `data.hold_out` with their copies, and each example that
    is also in validation or in an unused split. Other texts about such an image stay, as VQA-CP needs.
    """
    if validation_files and data.hold_out:
        raise InputError(f"{validation_files[0][0]}: give a file to validate on or data.hold_out, not both")
    if is_legacy_run() and isinstance(data, QuestionsData):  # it knew no splits
        data = replace(data, split=ALL, validation_split=None)
    resolver, source = ImageResolver(shards), first_few([path for path, _ in files])
    training = validation = unused = Examples[E]([], np.empty(0, np.int64), resolver)
    training_splits = _training_splits(files, data, source)
    for path, items in files:
        chosen = [item for item in items if item.split in training_splits]
        training += _with_images(chosen, resolver, path)
        unused += (others := _other_splits(items, chosen, resolver))
        if not (validation_files or data.hold_out) and _has_validation_split(others, data):
            chosen = in_split(items, data.validation_split, path, "data.validation_split")
            validation += _with_images(chosen, resolver, path)
    for path, items in validation_files:
        is_whole = len({item.split for item in items}) == 1 or (is_legacy_run() and not data.validation_split)
        chosen = in_split(items, ALL if is_whole else data.validation_split, path, "data.validation_split")
        validation += _with_images(chosen, resolver, path)
        unused += _other_splits(items, chosen, resolver)
    is_named = data.validation_split not in (None, ExamplesData.validation_split)
    if is_named and not (validation or data.hold_out):
        raise InputError(f"{source}: has no split {data.validation_split} to validate on, in {shards}")

    excluded = data.excluded(resolver)
    training = _drop(training, np.isin(training.images, excluded), "are about images of data.exclude")
    if data.hold_out:
        images = training.images if is_legacy_run() else training.originals
        distinct = np.unique(images)
        is_held = np.isin(images, distinct[hold_out(distinct, data.hold_out)[1]])
        validation, training = training.where(is_held), _drop(training, is_held, "are held out")
    if not (is_legacy_run() or data.allow_overlap):
        is_repeat = _repeats(training, validation + unused)
        training = _drop(training, is_repeat, "repeat an example of validation or of an unused split")
    if not training:
        raise InputError(f"{source}: no example is left to train on: each is excluded or evaluated on")
    if seen := len(np.unique(validation.images[validation.are_about(training.images)])):
        total = len(np.unique(validation.images))
        log.warning(f"{seen:,} of the {total:,} validation images are also seen in training")
    return Splits(training, validation, excluded)


def _with_images(items: list[E], resolver: ImageResolver, source: Path, labelled: bool = True) -> Examples[E]:
    if labelled:
        require_labels(items)
    places = [item.place for item in items] if all(item.place for item in items) else []
    return Examples(items, resolver.find([item.image for item in items], source, places), resolver, labelled)


def _training_splits(files: ExampleFiles[E], data: ExamplesData, source: str) -> set[str]:
    """Choose among the splits of all the files together, as each may hold just one."""
    items = [item for _, own in files for item in own]
    if is_legacy_run():
        return {item.split for item in in_split(items, data.split, source)}
    _name_splits(files)
    wanted = [data.split] if data.split != ExamplesData.split else []
    return set(select_splits((item.split for item in items), str, wanted, source, "data.split"))


def _other_splits(items: list[E], chosen: list[E], resolver: ImageResolver) -> Examples[E]:
    """The examples outside the splits of `chosen`, as far as the shards hold their images."""
    taken = {item.split for item in chosen}
    others = [item for item in items if item.split not in taken]
    numbers = resolver.lookup.find_all([item.image for item in others]) if others else []
    images = np.array([-1 if number is None else number for number in numbers], np.int64)
    return Examples(others, images, resolver).where(images >= 0)


def _has_validation_split(examples: Examples[E], data: ExamplesData) -> bool:
    if (split := data.validation_split) and (present := {item.split for item in examples.items}):
        with suppress(InputError):
            return split.lower() in present if is_legacy_run() else bool(choose_splits(present, [split], ""))
    return False


def _repeats(examples: Examples[E], others: Examples[E]) -> ArrayLike:
    """Mark the examples that ask of an image what one of `others` does, however they are spelt."""
    both, marks = examples + others, examples.are_about(others.images)

    def keys(row: int) -> list[tuple[int, Hashable]]:
        return [(both.originals.item(row), key) for key in both.items[row].repeat_keys()]

    if marks.any():
        held = {key for row in range(len(examples), len(both)) for key in keys(row)}
        marks[marks] = [not held.isdisjoint(keys(row)) for row in np.flatnonzero(marks).tolist()]
    return marks


def _drop(training: Examples[E], mask: ArrayLike, reason: str) -> Examples[E]:
    if not (count := np.count_nonzero(mask)):
        return training
    log.info(f"leaving out {count:,} of {len(training):,} training examples that {reason}")
    return training.where(np.logical_not(mask))


def fingerprint(*columns: object) -> str:
    """Hash JSON values, for `Task.fingerprints`."""
    return hashlib.sha256(json.dumps(columns).encode()).hexdigest()
