"""Joining captions and boxes to a source's images, which fills the plan of a sharding job."""

import io
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, islice, takewhile
from pathlib import Path
from typing import TypeVar

import sgparse
from pretrain.common.errors import InputError, first_few
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.names import ends_alike, find_image, parts_of, same_image, same_number
from pretrain.corpora.records import ReadStats, Record, coco_id_at, coco_id_in, image_id
from pretrain.corpora.splits import ALL, BLANK, choose_and_log_splits, is_surely_chosen
from pretrain.regions.images import is_image, read_bytes
from pretrain.sharding.plan import Plan
from pretrain.sharding.sources import Item, Source, digest_of, progress
from sgparse.workers import Workers

log = logging.getLogger(__name__)

T = TypeVar("T", Record, Item)

MAX_IDENTICAL_DOWNLOADS, MAX_IDENTICAL_FILES = 3, 10

_NAMES_KEPT = 6
_ITEMS_AT_ONCE, _ITEMS_PER_BATCH = 2**14, 2**10
_PROBED_BYTES = 2**12


@dataclass
class Planner:
    """Fills a plan with a source's images in the wanted `splits`, and counts what it leaves out."""

    plan: Plan
    source: Source
    stats: ReadStats
    splits: Collection[str]
    _splits_seen: Counter[str] = field(default_factory=Counter)
    _saw_captions: bool = False

    def join_captions(self, records: Iterable[Record], items: Iterable[Item]) -> None:
        """Plan the images that `records` name. Too many missing ones are refused."""
        plan, stats = self.plan, self.stats
        records = progress("reading captions", records)
        for record, is_chosen in self._by_split(records, "--captions", lambda: not self._saw_splits()):
            if is_chosen:
                self._add_record(record)
        for item in progress("listing images", items):
            plan.add_item(item)
            stats.read["images"] += 1
        plan.index_items()
        self._check_row_numbers()
        self._link_records()

        if self._saw_splits():
            others = self._items_listed_in_other_splits()
        else:  # the images' folders or archives may name them instead
            others = self._items_in_other_splits()
            plan.unlink(list(others))
        stats.skipped["images_of_other_splits"] += len(others)
        cause = "images_not_in_captions" if self.source.holds_images else "rows_not_in_captions"
        stats.skipped[cause] += plan.unlinked_count() - len(others)

    def take_every_item(self, items: Iterable[Item]) -> None:
        """Plan each item as an image, with the captions that it carries.

        Images without any captions serve tasks whose own files choose among them: all are taken by default.
        """
        stats, items = self.stats, progress("listing images", items)
        for item, is_chosen in self._by_split(
            items, self.source, lambda: not (self.splits or self._saw_captions)
        ):
            stats.read["images"] += 1
            if is_chosen:
                self.plan.link(self._add_record(self._record_of(item)), [self.plan.add_item(item)])
            else:
                stats.skipped["images_of_other_splits"] += 1
        if not len(self.plan):
            raise InputError(f"{self.source}: holds no images{self._files_seen()}")
        total = stats.read["images"] + stats.skipped["missing_images"]
        stats.of_downloads().check_damage(self.source, "missing_images", total)

    def take_samples(self, samples: Iterable[tuple[Record, Item]]) -> None:
        """Plan images that were joined to their captions once before."""
        for record, item in progress("reading captions", samples):
            self.plan.link(self._add_record(record), [self.plan.add_item(item)])

    def join_boxes(self, listed: Iterable[tuple[Record, GivenBoxes]]) -> None:
        """Give the planned images their boxes, and drop those that are not listed."""
        plan, planned = self.plan, len(self.plan)
        plan.index_items()
        for record, boxes in progress("reading boxes", listed):
            for number, item in items_of(plan, record, are_images=True).items():
                if item.boxes:
                    raise InputError(f"{record.place}: {item.place} is listed for a second time")
                plan.replace_item(number, item._replace(boxes=boxes))
        plan.unlink([number for number, item in plan.linked_items() if not item.boxes])
        if not len(plan):
            raise InputError(f"{self.source}: none of its {planned:,} images is among those of --boxes")
        self.stats.skipped["images_not_in_boxes"] += planned - len(plan)

    def drop_placeholders(self, limit: int | None, workers: Workers) -> None:
        """Leave out each image that more than `limit` share byte for byte.

        Without a limit only downloads are left out, as dead links give such copies. Many others are refused.
        """
        plan, source = self.plan, self.source
        before, least = len(plan), limit or MAX_IDENTICAL_DOWNLOADS
        # A few bytes of each show which images need to be read whole.
        self._set_digests(plan.linked_items(), partial(_hashes, _probe, workers))
        self._set_digests(plan.identical_items(least), partial(_digests, source, workers))
        plan.unlink([n for n, item in plan.identical_items(least) if limit or self._is_download(n, item)])
        if not len(plan):
            raise InputError(
                f"{source}: all its {before:,} images are copies that --max_identical {least} drops"
            )
        for _, item in () if limit else plan.identical_items(MAX_IDENTICAL_FILES):
            if not (source.holds_images and item.file) or is_image(io.BytesIO(item.content())):  # or damage
                raise InputError(
                    f"{item.place}: more than {MAX_IDENTICAL_FILES} images have its bytes, like placeholders;"
                    " --max_identical N leaves out every group of more than N, and a large N keeps them"
                )
        if dropped := before - len(plan):
            self.stats.skipped["placeholder_images"] += dropped
            log.info("%s: left out %d copies of placeholders; see --max_identical", source, dropped)

    def warn_of_no_captions(self) -> None:
        others = ", or a KEY.txt or KEY.json beside each image" * bool(self.stats.suffixes)
        log.warning(
            f"{self.source}: holds no captions{self._files_seen()}; without --captions{others},"
            " its shards cannot serve for pretraining or retrieval"
        )

    def _by_split(
        self, entries: Iterable[T], source: object, take_all: Callable[[], bool]
    ) -> Iterator[tuple[T, bool]]:
        """Yield each entry, and whether it is chosen. Those in doubt come last, once `take_all` can tell."""
        for entry in entries:
            self._splits_seen[entry.split] += 1
            self._saw_captions |= bool(entry.captions)
            if is_surely_chosen(entry.split, self.splits):
                yield entry, True
            else:
                self.plan.set_aside(entry)
        chosen = choose_and_log_splits(self._splits_seen, [ALL] if take_all() else self.splits, source)
        for entry in self.plan.waiting():
            self.stats.skipped["rows_of_other_splits"] += bool(entry.captions) and entry.split not in chosen
            yield entry, entry.split in chosen

    def _saw_splits(self) -> bool:
        return bool(self._splits_seen.keys() - {"", BLANK})

    def _items_listed_in_other_splits(self) -> set[int]:
        others = set[int]()
        for record in self.plan.waiting():
            with suppress(InputError):  # an image that is not taken may be ambiguous
                others.update(items_of(self.plan, record, self.source.holds_images))
        return {item for item in others if not self.plan.owner_of(item)}

    def _items_in_other_splits(self) -> set[int]:
        """The items of splits that are not chosen. Training also loses its copies of held-out images."""
        counts = Counter(item.split for _, item in self.plan.linked_items())
        chosen = choose_and_log_splits(counts, self.splits, self.source)
        if chosen >= counts.keys():
            return set()
        for_training = {split for split in counts if is_surely_chosen(split, wanted=())}
        held_out, others = counts.keys() - for_training if chosen & for_training else set(), set[int]()
        for number, item in self.plan.linked_items():
            if item.split not in chosen:
                others.update(self.plan.copies_of(number) if item.split in held_out else [number])
        return others

    def _add_record(self, record: Record) -> int:
        captions = [text for text in record.captions if text.strip()]
        self.stats.read["captions"] += len(record.captions)
        self.stats.skipped["empty_captions"] += len(record.captions) - len(captions)
        record.captions = captions
        return self.plan.add_record(record)

    def _record_of(self, item: Item) -> Record:
        """Make the record of an item that no caption file names."""
        plan, is_file = self.plan, self.source.holds_images
        coco_id = coco_id_in(item.name) or coco_id_at(item.url)
        record = Record(image_id(item.name), item.name if is_file else "", [], coco_id, place=item.place)
        if is_file and item.length is None:
            if coco_id is None and plan.has_id(record.id):
                record.id = item.name  # a phone saves IMG_1.HEIC beside IMG_1.JPG
        elif is_file and (earlier := plan.record_like(item)):
            record = earlier
        elif is_file:
            record.url = item.url
            while plan.has_id(record.id):  # in tars, every download numbers its keys from 0
                record.id += f"~{self.stats.read['images']}"
        record.captions = [text for text in item.captions if len(text) <= sgparse.MAX_CHARACTERS]
        for _ in item.captions[len(record.captions) :]:  # nobody can mend a caption inside a tar
            self.stats.read["captions"] += 1
            fault = f"{item.place}: its caption is over {sgparse.MAX_CHARACTERS:,} characters"
            self.stats.skip("overlong_captions", fault)
        return record

    def _check_row_numbers(self) -> None:
        """Refuse a naming rule that is off by one: it finds nearly every file, but for the wrong captions."""
        own = other = 0
        for _, record in takewhile(lambda entry: entry[1].neighbour, self.plan.records()):
            own += bool(self.plan.named(record.file))
            other += bool(self.plan.named(record.neighbour))
        if other > own:
            raise InputError(
                f"{self.source}: --image_name finds {own:,} files, but {other:,} with {{row0}} and {{row1}}"
                " exchanged; the rows seem to be numbered the other way"
            )
        if other == own > 0:
            log.warning(
                "--image_name: {row0} and {row1} fit the files equally; check with `inspect --pictures`"
            )

    def _link_records(self) -> None:
        """Link each record to its image, and refuse the corpus if too many are not there."""
        source, stats = self.source, self.stats
        missing, total, downloads = list[str](), 0, 0
        for number, record in progress("joining", self.plan.records()):
            stats.read["captioned_images"] += 1
            total += 1
            downloads += bool(record.url)
            if number in self.plan.ambiguous:
                stats.skip("ambiguous_images", f"{record.file}: --image_name gives several URLs this name")
            elif items := items_of(self.plan, record, source.holds_images):
                self._link(number, record, items)
                continue
            else:
                stats.skipped["missing_images"] += 1
            missing = [*missing, record.file or record.url or f"id {record.id}"][:_NAMES_KEPT]
        if not len(self.plan):
            advice = "; if no download's URL is on record here, say how they are named with --image_name"
            raise InputError(
                f"{source}: none of the {total:,} captioned images is here:"
                f" {first_few(missing)}{advice if record.url and not record.file else ''}"
            )
        for cause in ("missing_images", "ambiguous_images"):
            (stats.of_downloads() if 2 * downloads > total else stats).check_damage(
                source, cause, total, missing
            )
        if count := stats.skipped["missing_images"]:
            log.warning("%s: lacks %d images: %s", source, count, first_few(missing))

    def _link(self, number: int, record: Record, items: dict[int, Item]) -> None:
        """Link a record to its items, or merge it with an earlier one that spells their name another way."""
        first, item = next(iter(items.items()))
        owner, other = self.plan.owner_of(first) or (number, None)
        if other:
            has_same_coco_id = record.coco_id == other.coco_id is not None
            if not (has_same_coco_id or (record.file and same_image(record.file, other.file))):
                both = " or ".join(f"id {each.id} ({each.file or 'no file'})" for each in (other, record))
                raise InputError(f"{item.place}: image {item.name} is ambiguous: it may be {both}")
            if record.id in (other.id, image_id(record.file)):
                self.plan.merge(number, owner)
                self.plan.rename(owner, _longer(other.file, record.file))
                self.stats.read["captioned_images"] -= 1
                return
        if record.file and record.file != item.name and ends_alike(record.file, item.name):
            names = (item.name, record.file) if self.source.holds_images else (record.file, item.name)
            self.plan.rename(number, _longer(*names))
        self.plan.link(number, items)

    def _set_digests(
        self, items: Iterable[tuple[int, Item]], compute: Callable[[list[Item]], Iterable[int]]
    ) -> None:
        unknown = (pair for pair in progress("looking for copies", items) if not pair[1].digest)
        while some := dict(islice(unknown, _ITEMS_AT_ONCE)):
            for number, digest in zip(some, compute(list(some.values())), strict=True):
                self.plan.set_digest(number, digest)

    def _is_download(self, number: int, item: Item) -> bool:
        return bool(item.url or ((owner := self.plan.owner_of(number)) and owner[1].url))

    def _files_seen(self) -> str:
        suffixes = sorted(suffix or "no suffix" for suffix in self.stats.suffixes)
        advice = " (give tars and Parquet files as --webdataset)" * bool({".tar", ".parquet"} & {*suffixes})
        return f" among files with {first_few(suffixes, 8)}{advice}" if suffixes else ""


