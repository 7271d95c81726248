"""Finished shards as a source: their regions are copied, and their captions parsed again."""

import json
import re
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from pretrain.common.errors import InputError
from pretrain.corpora.records import ReadStats, Record, without_secrets
from pretrain.corpora.splits import split_of_image
from pretrain.regions.catalog import extractor_of_model
from pretrain.regions.types import ExtractorInfo, Vector
from pretrain.sharding.sources import ExtractedRegions, Item, Scanner
from pretrain.shards.catalog import StoredShard
from pretrain.shards.reader import Shards
from pretrain.shards.storage.location import Location
from sgparse.workers import Workers

_SIDECAR = re.compile(r"\d+\.json")


class FinishedShards:
    """A source that reads an older shard set. `weights` says where its text tower is, if that has moved."""

    def __init__(self, folder: Location, weights: str | None = None) -> None:
        if not isinstance(folder, Path):
            raise InputError(f"{folder}: a new corpus is written from a local folder; copy it here first")
        self.folder, self.shards = folder, Shards([folder])
        self.corpus = self.shards.manifests[0].corpus
        self.holds_images = self.shards.extractor.name != "imported"
        moved = {"weights": weights} if weights else {}
        self._extractor = cache(partial(extractor_of_model, folder, self.shards.extractor, moved))

    def __str__(self) -> str:
        return str(self.folder)

    def extractor_info(self) -> ExtractorInfo:
        return self.shards.extractor

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]:
        return (item for _, item in self._images())

    def samples(self, stats: ReadStats) -> Iterator[tuple[Record, Item]]:
        """Yield each image with the captions that it has here."""
        for image, (record, item) in enumerate(self._images()):
            stats.read["images"] += 1
            try:
                graphs = self.shards.graphs_of(*self.shards.captions_of([image]))
            except InputError as error:
                stats.skip("damaged_captions", error)
                stats.check_damage(self, "damaged_captions", self.shards.image_count)
            else:
                yield replace(record, captions=[graph["text"] for graph in graphs]), item

    def regions(self, items: Sequence[Item], workers: Workers) -> Iterator[ExtractedRegions | InputError]:
        for item in items:
            image, digest, _ = item.details
            try:
                yield ExtractedRegions(self.shards.regions(image), digest)
            except InputError as error:
                yield error

    def embed_captions(self, items: Sequence[Item], captions: Sequence[str]) -> Iterator[Vector]:
        """Copy the vectors that these images' captions have here, and compute only those of new texts."""
        stored = self.shards.caption_vectors_of([item.details[0] for item in items])
        new = [text for text in captions if text not in stored]
        computed = self._extractor().embed_texts(new) if new else iter(())
        return (stored[text] if text in stored else next(computed) for text in captions)

    def _images(self) -> Iterator[tuple[Record, Item]]:
        fingerprint = self.shards.fingerprint[:16]  # so that a resume notices other regions
        urls = (without_secrets(url) for shard in self.shards.sets[0] for url in _urls_in(shard))
        for image, (record, url) in enumerate(zip(self.shards.records(), urls, strict=True)):
            name, details = record.name, (image, record.digest, fingerprint)
            place, split = f"{self}: image {name}", split_of_image(name)
            # Without a file: `Shards` does the reading, and checks it.
            item = Item(name, place, file="", url=url, details=details, split=split, digest=record.digest)
            yield replace(record, url=url, place=place), item


def _urls_in(shard: StoredShard) -> list[str]:
    """The samples' URLs, which are the one thing that the index lacks."""
    try:
        with tarfile.open(str(shard.tar), "r:") as archive:
            sidecars = (archive.extractfile(member) for member in archive if _SIDECAR.fullmatch(member.name))
            urls = [json.load(sidecar).get("url", "") for sidecar in sidecars if sidecar]
    except (tarfile.TarError, ValueError) as error:
        raise InputError(f"{shard.tar}: is damaged ({error}); copy it again") from error
    if len(urls) != shard.about.images:
        raise InputError(f"{shard.tar}: is damaged after {len(urls):,} samples; copy it again")
    return urls
