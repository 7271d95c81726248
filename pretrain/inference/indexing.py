"""Embedding the images of shards or a folder on all ranks, and bringing an index up to date with them."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.files import locked
from pretrain.common.rng import Indices
from pretrain.corpora.records import is_absolute, without_secrets
from pretrain.engine.ranks import Ranks
from pretrain.inference.images import ImageFolderRegions, Images, claim_name, folder_names, readable_regions
from pretrain.inference.index import KEY, Index, Keys
from pretrain.inference.loop import with_progress
from pretrain.model.embedder import Embedder
from pretrain.sharding.sources import digest_of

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
    if ranks.count > 1 and len(set(ranks.gather(_listing_hash(images)))) > 1:
        raise InputError(f"{images}: the ranks find different images here, and each needs all of them")
    is_slow = isinstance(images, ImageFolderRegions) and ranks.device.type == "cpu"
    size = (IMAGES_PER_SLOW_PART if is_slow else IMAGES_PER_PART) * ranks.count
    starts = range(0, len(numbers), size)
    shares = [np.array_split(numbers[start : start + size], ranks.count)[ranks.rank] for start in starts]
    pairs = (pair for own in shares for pair in zip(own, readable_regions(images, own.tolist()), strict=True))
    found = with_progress(pairs, sum(map(len, shares)), "image", ranks)
    for own in shares:
        # Hashed first, so that a file which changes meanwhile counts as changed in the next run.
        digests = np.array(images.digests_of(own.tolist()), np.uint64)
        readable = ((image, regions) for image, regions in islice(found, len(own)) if regions is not None)
        done, vectors = [], [np.empty((0, model.vector_width), np.float32)]
        while batch := dict(islice(readable, batch_size)):
            done += list(batch)
            vectors.append(model.vectors_of_regions(list(batch.values())).numpy())
        part = Part(np.array(done, np.int64), digests[np.isin(own, done)], np.vstack(vectors))
        yield Part(*map(np.concatenate, zip(*ranks.gather(part), strict=True)))


def update_index(
    folder: Path, model: Embedder, images: Images, ranks: Ranks, batch_size: int
) -> dict[str, int]:
    """Add the images that the index lacks, and embed again those that have changed. Rank 0 writes."""
    with _Update(images) as update:
        wanted = ranks.on_main(partial(update.begin, folder, model))
        for part in embed_in_parts(model, images, wanted, ranks, batch_size):
            ranks.on_main(partial(update.write, part))
        return ranks.on_main(update.finish)


class _Update(ExitStack):
    """One run's changes to an index, whose lock it holds once it has begun.

    An image is there already if its name and its bytes are. Other bytes under a name that the same folder
    gave before are an edit, and take that row. From anywhere else they are another image, with another name.
    """

    def __init__(self, images: Images) -> None:
        super().__init__()
        self.images = images
        self._names = enumerate(zip(_public_names(images), folder_names(images), strict=True))

    def begin(self, folder: Path, model: Embedder) -> Indices:
        """Open the index, and return the numbers of the images to embed."""
        self.enter_context(locked(folder))
        self.index = index = Index.open_or_create(folder, model)
        stored = np.array(index.keys())
        self._keys = keys = _keys_of(self.images, stored)
        rows = _find(stored["name"] ^ stored["content"], keys["name"] ^ keys["content"])
        known = np.flatnonzero(rows >= 0)
        touched = known[(keys["stamp"][known] != 0) & (keys["stamp"][known] != stored["stamp"][rows[known]])]
        index.overwrite(rows[touched], keys[touched])  # so that the next run need not read them

        is_stale = (stored["source"] != 0) & np.isin(stored["source"], keys["source"])
        is_stale[rows[known]] = False
        self._stale_rows = {stored["name"].item(row): row for row in np.flatnonzero(is_stale).tolist()}
        is_missing = is_stale.copy()
        is_missing[np.setdiff1d(np.array(index.manifest.missing_rows, np.int64), rows)] = True
        index.manifest.missing_rows = np.flatnonzero(is_missing).tolist()
        self.counts = {"added": 0, "changed": 0, "unchanged": len(known)}
        index.manifest.pending = len(keys) - len(known)
        self._taken = set(index.names() if index.manifest.pending else ())
        index.commit()
        return np.flatnonzero(rows < 0)

    def write(self, part: Part) -> None:
        keys, vectors = self._keys[part.images], part.vectors.astype(np.float16)
        keys["content"] = part.digests
        rows = np.array([self._stale_rows.pop(name, -1) for name in keys["name"].tolist()], np.int64)
        is_new = rows < 0
        self.index.overwrite(rows[~is_new], keys[~is_new], vectors[~is_new])
        self.index.append(list(map(self._name_of, part.images[is_new])), keys[is_new], vectors[is_new])
        manifest = self.index.manifest
        manifest.missing_rows = np.setdiff1d(np.array(manifest.missing_rows, np.int64), rows).tolist()
        manifest.pending -= len(rows)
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
            "images": manifest.images - len(manifest.missing_rows),
            **self.counts,
            "unreadable_images": unreadable,
            "no_longer_found": len(self._stale_rows),
        }

    def _name_of(self, image: int) -> str:
        """Give a new image a name that no row has. Images must be asked for in ascending order."""
        name, folder = next(both for number, both in self._names if number == image)
        return claim_name(name, folder, self._taken)


def _listing_hash(images: Images) -> str:
    digest = hashlib.sha256()
    for record in images.records():
        digest.update(ascii((record.name, record.digest)).encode())
    return digest.hexdigest()


def _public_names(images: Images) -> Iterator[str]:
    """Yield the names to store. Older shards may hold tokens, or whole paths, whose shared folder goes."""
    folders = {tuple(record.name.split("/")[:-1]) for record in images.records() if is_absolute(record.name)}
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))
    shared = "".join(f"{level[0]}/" for level in levels)
    for record in images.records():
        yield record.name.removeprefix(shared) if is_absolute(record.name) else without_secrets(record.name)


def _keys_of(images: Images, stored: Keys) -> Keys:
    """Make each image's key. A file is read for its `content` only if the index may hold an older version."""
    keys = np.fromiter(((_hash(record.name), record.digest, 0, 0) for record in images.records()), KEY)
    if isinstance(images, ImageFolderRegions):
        keys["source"] = _hash(str(images.folder.resolve()))
        keys["stamp"] = np.fromiter(map(_stamp, images.files()), np.uint64)
        rows = _find(stored["stamp"], keys["stamp"])
        is_untouched = (rows >= 0) & (keys["stamp"] != 0)
        keys["content"][is_untouched] = stored["content"][rows[is_untouched]]
        unsure = np.flatnonzero(~is_untouched & np.isin(keys["name"], stored["name"]))
        keys["content"][unsure] = np.array(images.digests_of(unsure.tolist()), np.uint64)
    return keys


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