def items_of(plan: Plan, record: Record, are_images: bool) -> dict[int, Item]:
    """Find the items that are a record's image, by its URL or its name. Two different ones are refused."""
    if record.url and not record.file:
        found = plan.downloaded_from(record.url) or plan.numbered(record.coco_id)
        return {number: plan.item(number) for number in sorted(found)}
    items = {number: plan.item(number) for number in find_image(record, plan, bare_ids=not are_images)}
    distinct = {(item.name, item.digest): item for item in items.values()}
    for one, other in combinations(distinct.values(), 2):
        if one.digest != other.digest or not same_number(one.name, other.name):
            raise InputError(f"image {record.name} is ambiguous: it may be {one.place} or {other.place}")
    return items


def _longer(first: str, second: str) -> str:
    """The path with more folders, which tells more images apart; or else the first."""
    return max(first, second, key=lambda name: len(parts_of(name)))


def _probe(item: Item) -> bytes:
    """A few bytes that copies share: from within a whole file, or the end of a TSV row or a tar's member."""
    end = item.offset + item.length if item.length else Path(item.file).stat().st_size * 3 // 4
    start = max(item.offset, end - _PROBED_BYTES)
    return read_bytes(Path(item.file), start, end - start).split(b"\t", 1)[-1].rstrip() if end else b""


def _digests(source: Source, workers: Workers, items: list[Item]) -> Iterable[int]:
    if source.holds_images and items[0].file:
        return _hashes(Item.content, workers, items)
    # Nothing is extracted here: these regions are only read.
    return (0 if isinstance(each, InputError) else each.digest for each in source.regions(items, workers))


def _hashes(read: Callable[[Item], bytes], workers: Workers, items: list[Item]) -> Iterable[int]:
    return workers.map(partial(_hash_batch, read), items, _ITEMS_PER_BATCH)


def _hash_batch(read: Callable[[Item], bytes], items: Sequence[Item]) -> Iterator[int]:
    for item in items:
        try:
            yield digest_of(content) if (content := read(item)) else 0
        except (InputError, OSError):  # it is named and counted when its shard is written
            yield 0
