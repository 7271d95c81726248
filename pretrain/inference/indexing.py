"""Embedding the images of shards or a folder on all ranks, and bringing an index up to date with them."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.files import locked
from pretrain.corpora.records import is_absolute, without_secrets
from pretrain.engine.ranks import Ranks
from pretrain.inference.images import ImageFolderRegions, Images, readable_regions
from pretrain.inference.index import KEY, Index, Keys
from pretrain.inference.loop import with_progress
from pretrain.model.embedder import Embedder
from pretrain.sharding.sources import digest_of
from pretrain.shards.order import Indices

log = logging.getLogger(__name__)

# For each rank. A killed run loses one part, so it is small where images are slow.
IMAGES_PER_PART, IMAGES_PER_SLOW_PART = 4096, 256


class Part(NamedTuple):
    """The images of one round that could be read, by ascending number."""

    images: Indices
    digests: NDArray[np.uint64]
    vectors: NDArray[np.float32]


def embed_in_parts(
    model: Embedder, images: Images, numbers: Indices, ranks: Ranks, batch_size: int
) -> Iterator[Part]:
    """Embed these images, sharing each part among the ranks. All get it whole, and need no shared folder."""
    if len(set(ranks.gather(images.image_count))) > 1:
        raise InputError(f"{images}: the ranks find different numbers of images here")
    is_slow = isinstance(images, ImageFolderRegions) and ranks.device.type == "cpu"
    size = (IMAGES_PER_SLOW_PART if is_slow else IMAGES_PER_PART) * ranks.count
    starts = range(0, len(numbers), size)
    shares = [np.array_split(numbers[start : start + size], ranks.count)[ranks.rank] for start in starts]
    found = (pair for own in shares for pair in zip(own, readable_regions(images, own.tolist()), strict=True))
    found = with_progress(found, sum(map(len, shares)), "image", ranks)
    for own in shares:
        readable = ((image, regions) for image, regions in islice(found, len(own)) if regions is not None)
        done, vectors = [], [np.empty((0, model.vector_width), np.float32)]
        while batch := dict(islice(readable, batch_size)):
            done += list(batch)
            vectors.append(model.vectors_of_regions(list(batch.values())).numpy())
        part = Part(
            np.array(done, np.int64), np.array(images.digests_of(done), np.uint64), np.vstack(vectors)
        )
        yield Part(*map(np.concatenate, zip(*ranks.gather(part), strict=True)))


def update_index(
    folder: Path, model: Embedder, images: Images, ranks: Ranks, batch_size: int
) -> dict[str, int]:
    """Add the images that the index lacks, and embed again those that have changed. Rank 0 writes."""
    with ExitStack() as held:
        update = None

        def begin() -> Indices:
            nonlocal update
            held.enter_context(locked(folder))
            update = _Update(Index.open_or_create(folder, model), images)
            return update.wanted

        for part in embed_in_parts(model, images, ranks.on_main(begin), ranks, batch_size):
            ranks.on_main(lambda part=part: update.write(part))
        return ranks.on_main(lambda: update.finish())


class _Update:
    """One run's changes to an index.

    An image is there already if its name and its bytes are. Other bytes under a name that the same folder or
    corpus gave before are an edit, and take that row. From anywhere else they are another image.
    """

    def __init__(self, index: Index, images: Images) -> None:
        self.index, self.images, self._names = index, images, enumerate(_public_names(images))
        stored, self._keys = np.array(index.keys()), _keys_of(images)
        if isinstance(images, ImageFolderRegions):
            _fill_in_contents(self._keys, stored, images)
        rows = _find(stored["name"] ^ stored["content"], self._keys["name"] ^ self._keys["content"])
        known = np.flatnonzero(rows >= 0)
        redated = known[
            (self._keys["stamp"][known] != stored["stamp"][rows[known]]) & (self._keys["stamp"][known] != 0)
        ]
        index.overwrite(rows[redated], self._keys[redated])  # so that the next run need not read them
        self.wanted = np.flatnonzero(rows < 0)

        is_stale = np.isin(stored["source"], self._keys["source"])
        is_stale[rows[known]] = False
        stale = np.flatnonzero(is_stale)
        self._stale_rows = dict(
            zip((stored["name"] ^ stored["source"])[stale].tolist(), stale.tolist(), strict=True)
        )
        self.counts = {"added": 0, "changed": 0, "unchanged": len(known)}
        index.manifest.pending = len(self.wanted)
        index.commit()

    def write(self, part: Part) -> None:
        keys, vectors = self._keys[part.images], part.vectors.astype(np.float16)
        keys["content"] = part.digests
        places = (keys["name"] ^ keys["source"]).tolist()
        rows = np.array([self._stale_rows.pop(place, -1) for place in places], np.int64)
        is_new = rows < 0
        self.index.overwrite(rows[~is_new], keys[~is_new], vectors[~is_new])
        self.index.append(list(map(self._name_of, part.images[is_new])), keys[is_new], vectors[is_new])
        self.index.manifest.pending -= len(rows)
        self.index.commit()
        self.counts["added"] += int(is_new.sum())
        self.counts["changed"] += int((~is_new).sum())

    def finish(self) -> dict[str, int]:
        manifest = self.index.manifest
        if (unreadable := manifest.pending) == self.images.image_count:
            raise InputError(f"{self.images}: none of its {unreadable:,} images could be read")
        manifest.pending, manifest.finished_once = 0, True
        self.index.commit()
        return {
            "images": manifest.images,
            **self.counts,
            "unreadable_images": unreadable,
            "no_longer_found": len(self._stale_rows),
        }

    def _name_of(self, image: int) -> str:
        """Read on to an image's name. Images must be asked for in ascending order."""
        return next(name for number, name in self._names if number == image)


