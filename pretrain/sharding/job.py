"""The sharding job: plan the whole corpus, write this part's missing shards, and merge if it is the last."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import cast

from tqdm import tqdm

import sgparse
from pretrain.common.errors import InputError
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.records import ReadStats, Record, coco_id_in
from pretrain.regions.catalog import FILE_SETTINGS
from pretrain.regions.types import ExtractorInfo, Regions, Vector, cosines
from pretrain.sharding.finished import FinishedShards
from pretrain.sharding.identical import drop_identical, find_identical
from pretrain.sharding.joining import (
    join_boxes,
    join_captions,
    take_every_item,
    take_samples,
    warn_unless_captioned,
)
from pretrain.sharding.plan import Entry, Plan
from pretrain.sharding.sources import Scanner, Source, VectorSource, digest_of
from pretrain.sharding.workspace import ShardRecord, Workspace
from pretrain.shards.format import Job, Manifest, version_for
from pretrain.shards.writer import COUNTED, StoredGraph, StoredSample, shard_name, write_shard
from sgparse.workers import Workers

log = logging.getLogger(__name__)

_CAPTIONS_PER_BATCH = 256
_MANY_IDENTICAL = 3


@dataclass
class Unmerged:
    """The outcome of a part that was not the last to finish."""

    counts: Counter[str]
    skipped: Counter[str]
    missing_parts: list[int]


@dataclass
class ShardingJob:
    source: Source
    workspace: Workspace
    workers: Workers
    account: ReadStats
    """Of planning, which every part repeats. Each shard has its own."""
    corpus: str
    images_per_shard: int
    boxes: Iterable[tuple[Record, GivenBoxes]] | None = None
    """In place of detection."""
    max_identical: int | None = None
    """A picture that more images share is taken for a placeholder."""
    min_similarity: float | None = None
    """A caption whose vector has a lower cosine with its image's is taken for false."""

    def run(self, records: Iterable[Record] | None) -> Manifest | Unmerged:
        """Without `records`, every image of the source is taken."""
        with closing(Plan()) as plan:
            self._fill(plan, records)
            job = Job(
                version_for(self._extractor()), self.workspace.part.total, self._settings(), plan.sha256()
            )
            shards = self._cut(len(plan))
            with self.workspace.claimed(job):
                if manifest := self.workspace.manifest():
                    log.info("%s: is finished already", self.workspace.folder)
                    return manifest
                log.info("planned %s images in %d shards", f"{len(plan):,}", len(shards))
                receipts = self._write_part(plan, shards)
                with self.workspace.exclusive():
                    self.workspace.finish_part()
                    if missing := job.missing_parts(self.workspace.folder):
                        return Unmerged(*_totals(receipts), missing)
                    return self._merge(job, shards)

    @property
    def _damage(self) -> str:
        return "unreadable_images" if self.source.holds_photographs else "bad_rows"

    def _fill(self, plan: Plan, records: Iterable[Record] | None) -> None:
        part = self.workspace.part
        scanner = Scanner(self.workspace.work, self.workers, (part.number - 1) / part.total)
        items = self.source.items(scanner, self.account)
        if records is not None:
            join_captions(plan, records, self.source, items, self.account)
        elif isinstance(self.source, FinishedShards):
            take_samples(plan, self.source.samples(self.account), self.account)
        else:
            take_every_item(plan, self.source, items, self.account)
        if self.boxes:
            join_boxes(plan, self.boxes, self.source, self.account)
        if self.max_identical:
            dropped = drop_identical(plan, self.source, self.max_identical, self.workers)
            self.account.skipped["placeholder_images"] += dropped
        warn_unless_captioned(plan, self.source, self.account)
        if self.min_similarity is not None and not self.account.read["captions"]:
            raise InputError(f"{self.source}: has no captions for --min_similarity to judge; give --captions")
        plan.settle_ids()
        plan.shuffle()

    def _extractor(self) -> ExtractorInfo:
        info = self.source.extractor_info()
        return replace(info, given_boxes=True) if self.boxes else info

    def _settings(self) -> dict[str, object]:
        info = self._extractor()
        if self.min_similarity is not None and not info.vector_width:
            raise InputError(f"--min_similarity needs the vectors of --extractor siglip, and {info} has none")
        return {
            **({} if self.min_similarity is None else {"min_similarity": self.min_similarity}),
            "corpus": self.corpus,
            "images_per_shard": self.images_per_shard,
            "parser version": sgparse.PARSER_VERSION,
            "extractor": str(info),
            "class scores": f"{info.class_scores} of {info.class_count}",
            "class names' hash": digest_of(ascii([info.class_names, info.attribute_names]).encode()),
            # The identity and the hash tell what these files hold, wherever each machine keeps them.
            **{key: value for key, value in info.settings.items() if key not in FILE_SETTINGS},
        }

    def _cut(self, images: int) -> dict[str, range]:
        """Shards of equal size, and equally many for each part."""
        parts = self.workspace.part.total
        count = min(images, -(-images // (self.images_per_shard * parts)) * parts)
        borders = pairwise(images * number // count for number in range(count + 1))
        return {shard_name(number): range(*border) for number, border in enumerate(borders)}

    def _write_part(self, plan: Plan, shards: dict[str, range]) -> list[ShardRecord]:
        part = self.workspace.part
        own = list(shards)[part.number - 1 :: part.total]
        receipts = {name: receipt for name in own if (receipt := self.workspace.receipt(name))}
        if receipts:
            log.info("resuming: %d of %d shards are written already", len(receipts), len(own))
        total, done = (sum(len(shards[name]) for name in names) for names in (own, receipts))
        account = ReadStats(self.account.max_damaged, skipped=_totals(receipts.values())[1])
        with tqdm(total=total, initial=done, unit="image", disable=None) as progress:
            for name in (name for name in own if name not in receipts):
                before, counts = account.skipped.copy(), Counter[str]()
                entries = list(plan.entries(shards[name]))
                samples = self._samples(entries, account, total, progress)
                shard = write_shard(self.workspace.folder, name, samples, shards[name].start, counts)
                receipts[name] = ShardRecord(
                    version_for(self._extractor()), shard, counts, account.skipped - before
                )
                self.workspace.write_receipt(receipts[name])
                if progress.disable:  # a batch job's log gets lines instead of a bar
                    log.info("wrote %s: %d of %d shards", name, len(receipts), len(own))
        return list(receipts.values())

    def _samples(
        self, entries: list[Entry], account: ReadStats, total: int, progress: tqdm
    ) -> Iterator[StoredSample]:
        captions = [text for entry in entries for text in entry.record.captions]
        graphs = self.workers.map(_parse, captions, _CAPTIONS_PER_BATCH)
        first_items = [entry.items[0] for entry in entries]
        if self._extractor().vector_width:
            vectors = cast(VectorSource, self.source).embed_captions(first_items, captions)
        else:
            vectors = iter(())
        results = self.source.regions(first_items, self.workers)
        for (record, items), found in zip(entries, results, strict=True):
            own_graphs = list(islice(graphs, len(record.captions)))
            own_vectors = list(islice(vectors, len(record.captions)))
            progress.update()
            item, spares = items[0], items[1:]
            while isinstance(found, InputError):
                account.skip(self._damage, found)
                account.check_damage(self.source, self._damage, total)
                if not spares:
                    break
                item = spares.pop(0)
                [found] = self.source.regions([item], self.workers)
            else:
                account.skipped["duplicates"] += len(spares)
                record.file = record.file or (item.name if self.source.holds_photographs else "")
                record.coco_id = record.coco_id or coco_id_in(item.name)
                if own_vectors:
                    own_graphs = self._similar_captions(found.regions, own_graphs, own_vectors, account)
                    if not own_graphs:
                        account.skipped["images_without_similar_caption"] += 1
                        continue
                yield StoredSample(record, found.regions, own_graphs, found.digest)

    def _similar_captions(
        self, image: Regions, graphs: list[StoredGraph], vectors: list[Vector], account: ReadStats
    ) -> list[StoredGraph]:
        """Give an image's captions their vectors. Those below `min_similarity` are left out and counted."""
        kept = [
            graph.with_vector(vector)
            for graph, vector in zip(graphs, vectors, strict=True)
            if self.min_similarity is None or cosines(image.vector, vector) >= self.min_similarity
        ]
        account.skipped["dissimilar_captions"] += len(graphs) - len(kept)
        return kept

    def _merge(self, job: Job, shards: dict[str, range]) -> Manifest:
        receipts = self.workspace.all_receipts(list(shards))
        counts, skipped = _totals(receipts)
        account = self.account
        account.skipped.update(skipped)
        if not counts["images"] and skipped["dissimilar_captions"]:
            raise InputError(
                f"{self.source}: --min_similarity {self.min_similarity} leaves none of its captions;"
                " `vil-pretrain inspect` shows the similarities of shards made without it"
            )
        if not counts["images"]:
            raise InputError(
                f"{self.source}: none of its {account.skipped[self._damage]} images could be read"
            )
        account.check_damage(self.source, self._damage, sum(map(len, shards.values())))
        kinds = ("empty", "overlong", "rejected", "dissimilar")
        dropped = sum(account.skipped[f"{kind}_captions"] for kind in kinds)
        account.skipped["captions_of_skipped_images"] = (
            account.read["captions"] - dropped - counts["captions"]
        )
        written = [receipt.shard for receipt in receipts if receipt.shard.images]
        identical_images, most_identical = find_identical(self.workspace.folder, written)
        if most_identical and (largest := most_identical[0]).count > (self.max_identical or _MANY_IDENTICAL):
            log.warning(
                f"{largest.count:,} images are the same picture as {largest.examples[0]}; if it is a"
                " placeholder, --max_identical leaves such pictures out"
            )
        manifest = Manifest(
            format_version=job.format_version,
            corpus=self.corpus,
            extractor=self._extractor(),
            parser_version=sgparse.PARSER_VERSION,
            counts=dict(counts),
            skipped=dict(sorted((+account.skipped).items())),
            shards=written,
            read=dict(sorted(account.read.items())),
            identical_images=identical_images,
            most_identical=most_identical,
            job=job,
        )
        self.workspace.publish(manifest, [receipt.shard for receipt in receipts if not receipt.shard.images])
        return manifest


def _parse(captions: Sequence[str]) -> list[StoredGraph]:
    return list(map(StoredGraph.of, sgparse.parse_many(captions)))


def _totals(receipts: Iterable[ShardRecord]) -> tuple[Counter[str], Counter[str]]:
    counts, skipped = Counter(dict.fromkeys(COUNTED, 0)), Counter[str]()
    for receipt in receipts:
        counts.update(receipt.counts)
        skipped.update(receipt.skipped)
    return counts, skipped
