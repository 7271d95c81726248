"""Keeping evaluation images out of training, under whatever names the shards have for them."""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pretrain.common.errors import first_few
from pretrain.common.migrations import is_legacy_run, refuse
from pretrain.common.rng import Indices
from pretrain.corpora.lists import read_image_list
from pretrain.corpora.names import NameIndex, is_coco_corpus, parts_of, path_endings
from pretrain.corpora.records import clean_name, coco_id_in, twelve_digits_in
from pretrain.corpora.rows import TableOptions
from pretrain.shards.catalog import indexes_of
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import BLOCK_IMAGES, ImageResolver, ImageSet, KeySet, matching_keys, name_keys
from pretrain.shards.storage.reading import Extent, ExtentReader

log = logging.getLogger(__name__)

_PLAIN_NUMBER = re.compile(r"0|[1-9]\d{0,17}", re.ASCII)
_LARGEST_GENOME_ID = 2_500_000


class _ImageList:
    """The images of one file: numbers, which COCO's file names count as, and paths."""

    def __init__(self, file: Path, options: TableOptions | None) -> None:
        self.file, self.names = file, set(map(clean_name, read_image_list(file, options)))
        self.paths = {name for name in self.names if not (_PLAIN_NUMBER.fullmatch(name) or coco_id_in(name))}
        self.numbers = {name: twelve_digits_in(name) or int(name) for name in self.names - self.paths}
        if is_coco_corpus(self.paths):
            self.numbers |= {name: number for name in self.paths if (number := twelve_digits_in(name))}
        self.values = set(self.numbers.values())
        self.bare = {number for name, number in self.numbers.items() if name == str(number)}


class _Candidate(NamedTuple):
    """An image that a list may name."""

    image: int
    names: set[str]
    numbers: set[int]
    """Those that it goes by in its own corpus."""
    coco_id: int


@dataclass
class _SetCandidates:
    """The images of one shard set that the lists may name, and what kind of numbers that set has."""

    about: ImageSet
    is_numbered_like_genome: bool
    has_coco_ids: bool = False
    candidates: list[_Candidate] = field(default_factory=list)


def excluded_images(
    images: Shards | ImageResolver,
    files: Sequence[Path],
    options: TableOptions | None = None,
    *,
    allow_overlap: bool = False,
) -> Indices:
    """The sorted numbers of the images that `files` name, and of their copies. A folder is a set of shards.

    A list is refused if it matches nothing or its numbers are in doubt, unless `allow_overlap`. One that
    matches in part is usual and safe: Visual Genome has only some of the images of any list of COCO's.
    """
    resolver = images if isinstance(images, ImageResolver) else ImageResolver(images)
    lists = [_ImageList(file, options) for file in files if not file.is_dir()]
    sets, named = _read_sets(resolver, lists) if lists else [], set[int]()
    for listed in lists:
        found, doubt = _match(listed, sets, resolver)
        named |= found
        if doubt and allow_overlap:
            log.warning(f"{listed.file}: {doubt}")
        elif doubt:
            refuse(f"{listed.file}: {doubt}, or pass --data.allow_overlap true to train all the same")
    excluded = _with_coco_copies(resolver, named) if is_legacy_run() else resolver.copies_of(sorted(named))
    for folder in filter(Path.is_dir, files):
        excluded = np.union1d(excluded, shared_images(resolver, Shards([folder])))
    if files:
        log_dropped(resolver, excluded, "data.exclude")
    return excluded


def shared_images(resolver: ImageResolver, other: Shards) -> Indices:
    """The sorted numbers of the images of `resolver` that `other` has too."""
    return resolver.copies_of(np.arange(other.image_count), ImageResolver(other))


def log_dropped(resolver: ImageResolver, dropped: Indices, key: str) -> None:
    """Say how many images of each shard set the setting `key` keeps out of training."""
    counts = np.bincount(resolver.sets_of(dropped), minlength=len(resolver.sets))
    for image_set, count in zip(resolver.sets, counts, strict=True):
        log.info(f"{image_set.name}: {key} drops {count:,} of {image_set.size:,} images")


def exclusion_fingerprints(excluded: Indices, key: str = "data.exclude") -> dict[str, str]:
    """A hash of the dropped images. Lists may move or be rewritten on a resume, if they drop the same."""
    return {key: hashlib.sha256(excluded.astype("<i8").tobytes()).hexdigest()} if len(excluded) else {}


def _match(listed: _ImageList, sets: list[_SetCandidates], resolver: ImageResolver) -> tuple[set[int], str]:
    """The images that a list names, and any reason to fear that it misses some.

    Ids are scoped to their corpus, and Visual Genome's collide with COCO's. So a number is a COCO id in any
    set that has some, and an image's own id elsewhere. A name that may mean several images drops them all.
    """
    by_coco_id = [each for own in sets for each in own.candidates if each.coco_id in listed.values]
    coco_ids = {each.coco_id for each in by_coco_id}
    images, numbers, paths, doubt = {each.image for each in by_coco_id}, set(coco_ids), set[str](), ""
    for own in sets:
        for path, image in _named_by_paths(listed.paths, own.candidates):
            images.add(image)
            paths.add(path)
        numbered = {each.image: common for each in own.candidates if (common := each.numbers & listed.values)}
        hits = set[int]().union(*numbered.values())
        doubt = doubt or _doubt_about_numbers(listed, own, hits, by_coco_id)
        if hits and not own.has_coco_ids and (hits == listed.values or not _was_downloaded(own.about)):
            images.update(numbered)
            numbers |= hits
            log.info(f"{own.about.name}: has no COCO ids, so {listed.file} is taken to list its own ids")

    unmatched = sorted(name for name in listed.names - paths if listed.numbers.get(name) not in numbers)
    lack = f"{len(unmatched):,} of its {len(listed.names):,} names match no image in {resolver}"
    if not images:
        advice = "name images by their files or COCO ids, or leave the list out if the shards lack them"
        doubt = doubt or f"{lack}, so it excludes nothing: {first_few(unmatched)}; {advice}"
    elif unmatched:
        log.warning(f"{listed.file}: {lack}: {first_few(unmatched)}")
    return images, doubt


