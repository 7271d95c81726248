"""Joining captions and boxes to a source's images, which fills the plan of a sharding job."""

import io
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import sgparse
from pretrain.common.errors import InputError, first_few
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.names import ends_alike, is_bare_twelve_digits, parts_of, same_image
from pretrain.corpora.records import ReadStats, Record, coco_id_at, coco_id_in, image_id, twelve_digits_in
from pretrain.corpora.splits import ALL, SplitFilter
from pretrain.regions.images import is_image, read_bytes
from pretrain.sharding.plan import Plan
from pretrain.sharding.sources import Item, Source, digest_of, progress
from sgparse.workers import Workers

log = logging.getLogger(__name__)

MAX_IDENTICAL_DOWNLOADS, MAX_IDENTICAL_FILES = 3, 10

_NAMES_KEPT = 6
_ITEMS_AT_ONCE, _ITEMS_PER_BATCH = 2**14, 2**10
_PROBED_BYTES = 2**12


def join_captions(
    plan: Plan,
    records: Iterable[Record],
    source: Source,
    items: Iterable[Item],
    stats: ReadStats,
    splits: Collection[str],
) -> None:
    """Plan the images that `records` name, in the chosen `splits`. Too many missing ones are refused."""
    by_record = SplitFilter[Record](splits, lambda record: record.split)
    records = progress("reading captions", records)
    for record, is_chosen in by_record.sort(records, "--captions", lambda: not by_record.saw_splits):
        if is_chosen:
            _add_record(plan, record, stats)
        else:
            plan.add_record_of_other_split(record)
            stats.skipped["rows_of_other_splits"] += bool(record.captions)
    for item in progress("listing images", items):
        plan.add_item(item)
        stats.read["images"] += 1
    plan.index_items()
    _check_row_numbers(plan, source)

    # Where the captions name no split, their images' folders or archives may.
    by_item = SplitFilter[_Match]([ALL] if by_record.saw_splits else splits, _Match.split)
    others = set[int]()
    for (number, record, own), is_chosen in by_item.sort(
        _matches(plan, source, stats), source, lambda: False
    ):
        if is_chosen:
            stats.read["captioned_images"] -= not _claim(plan, number, record, own, source.holds_images)
        else:
            others.update(own)
    for record in plan.records_of_other_splits():
        with suppress(InputError):  # an image that is not taken may be ambiguous
            others.update(
                item for item in items_of(plan, record, source.holds_images) if not plan.owner_of(item)
            )
    stats.skipped["images_of_other_splits"] += len(others)
    cause = "images_not_in_captions" if source.holds_images else "rows_not_in_captions"
    stats.skipped[cause] += plan.unlinked_items() - len(others)


class _Match(NamedTuple):
    """A record, and the items that are its image."""

    number: int
    record: Record
    items: dict[int, Item]

    def split(self) -> str:
        return next(iter(self.items.values())).split


def _matches(plan: Plan, source: Source, stats: ReadStats) -> Iterator[_Match]:
    """Yield each record whose image is there. At the end, refuse the corpus if too many are not."""
    missing, total, downloads = list[str](), 0, 0
    for number, record, is_ambiguous in progress("joining", plan.records()):
        stats.read["captioned_images"] += 1
        total += 1
        downloads += bool(record.url)
        if is_ambiguous:
            stats.skip("ambiguous_images", f"{record.file}: --image_name gives several URLs this name")
        elif items := items_of(plan, record, source.holds_images):
            yield _Match(number, record, items)
            continue
        else:
            stats.skipped["missing_images"] += 1
        missing = [*missing, record.file or record.url or f"id {record.id}"][:_NAMES_KEPT]
    if stats.skipped["missing_images"] + stats.skipped["ambiguous_images"] == total:
        advice = "; if no download's URL is on record here, say how they are named with --image_name"
        raise InputError(
            f"{source}: none of the {total:,} captioned images is here:"
            f" {first_few(missing)}{advice if record.url and not record.file else ''}"
        )
    for cause in ("missing_images", "ambiguous_images"):
        (stats.of_downloads() if 2 * downloads > total else stats).check_damage(source, cause, total, missing)
    if count := stats.skipped["missing_images"]:
        log.warning("%s: lacks %d images: %s", source, count, first_few(missing))


def _check_row_numbers(plan: Plan, source: Source) -> None:
    """Refuse a naming rule that is off by one: it finds nearly every file, but for the wrong captions."""
    own = other = 0
    for _, record, _ in takewhile(lambda entry: entry[1].neighbour, plan.records()):
        own += bool(plan.items_named(record.file))
        other += bool(plan.items_named(record.neighbour))
    if other > own:
        raise InputError(
            f"{source}: --image_name finds {own:,} files, but {other:,} with {{row0}} and {{row1}} exchanged;"
            " the rows seem to be numbered the other way"
        )
    if other == own > 0:
        log.warning("--image_name: {row0} and {row1} fit the files equally; check with `inspect --pictures`")