def _public_names(images: Images) -> Iterator[str]:
    """Yield the names to store. Older shards may hold tokens, or whole paths, whose shared folder goes."""
    folders = {tuple(record.name.split("/")[:-1]) for record in images.records() if is_absolute(record.name)}
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))
    shared = "".join(f"{level[0]}/" for level in levels)
    for record in images.records():
        yield record.name.removeprefix(shared) if is_absolute(record.name) else without_secrets(record.name)


def _keys_of(images: Images) -> Keys:
    """Make each image's key. A folder's files are not read for it, so their `content` stays 0."""
    keys = np.fromiter(((_hash(record.name), record.digest, 0, 0) for record in images.records()), KEY)
    if isinstance(images, ImageFolderRegions):
        keys["source"] = _hash(str(images.folder.resolve()))
        keys["stamp"] = np.fromiter(map(_stamp, images.files()), np.uint64)
    else:
        corpora = np.array([_hash(manifest.corpus) for manifest in images.manifests], np.uint64)
        keys["source"] = corpora.repeat(images.images_per_set)
    return keys


def _fill_in_contents(keys: Keys, stored: Keys, images: ImageFolderRegions) -> None:
    """Find the `content` of each file that the index may hold. One of the same size and date is not read."""
    rows = _find(stored["stamp"], keys["stamp"])
    is_untouched = (rows >= 0) & (keys["stamp"] != 0)
    keys["content"][is_untouched] = stored["content"][rows[is_untouched]]
    unsure = np.flatnonzero(~is_untouched & np.isin(keys["name"], stored["name"]))
    keys["content"][unsure] = np.array(images.digests_of(unsure.tolist()), np.uint64)


def _find(values: NDArray[np.uint64], wanted: NDArray[np.uint64]) -> Indices:
    """Find the place of each wanted value among `values`, or -1."""
    if not len(values):
        return np.full(len(wanted), -1)
    order = np.argsort(values)
    places = order[np.searchsorted(values[order], wanted).clip(max=len(values) - 1)]
    return np.where(values[places] == wanted, places, -1)


def _stamp(file: Path) -> int:
    with suppress(OSError):  # it is named and counted when it is read
        status = file.stat()
        return _hash(f"{file.absolute()} {status.st_size} {status.st_mtime_ns}")
    return 0


def _hash(text: str) -> int:
    return digest_of(text.encode(errors="backslashreplace"))
