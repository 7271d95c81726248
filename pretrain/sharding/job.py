"""The sharding job: plan the whole corpus, write this part's missing shards, and merge if it is the last."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, cast

from tqdm import tqdm

import sgparse
from pretrain.common.errors import InputError
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.names import parts_of
from pretrain.corpora.records import MAX_DAMAGED_SHARE, ReadStats, Record, clean_name, coco_id_in, is_absolute
from pretrain.regions.catalog import FILE_SETTINGS, without_local_paths
from pretrain.regions.types import ExtractorInfo, Regions, Vector, cosines
from pretrain.sharding.finished import FinishedShards
from pretrain.sharding.images import ExtractorSource
from pretrain.sharding.joining import Planner
from pretrain.sharding.plan import Entry, Plan
from pretrain.sharding.sources import Item, Scanner, Source, digest_of, progress
from pretrain.sharding.workspace import ShardRecord, Workspace, find_identical
from pretrain.shards.format import Job, Manifest, version_for
from pretrain.shards.writer import COUNTED, StoredGraph, StoredSample, shard_name, write_shard
from sgparse.workers import Workers

log = logging.getLogger(__name__)

_CAPTIONS_PER_BATCH = 256


@dataclass
class ShardingJob:
    """Turns a source and its captions into shards, as one part of a job that others may share."""

    source: Source
    workspace: Workspace
    workers: Workers
    stats: ReadStats
    """The counts of planning, which every part repeats. Each shard has its own."""
    corpus: str
    images_per_shard: int
    boxes: Iterable[tuple[Record, GivenBoxes]] | None = None
    """The user's boxes, in place of detection."""
    max_identical: int | None = None
    """The most images that may have the same bytes. More are taken for a placeholder."""
    min_similarity: float | None = None
    """A caption whose vector has a lower cosine with its image's is taken for false."""
    splits: Sequence[str] = ()
    """The splits to take; by default those for training."""

    def run(self, records: Iterable[Record] | None) -> dict[str, Any]:
        """Write the images that `records` name, or without those every image of the source.

        Returns the summary. Until the last part has finished, it is this part's, with the `missing_parts`.
        """
        workspace = self.workspace
        with closing(Plan()) as plan:
            self._fill(plan, records)
            version, shards = version_for(self._extractor), self._cut(len(plan))
            job = Job(version, workspace.part.total, self._settings(), plan.sha256())
            with workspace.claimed(job):
                if manifest := workspace.manifest():
                    log.info("%s: is finished already", workspace)
                    return _summary(manifest)
                log.info("planned %s images in %d shards", f"{len(plan):,}", len(shards))
                counts, skipped = _totals(self._write_part(plan, shards))
                with workspace.exclusive():
                    workspace.finish_part()
                    if missing := job.missing_parts(workspace.folder):
                        return {**counts, "skipped": dict(skipped), "missing_parts": missing}
                    return _summary(self._merge(job, shards))

    @property
    def _damage(self) -> str:
        return "unreadable_images" if self.source.holds_images else "bad_rows"

    def _fill(self, plan: Plan, records: Iterable[Record] | None) -> None:
        workspace, planner = self.workspace, Planner(plan, self.source, self.stats, self.splits)
        head_start = (workspace.part.number - 1) / workspace.part.total
        items = self.source.items(
            Scanner(workspace.scans, self.workers, head_start, workspace.bucket), self.stats
        )
        if records is not None:
            planner.join_captions(records, items)
        elif isinstance(self.source, FinishedShards):
            planner.take_samples(self.source.samples(self.stats))
        else:
            planner.take_every_item(items)
        if self.boxes:
            planner.join_boxes(self.boxes)
            cast(ExtractorSource, self.source).detect_exif_convention(item for _, item in plan.linked_items())
        if self.max_identical or self.source.holds_images or plan.has_captions():
            planner.drop_placeholders(self.max_identical, self.workers)
        if not plan.has_captions():
            planner.warn_of_no_captions()
        if self.min_similarity is not None and not self.stats.read["captions"]:
            raise InputError(f"{self.source}: has no captions for --min_similarity to judge; give --captions")
        plan.resolve_ids()
        plan.shuffle()

    @cached_property
    def _extractor(self) -> ExtractorInfo:
        info = without_local_paths(self.source.extractor_info())
        return replace(info, given_boxes=True) if self.boxes else info

    def _settings(self) -> dict[str, object]:
        info = self._extractor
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
        """The positions of each shard's images. Shards are of equal size, and equally many for each part."""
        parts = self.workspace.part.total
        count = min(images, -(-images // (self.images_per_shard * parts)) * parts)
        borders = pairwise(images * number // count for number in range(count + 1))
        return {shard_name(number): range(*border) for number, border in enumerate(borders)}

    def _write_part(self, plan: Plan, shards: dict[str, range]) -> list[ShardRecord]:
        part, version = self.workspace.part, version_for(self._extractor)
        own = list(shards)[part.number - 1 :: part.total]
        written = {name: record for name in own if (record := self.workspace.record_of(name))}
        if written:
            log.info("resuming: %d of %d shards are written already", len(written), len(own))
        total, done = (sum(len(shards[name]) for name in names) for names in (own, written))
        stats = ReadStats(self.stats.max_damaged, skipped=_totals(written.values())[1])
        with progress("images", total=total, done=done) as bar:
            for name in (name for name in own if name not in written):
                before, counts = stats.skipped.copy(), Counter[str]()
                entries = list(plan.entries(shards[name]))
                samples = self._samples(entries, plan.root or "", stats, total, bar)
                shard = write_shard(self.workspace.folder, name, samples, shards[name].start, counts)
                written[name] = ShardRecord(version, shard, counts, stats.skipped - before)
                self.workspace.write_record(written[name])
                if not sys.stderr.isatty():  # where no bar shows it
                    log.info("wrote %s: %d of %d shards", name, len(written), len(own))
        return list(written.values())

    def _samples(
        self, entries: list[Entry], root: str, stats: ReadStats, total: int, bar: tqdm
    ) -> Iterator[StoredSample]:
        captions = [text for entry in entries for text in entry.record.captions]
        graphs = self.workers.map(_parse, captions, _CAPTIONS_PER_BATCH)
        first_items = [entry.items[0] for entry in entries]
        vectors = (
            self.source.embed_captions(first_items, captions) if self._extractor.vector_width else iter(())
        )
        results = self.source.regions(first_items, self.workers)
        for (record, items), result in zip(entries, results, strict=True):
            own_graphs = list(islice(graphs, len(record.captions)))
            own_vectors = list(islice(vectors, len(record.captions)))
            bar.update()
            item, spares = items[0], items[1:]
            while isinstance(result, InputError):
                stats.skip(self._damage, result)
                stats.check_damage(self.source, self._damage, total)
                if not spares:
                    break
                item = spares.pop(0)
                [result] = self.source.regions([item], self.workers)
            else:
                stats.skipped["duplicates"] += len(spares)
                _complete_names(record, item, root, self.source.holds_images)
                if own_vectors:
                    own_graphs = self._similar_captions(result.regions, own_graphs, own_vectors, stats)
                    if not own_graphs:
                        stats.skipped["images_without_similar_caption"] += 1
                        continue
                yield StoredSample(record, result.regions, own_graphs, result.digest)

    def _similar_captions(
        self, image: Regions, graphs: list[StoredGraph], vectors: list[Vector], stats: ReadStats
    ) -> list[StoredGraph]:
        """Give an image's captions their vectors. Those below `min_similarity` are left out and counted."""
        kept = [
            graph.with_vector(vector)
            for graph, vector in zip(graphs, vectors, strict=True)
            if self.min_similarity is None or cosines(image.vector, vector) >= self.min_similarity
        ]
        stats.skipped["dissimilar_captions"] += len(graphs) - len(kept)
        return kept

    def _merge(self, job: Job, shards: dict[str, range]) -> Manifest:
        written = self.workspace.all_records(list(shards))
        counts, skipped = _totals(written)
        stats = self.stats
        stats.skipped.update(skipped)
        if not counts["images"] and skipped["dissimilar_captions"]:
            raise InputError(
                f"{self.source}: --min_similarity {self.min_similarity} leaves none of its captions;"
                " `vil-pretrain inspect` shows the similarities of shards made without it"
            )
        if not counts["images"]:
            raise InputError(f"{self.source}: none of its {stats.skipped[self._damage]} images could be read")
        stats.check_damage(self.source, self._damage, sum(map(len, shards.values())))
        kinds = ("empty", "overlong", "rejected", "dissimilar")
        dropped = sum(stats.skipped[f"{kind}_captions"] for kind in kinds)
        stats.skipped["captions_of_skipped_images"] = stats.read["captions"] - dropped - counts["captions"]
        filled = [record.shard for record in written if record.shard.images]
        identical_images, most_identical = find_identical(self.workspace.folder, filled)
        share = None if stats.max_damaged == MAX_DAMAGED_SHARE else stats.max_damaged
        flags = {
            "split": list(self.splits) or None,
            "max_damaged": share,
            "max_identical": self.max_identical,
        }
        manifest = Manifest(
            format_version=job.format_version,
            corpus=self.corpus,
            extractor=self._extractor,
            parser_version=sgparse.PARSER_VERSION,
            counts=dict(counts),
            skipped=dict(sorted((+stats.skipped).items())),
            shards=filled,
            read=dict(sorted(stats.read.items())),
            identical_images=identical_images,
            most_identical=most_identical,
            job=job,
            flags={name: value for name, value in flags.items() if value is not None},
        )
        self.workspace.publish(manifest, [record.shard for record in written if not record.shard.images])
        return manifest


def _complete_names(record: Record, item: Item, root: str, is_file: bool) -> None:
    """Fill in what only the item knows, and cut an absolute path down to the part that names the image."""

    def relative(name: str) -> str:
        if not is_absolute(name):
            return name
        depth = len(parts_of(clean_name(item.name).removeprefix(root)))
        return "/".join(clean_name(name).split("/")[-depth:]).lstrip("/")

    record.id, record.file = relative(record.id), relative(record.file or (item.name if is_file else ""))
    record.coco_id = record.coco_id or coco_id_in(item.name)


def _summary(manifest: Manifest) -> dict[str, Any]:
    return {
        **manifest.counts,
        "read": manifest.read,
        "skipped": manifest.skipped,
        "identical_images": manifest.identical_images,
        "most_identical": {group.examples[0]: group.count for group in manifest.most_identical},
    }


def _parse(captions: Sequence[str]) -> list[StoredGraph]:
    return list(map(StoredGraph.of, sgparse.parse_many(captions)))


def _totals(written: Iterable[ShardRecord]) -> tuple[Counter[str], Counter[str]]:
    counts, skipped = Counter(dict.fromkeys(COUNTED, 0)), Counter[str]()
    for record in written:
        counts.update(record.counts)
        skipped.update(record.skipped)
    return counts, skipped