def take_every_item(
    plan: Plan, source: Source, items: Iterable[Item], stats: ReadStats, splits: Collection[str]
) -> None:
    """Plan each item as an image, with the captions that it carries.

    Images without any captions serve tasks whose own files choose among them, so by default all are taken.
    """
    has_captions = False

    def split_of(item: Item) -> str:
        nonlocal has_captions
        has_captions = has_captions or bool(item.captions)
        return item.split

    items = progress("listing images", items)
    for item, is_chosen in SplitFilter(splits, split_of).sort(
        items, source, lambda: not (splits or has_captions)
    ):
        stats.read["images"] += 1
        if not is_chosen:
            stats.skipped.update(images_of_other_splits=1, rows_of_other_splits=bool(item.captions))
            continue
        coco_id = coco_id_in(item.name) or coco_id_at(item.url)
        file = item.name if source.holds_images else ""
        record = Record(image_id(item.name), file, [], coco_id, place=item.place)
        if source.holds_images and item.length is not None:
            record = plan.record_like(item) or _with_own_id(plan, replace(record, url=item.url), stats)
        elif source.holds_images and coco_id is None and plan.has_id(record.id):
            record.id = item.name  # a phone saves IMG_1.HEIC beside IMG_1.JPG
        record.captions = [text for text in item.captions if len(text) <= sgparse.MAX_CHARACTERS]
        for _ in item.captions[len(record.captions) :]:  # nobody can mend a caption inside a tar
            stats.read["captions"] += 1
            stats.skip(
                "overlong_captions",
                f"{item.place}: its caption is over {sgparse.MAX_CHARACTERS:,} characters",
            )
        plan.link(_add_record(plan, record, stats), [plan.add_item(item)])
    if not len(plan):
        raise InputError(f"{source}: holds no images{_files_seen(stats)}")
    total = stats.read["images"] + stats.skipped["missing_images"]
    stats.of_downloads().check_damage(source, "missing_images", total)


def take_samples(plan: Plan, samples: Iterable[tuple[Record, Item]], stats: ReadStats) -> None:
    """Plan images that were joined to their captions once before."""
    for record, item in progress("reading captions", samples):
        plan.link(_add_record(plan, record, stats), [plan.add_item(item)])


def join_boxes(
    plan: Plan, listed: Iterable[tuple[Record, GivenBoxes]], source: Source, stats: ReadStats
) -> None:
    """Give the planned images their boxes, and drop those that are not listed."""
    plan.index_items()
    planned = len(plan)
    for record, boxes in progress("reading boxes", listed):
        for number, item in items_of(plan, record, are_images=True).items():
            if item.boxes:
                raise InputError(f"{record.place}: {item.place} is listed for a second time")
            plan.set_boxes(number, boxes)
    plan.unlink_items_without_boxes()
    if not len(plan):
        raise InputError(f"{source}: none of its {planned:,} images is among those of --boxes")
    stats.skipped["images_not_in_boxes"] += planned - len(plan)


def drop_placeholders(plan: Plan, source: Source, limit: int | None, workers: Workers) -> int:
    """Leave out each image that more than `limit` share byte for byte, and count those that are left out.

    Without a limit only downloads are left out, as dead links give such copies. Many others are refused.
    """
    before, least = len(plan), limit or MAX_IDENTICAL_DOWNLOADS
    # A few bytes of each show which images need to be read whole.
    _set_digests(
        plan,
        plan.linked_items(),
        lambda items: workers.map(partial(_hashes, _probe), items, _ITEMS_PER_BATCH),
    )
    _set_digests(plan, plan.identical_items(least), partial(_digests, source, workers))
    plan.unlink_identical(least, only_downloads=not limit)
    if not len(plan):
        raise InputError(f"{source}: all its {before:,} images are copies that --max_identical {least} drops")
    for _, item in () if limit else plan.identical_items(MAX_IDENTICAL_FILES):
        if not (source.holds_images and item.file) or is_image(io.BytesIO(item.content())):  # or it is damage
            raise InputError(
                f"{item.place}: more than {MAX_IDENTICAL_FILES} images have its bytes, as with a placeholder;"
                " --max_identical N leaves out every group of more than N, and a large N keeps them"
            )
    if len(plan) < before:
        log.info("%s: left out %d copies of placeholders; see --max_identical", source, before - len(plan))
    return before - len(plan)


def _set_digests(
    plan: Plan, items: Iterable[tuple[int, Item]], compute: Callable[[list[Item]], Iterable[int]]
) -> None:
    unknown = (pair for pair in progress("looking for copies", items) if not pair[1].digest)
    while some := dict(islice(unknown, _ITEMS_AT_ONCE)):
        for number, digest in zip(some, compute(list(some.values())), strict=True):
            plan.set_digest(number, digest)


def _probe(item: Item) -> bytes:
    """A few bytes that copies share: from within a whole file, or the end of a TSV row or a tar's member."""
    end = item.offset + item.length if item.length else Path(item.file).stat().st_size * 3 // 4
    start = max(item.offset, end - _PROBED_BYTES)
    return read_bytes(Path(item.file), start, end - start).split(b"\t", 1)[-1].rstrip() if end else b""