def _named_by_paths(paths: set[str], candidates: Sequence[_Candidate]) -> list[tuple[str, int]]:
    """Pair each path with every image that it may mean."""
    owners = [(each.image, name) for each in candidates for name in each.names] if paths else []
    index = NameIndex(name for _, name in owners)
    return [(path, owners[row][0]) for path in paths for row in index.find(path)]


def _doubt_about_numbers(
    listed: _ImageList, own: _SetCandidates, hits: set[int], by_coco_id: Sequence[_Candidate]
) -> str:
    """Say why a list's numbers may not mean this set's images, if there is a reason.

    `hits` are the listed numbers that images of the set go by, and `by_coco_id` is of all sets.
    """
    name = own.about.name
    if own.has_coco_ids:
        named = [each for each in own.candidates if each.numbers & listed.bare]
        others = len({min(each.numbers & listed.bare) for each in named if each.coco_id not in listed.values})
        as_coco = len({each.coco_id for each in by_coco_id} & listed.bare)
        is_coco_itself = any(each.coco_id in each.numbers for each in by_coco_id)
        if others and len(hits & listed.bare) >= as_coco + is_coco_itself:
            return f"its numbers may be COCO ids or the ids of {name}; list the images by their file names"
    elif own.is_numbered_like_genome and listed.values and not _was_downloaded(own.about):
        is_coco_list, are_own = by_coco_id or listed.values - listed.bare, 2 * len(hits) >= len(listed.values)
        if by_coco_id or (not are_own and (hits or is_coco_list)):
            return (
                f"{name} has no COCO ids, so a list of COCO's images cannot reach it; shard it with them"
                " (Visual Genome's are in image_data.json), or list its images by their file names, as 42.jpg"
            )
    return ""


def _read_sets(resolver: ImageResolver, lists: Sequence[_ImageList]) -> list[_SetCandidates]:
    """Keep only the images that the lists may name, as a set may have millions."""
    paths = set[str]().union(*(listed.paths for listed in lists))
    values = set(filter(None, map(twelve_digits_in, paths))).union(*(listed.values for listed in lists))
    spellings = [*paths, *map(str, values), *(f"{value:012d}" for value in values)]
    parts = (spellings[start : start + BLOCK_IMAGES] for start in range(0, len(spellings), BLOCK_IMAGES))
    keys = np.concatenate([name_keys(path_endings(part)) for part in parts])
    wanted = KeySet(matching_keys(keys))

    sets: dict[int, _SetCandidates] = {}
    for block in resolver.blocks():
        ids, files = block.columns["ids"].tolist(), block.columns["files"]
        if block.set_number not in sets:
            is_like_genome = all(0 <= _number_of(each) < _LARGEST_GENOME_ID for each in ids)
            sets[block.set_number] = _SetCandidates(resolver.sets[block.set_number], is_like_genome)
        coco_ids = block.columns["coco_ids"] if is_legacy_run() else block.coco_ids
        rows = {row for row in np.flatnonzero(coco_ids >= 0).tolist() if coco_ids.item(row) in values}
        for endings in (block.endings, path_endings(ids)):
            rows.update(endings.rows[wanted.holds(name_keys(endings))].tolist())
        own = sets[block.set_number]
        own.candidates += [
            _candidate(block.first + row, ids[row], files.item(row), coco_ids.item(row)) for row in rows
        ]
        own.has_coco_ids |= bool((coco_ids >= 0).any())
    return list(sets.values())


def _candidate(image: int, own_id: str, file: str, coco_id: int) -> _Candidate:
    # Imported features have no file, and their id is what is left of its name.
    path = file or (own_id.zfill(12) if coco_id >= 0 else own_id)
    # Any other id is a name too, unless it could be taken for another image's file.
    names = {path} if own_id.isdecimal() or "/" in own_id else {path, own_id}
    numbers = {_number_of(own_id), _number_of(parts_of(path)[0])}
    if not is_legacy_run() and (padded := twelve_digits_in(path)) is not None:
        numbers.add(padded)
    return _Candidate(image, names, numbers - {-1}, coco_id)


def _number_of(name: str) -> int:
    return int(name) if _PLAIN_NUMBER.fullmatch(name) else -1


def _with_coco_copies(resolver: ImageResolver, images: set[int]) -> Indices:
    """The copies that release 0.1 followed: only those with the same stored COCO id."""
    named = np.array(sorted(images), np.int64)
    if not images:
        return named
    coco_ids = np.concatenate([block.columns["coco_ids"].copy() for block in resolver.blocks()])
    return np.union1d(named, np.flatnonzero(np.isin(coco_ids, coco_ids[named]) & (coco_ids >= 0)))


def _was_downloaded(image_set: ImageSet) -> bool:
    """Whether the images came by URL. CC's and SBU's are often named by row, and so like COCO's images."""
    if not (shard := next((shard for shard in image_set.shards if shard.about.images), None)):
        return False
    (index,) = indexes_of([shard])
    # The first sample's KEY.json is all that comes before its regions.
    (start,) = ExtentReader().read([Extent(shard.tar, 0, index["images"]["offset"].item(0))])
    return b'"url":' in start
