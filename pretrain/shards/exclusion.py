"""Keeping evaluation images out of training, under whatever names the shards have for them."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import first_few
from pretrain.corpora.columns import TableOptions
from pretrain.corpora.image_lists import read_image_list
from pretrain.corpora.names import NameIndex, is_coco_corpus, parts_of, path_key
from pretrain.corpora.records import clean_name, coco_id_in, twelve_digits_in
from pretrain.shards.catalog import StoredShard, indexes_of
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards
from pretrain.shards.storage.location import Location
from pretrain.shards.storage.reading import Extent, ExtentReader

log = logging.getLogger(__name__)

_PLAIN_NUMBER = re.compile(r"0|[1-9]\d{0,17}", re.ASCII)


class _Listed:
    """The images of one file: numbers, which COCO's file names count as, and paths."""

    def __init__(self, file: Path, options: TableOptions | str) -> None:
        self.file, self.names = file, set(map(clean_name, read_image_list(file, options)))
        self.paths = {name for name in self.names if not (_PLAIN_NUMBER.fullmatch(name) or coco_id_in(name))}
        self.stems = set(map(_stem_of, self.paths))
        self.numbers = {name: twelve_digits_in(name) or int(name) for name in self.names - self.paths}
        if is_coco_corpus(self.paths):
            self.numbers |= {name: number for name in self.paths if (number := twelve_digits_in(name))}
        self.values = np.array(sorted(set(self.numbers.values())), np.int64)
        self.unmatched = set(self.names)

    def named_rows(self, rows: list[int], paths: list[str]) -> list[int]:
        """Of the images in `rows`, which have `paths`. A name that may mean several drops them all."""
        index = NameIndex(paths)
        found = {name: index.find(name) for name in self.paths}
        self.unmatched.difference_update(name for name in found if found[name])
        return [rows[number] for numbers in found.values() for number in numbers]

    def numbered_rows(self, numbers: Indices) -> NDArray[np.bool_]:
        """`numbers` has a row for each image, and a column for each number that it goes by."""
        present = set(np.intersect1d(self.values, numbers).tolist())
        self.unmatched.difference_update(name for name, number in self.numbers.items() if number in present)
        return np.asarray(np.isin(numbers, self.values).any(axis=1))


def _stem_of(name: str) -> str:
    return path_key(name).partition("/")[0]


def excluded_images(shards: Shards, files: Sequence[Path], options: TableOptions | str = "utf-8") -> Indices:
    """The sorted numbers of the images that `files` name. How many that makes in each set is logged.

    Ids are scoped to their corpus, and Visual Genome's collide with COCO's. So a number is a COCO id in any
    set that has some, and an image's own id elsewhere. Two images with one COCO id go together.
    """
    if not files:
        return np.empty(0, np.int64)
    lists = [_Listed(file, options) for file in files]
    sets = [_matches_in_set(*each, lists) for each in zip(shards.folders, shards.sets, strict=True)]
    coco_ids = np.concatenate([coco_ids for coco_ids, _ in sets])
    matched = np.concatenate([matched for _, matched in sets], axis=1)
    for listed in lists:
        if unmatched := sorted(listed.unmatched):
            outcome = ", so it excludes nothing" if len(unmatched) == len(listed.names) else ""
            log.warning(
                f"{listed.file}: {len(unmatched):,} of its {len(listed.names):,} names match no image in"
                f" {shards}{outcome}: {first_few(unmatched)}"
            )

    excluded = matched.any(0)
    excluded |= np.isin(coco_ids, coco_ids[excluded & (coco_ids >= 0)])
    per_set = np.split(excluded, np.cumsum(shards.images_per_set)[:-1])
    for folder, marks in zip(shards.folders, per_set, strict=True):
        log.info(f"{folder}: data.exclude drops {marks.sum():,} of {len(marks):,} images")
    return np.flatnonzero(excluded)


def exclusion_fingerprints(excluded: Indices) -> dict[str, str]:
    """Lists may move or be rewritten between the attempts of a run, so long as they drop the same images."""
    fingerprint = hashlib.sha256(excluded.astype("<i8").tobytes()).hexdigest()
    return {"data.exclude": fingerprint} if len(excluded) else {}


def _matches_in_set(
    folder: Location, shards: list[StoredShard], lists: list[_Listed]
) -> tuple[Indices, NDArray[np.bool_]]:
    """Each image's COCO id or -1, and for each list which images it names."""
    count = sum(shard.about.images for shard in shards)
    coco_ids, own_numbers = np.empty(count, np.int64), np.full((count, 2), -1)
    # Only the images whose stem is listed are kept, as a set may have millions.
    stems, rows, paths = set().union(*(listed.stems for listed in lists)), list[int](), list[str]()
    first = 0
    for index in indexes_of(shards):
        ids, files = index["ids"].tolist(), index["files"].tolist()
        coco_ids[first : first + len(ids)] = index["coco_ids"]
        for row, (image_id, file) in enumerate(zip(ids, files, strict=True), first):
            # Imported features have no file, and their id is what is left of its name.
            path = file or (image_id.zfill(12) if coco_ids[row] >= 0 else image_id)
            for name in {path, image_id} if stems else ():
                # Any other id counts too, unless it could be taken for another image's file.
                if (name == path or not (name.isdecimal() or "/" in name)) and _stem_of(name) in stems:
                    rows.append(row)
                    paths.append(name)
            own_numbers[row] = _number_of(image_id), _number_of(parts_of(path)[0])
        first += len(ids)

    matched = np.zeros((len(lists), count), bool)
    for listed, marks in zip(lists, matched, strict=True):
        marks[listed.named_rows(rows, paths)] = True
        numbered = np.isin(listed.values, own_numbers)
        if (coco_ids >= 0).any():
            marks |= listed.numbered_rows(coco_ids[:, None])
            if numbered.all() and not np.isin(listed.values, coco_ids).all():
                log.warning(
                    f"{listed.file}: its numbers are taken for COCO ids, though all are also ids that"
                    f" {folder} has of its own; if those are meant, list the images by their file names"
                )
        elif numbered.any() and (numbered.all() or not _was_downloaded_by_url(shards)):
            marks |= listed.numbered_rows(own_numbers)
            log.info(f"{folder}: has no COCO ids, so the numbers in {listed.file} are taken for its own")
    return coco_ids, matched


def _number_of(name: str) -> int:
    return int(name) if _PLAIN_NUMBER.fullmatch(name) else -1


def _was_downloaded_by_url(shards: list[StoredShard]) -> bool:
    """CC's and SBU's images are often named by row, and thousands of rows have a COCO image's number."""
    shard = next(shard for shard in shards if shard.about.images)
    (index,) = indexes_of([shard])
    # The first sample's KEY.json is all that comes before its regions.
    (start,) = ExtentReader().read([Extent(shard.tar, 0, index["images"]["offset"].item(0))])
    return b'"url":' in start