def _digests(source: Source, workers: Workers, items: list[Item]) -> Iterable[int]:
    if source.holds_images and items[0].file:
        return workers.map(partial(_hashes, Item.content), items, _ITEMS_PER_BATCH)
    # Nothing is extracted here: these regions are only read.
    return (0 if isinstance(each, InputError) else each.digest for each in source.regions(items, workers))


def _hashes(read: Callable[[Item], bytes], items: Sequence[Item]) -> Iterator[int]:
    for item in items:
        try:
            yield digest_of(content) if (content := read(item)) else 0
        except (InputError, OSError):  # it is named and counted when its shard is written
            yield 0


def warn_unless_captioned(plan: Plan, source: Source, stats: ReadStats) -> None:
    if not plan.has_captions():
        others = ", or a KEY.txt or KEY.json beside each image" * bool(stats.suffixes)
        log.warning(
            f"{source}: holds no captions{_files_seen(stats)}; without --captions{others},"
            " its shards cannot serve for pretraining or retrieval"
        )


def _files_seen(stats: ReadStats) -> str:
    suffixes = sorted(suffix or "no suffix" for suffix in stats.suffixes)
    advice = " (give tars and Parquet files as --webdataset)" * bool({".tar", ".parquet"} & stats.suffixes)
    return f" among files with {first_few(suffixes, 8)}{advice}" if suffixes else ""


def _with_own_id(plan: Plan, record: Record, stats: ReadStats) -> Record:
    """Make an id unique. In tars one key need not be one image, as every download numbers its own from 0."""
    while plan.has_id(record.id):
        record.id += f"~{stats.read['images']}"
    return record


def _add_record(plan: Plan, record: Record, stats: ReadStats) -> int:
    captions = [text for text in record.captions if text.strip()]
    stats.read["captions"] += len(record.captions)
    stats.skipped["empty_captions"] += len(record.captions) - len(captions)
    record.captions = captions
    return plan.add_record(record)


def items_of(plan: Plan, record: Record, are_images: bool) -> dict[int, Item]:
    """The items that are a record's image. The closest match wins: by URL, path, COCO id or bare id."""
    if record.url and not record.file:
        return plan.items_at(record.url) or plan.items_numbered(record.coco_id)
    name = record.file or record.id
    # Ids are scoped to their corpus, so a number is taken for COCO's only if nothing else names the image.
    digits = int(name) if name.isdecimal() and len(name) <= 12 else record.coco_id or twelve_digits_in(name)
    items = plan.items_named(name) or {
        number: item
        for number, item in plan.items_numbered(digits).items()
        if record.coco_id or same_image(name, item.name)
    }
    if not are_images:
        bare = str(twelve_digits_in(name) or image_id(name))  # the number of a COCO file
        items = items or _items_called(plan, bare)
        by_id = _items_called(plan, record.id) if record.id not in (bare, image_id(name)) else {}
        if items and by_id and items != by_id:
            raise _ambiguous(record, items | by_id)
        items = items or by_id
    names = {item.name for item in items.values()}
    distinct = {(twelve_digits_in(item.name) or item.name, item.digest) for item in items.values()}
    if len(distinct) > 1 or sum(map(is_bare_twelve_digits, names)) > 1:
        raise _ambiguous(record, items)
    return items


def _items_called(plan: Plan, identifier: str) -> dict[int, Item]:
    return {n: item for n, item in plan.items_named(identifier).items() if image_id(item.name) == identifier}


def _ambiguous(record: Record, items: dict[int, Item]) -> InputError:
    names = sorted({(item.name, item.digest): item.place for item in items.values()}.values())
    return InputError(f"image {record.file or record.id} is ambiguous: it may be {' or '.join(names[:2])}")


def _claim(plan: Plan, number: int, record: Record, items: dict[int, Item], are_images: bool) -> bool:
    """Link a record to its items. False if it only spells the name of an earlier one in another way."""
    first, item = next(iter(items.items()))
    # The longer of two names tells more images apart.
    names = [record.file]
    if record.file and ends_alike(record.file, item.name):
        names.insert(0 if are_images else 1, item.name)
    owner, other = plan.owner_of(first) or (number, None)
    if other:
        if not (
            record.coco_id == other.coco_id is not None
            or (record.file and same_image(record.file, other.file))
        ):
            both = " or ".join(f"id {each.id} ({each.file or 'no file'})" for each in (other, record))
            raise InputError(f"{item.place}: image {item.name} is ambiguous: it may be {both}")
        if record.id in (other.id, image_id(record.file)):
            plan.merge(number, owner)
            plan.rename(owner, max(other.file, record.file, key=_depth))
            return False
    if (file := max(names, key=_depth)) != record.file:
        plan.rename(number, file)
    plan.link(number, items)
    return True


def _depth(name: str) -> int:
    return len(parts_of(name))
