"""Keeping evaluation images out of training, under whatever names the shards have for them."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pretrain.corpora.image_lists import read_image_list
from pretrain.corpora.records import coco_id_in, without_image_suffix
from pretrain.shards.catalog import StoredShard, indexes_of
from pretrain.shards.location import Location
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards
from pretrain.shards.storage import Extent, ExtentReader

log = logging.getLogger(__name__)

_PLAIN_NUMBER = re.compile(r"0|[1-9]\d{0,17}", re.ASCII)


class _Listed:
    """The images of one file: numbers, which COCO's file names count as, and all other names."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.numbers: set[str] = set()
        self._paths: dict[str, list[str]] = defaultdict(list)
        for given in read_image_list(file):
            name = given.replace("\\", "/").removeprefix("./")
            if (coco_id := coco_id_in(name)) is not None:
                self.numbers.add(str(coco_id))
            elif _PLAIN_NUMBER.fullmatch(name):
                self.numbers.add(name)
            else:
                path = without_image_suffix(name)
                self._paths[path.rpartition("/")[2]].append(f"/{path}")
        self.coco_ids = np.array([int(number) for number in self.numbers], np.int64)

    def named_rows(self, ids: list[str], stems: list[str]) -> list[int]:
        if not self._paths:
            return []
        return [
            row
            for row, (image_id, stem) in enumerate(zip(ids, stems, strict=True))
            # Imported features have no file, and their id is what is left of its name.
            if self._has_path(stem or image_id) or (image_id in self._paths and not image_id.isdecimal())
        ]

    def numbered_rows(self, ids: list[str], stems: list[str]) -> list[int]:
        return [
            row
            for row, names in enumerate(zip(ids, stems, strict=True))
            if not self.numbers.isdisjoint(names)
        ]

    def _has_path(self, path: str) -> bool:
        """Either side may have more folders in front than the other."""
        listed = self._paths.get(path.rpartition("/")[2], ())
        return any(other.endswith(f"/{path}") or f"/{path}".endswith(other) for other in listed)


def excluded_images(shards: Shards, files: Sequence[Path]) -> Indices:
    """The sorted numbers of the images that `files` name. How many that makes in each set is logged.

    Ids are scoped to their corpus, and Visual Genome's collide with COCO's. So a number is a COCO id in any
    set that has some, and an image's own id elsewhere. Two images with one COCO id go together.
    """
    if not files:
        return np.empty(0, np.int64)
    lists = [_Listed(file) for file in files]
    sets = [_matches_in_set(*each, lists) for each in zip(shards.folders, shards.sets, strict=True)]
    coco_ids = np.concatenate([coco_ids for coco_ids, _ in sets])
    matched = np.concatenate([matched for _, matched in sets], axis=1)
    for file, found in zip(files, matched, strict=True):
        if not found.any():
            log.warning("%s: none of its images is in %s, so it excludes nothing", file, shards)

    excluded = matched.any(0)
    excluded |= np.isin(coco_ids, coco_ids[excluded & (coco_ids >= 0)])
    per_set = np.split(excluded, np.cumsum(shards.images_per_set)[:-1])
    for folder, marks in zip(shards.folders, per_set, strict=True):
        log.info(f"{folder}: data.exclude drops {marks.sum():,} of {len(marks):,} images")
    return np.flatnonzero(excluded)


def exclusion_fingerprints(excluded: Indices) -> dict[str, str]:
    """Lists may move or be rewritten between the lives of a run, so long as they drop the same images."""
    fingerprint = hashlib.sha256(excluded.astype("<i8").tobytes()).hexdigest()
    return {"data.exclude": fingerprint} if len(excluded) else {}


def _matches_in_set(
    folder: Location, shards: list[StoredShard], lists: list[_Listed]
) -> tuple[Indices, NDArray[np.bool_]]:
    """Each image's COCO id or -1, and for each list which images it names."""
    coco_ids = np.empty(sum(shard.about.images for shard in shards), np.int64)
    named, numbered = np.zeros((2, len(lists), len(coco_ids)), bool)
    first = 0
    for index in indexes_of(shards):
        ids, stems = index["ids"].tolist(), [without_image_suffix(file) for file in index["files"].tolist()]
        coco_ids[first : first + len(ids)] = index["coco_ids"]
        for number, listed in enumerate(lists):
            named[number, first:][listed.named_rows(ids, stems)] = True
            numbered[number, first:][listed.numbered_rows(ids, stems)] = True
        first += len(ids)

    for number, listed in enumerate(lists):
        all_are_own = numbered[number].sum() >= len(listed.numbers)
        if (coco_ids >= 0).any():
            numbered[number] = np.isin(coco_ids, listed.coco_ids)
            if all_are_own and numbered[number].sum() < len(listed.numbers):
                log.warning(
                    f"{listed.file}: its numbers are taken for COCO ids, though all are also ids that"
                    f" {folder} has of its own; if those are meant, list the images by their file names"
                )
        elif numbered[number].any():
            if not all_are_own and _was_downloaded_by_url(shards):
                numbered[number] = False
            else:
                log.info(f"{folder}: has no COCO ids, so the numbers in {listed.file} are taken for its own")
    return coco_ids, named | numbered


def _was_downloaded_by_url(shards: list[StoredShard]) -> bool:
    """CC's and SBU's images are often named by row, and thousands of rows have a COCO image's number."""
    shard = next(shard for shard in shards if shard.about.images)
    (index,) = indexes_of([shard])
    # The first sample's KEY.json is all that comes before its regions.
    (start,) = ExtentReader().read([Extent(shard.tar, 0, index["images"]["offset"].item(0))])
    return b'"url":' in start
