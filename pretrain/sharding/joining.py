"""Filling the plan: which of a source's items is the image of which record."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from tqdm import tqdm

import sgparse
from pretrain.common.errors import InputError, first_few
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.names import ends_alike, is_doubtful, parts_of, same_image
from pretrain.corpora.records import ReadStats, Record, coco_id_at, coco_id_in, image_id, twelve_digits_in
from pretrain.sharding.plan import Plan
from pretrain.sharding.sources import Item, Source

log = logging.getLogger(__name__)

_NAMES_KEPT = 6


def join_captions(
    plan: Plan, records: Iterable[Record], source: Source, items: Iterable[Item], account: ReadStats
) -> None:
    """The images that `records` name. Missing ones are counted, and are a fault only if all are missing."""
    for record in tqdm(records, "reading captions", leave=False, disable=None):
        _add_record(plan, record, account)
    for item in items:
        plan.add_item(item)
        account.read["images"] += 1
    plan.index_items()

    _check_row_numbers(plan, source)
    are_photographs, missing = source.holds_photographs, list[str]()
    for number, record, is_ambiguous in tqdm(plan.records(), "joining", leave=False, disable=None):
        account.read["captioned_images"] += 1
        if is_ambiguous:
            account.skip("ambiguous_images", f"{record.file}: --image_name gives several URLs this name")
        elif found := items_of(plan, record, are_photographs):
            account.read["captioned_images"] -= not _claim(plan, number, record, found, are_photographs)
        else:
            account.skipped["missing_images"] += 1
            missing = [*missing, record.file or record.url or f"id {record.id}"][:_NAMES_KEPT]
    if not len(plan):
        advice = "; if no download's URL is on record here, say how they are named with --image_name"
        raise InputError(
            f"{source}: none of the {account.read['captioned_images']:,} captioned images is here:"
            f" {first_few(missing)}{advice if record.url and not record.file else ''}"
        )
    if missing:
        log.warning("%s: lacks %d images: %s", source, account.skipped["missing_images"], first_few(missing))
    cause = "images_not_in_captions" if are_photographs else "rows_not_in_captions"
    others = set[int]()
    for record in plan.records_of_other_splits():
        with suppress(InputError):  # an image that is not taken may be ambiguous
            others.update(item for item in items_of(plan, record, are_photographs) if not plan.owner_of(item))
    account.skipped["images_of_other_splits"] += len(others)
    account.skipped[cause] += plan.unlinked_items() - len(others)


def _check_row_numbers(plan: Plan, source: Source) -> None:
    """A rule that is off by one still finds nearly every file, and puts each caption on the wrong one."""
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


def take_every_item(plan: Plan, source: Source, items: Iterable[Item], account: ReadStats) -> None:
    """Each item is an image, with the caption that it carries, if any."""
    for item in items:
        account.read["images"] += 1
        coco_id = coco_id_in(item.name) or coco_id_at(item.url)
        file = item.name if source.holds_photographs else ""
        record = Record(image_id(item.name), file, [], coco_id, place=item.place)
        if source.holds_photographs and item.length is not None:
            record = plan.record_like(item) or _with_own_id(plan, replace(record, url=item.url), account)
        record.captions = [text for text in item.captions if len(text) <= sgparse.MAX_CHARACTERS]
        for _ in item.captions[len(record.captions) :]:  # nobody can mend a caption inside a tar
            account.read["captions"] += 1
            account.skip(
                "overlong_captions",
                f"{item.place}: its caption is over {sgparse.MAX_CHARACTERS:,} characters",
            )
        plan.link(_add_record(plan, record, account), [plan.add_item(item)])
    if not len(plan):
        raise InputError(f"{source}: holds no images{_files_seen(account)}")


def take_samples(plan: Plan, samples: Iterable[tuple[Record, Item]], account: ReadStats) -> None:
    """Those that were joined once before."""
    for record, item in tqdm(samples, "reading captions", leave=False, disable=None):
        plan.link(_add_record(plan, record, account), [plan.add_item(item)])


def join_boxes(
    plan: Plan, listed: Iterable[tuple[Record, GivenBoxes]], source: Source, account: ReadStats
) -> None:
    """Of the images in the plan, only the listed ones stay."""
    plan.index_items()
    planned = len(plan)
    for record, boxes in tqdm(listed, "reading boxes", leave=False, disable=None):
        for number, item in items_of(plan, record, are_photographs=True).items():
            if item.boxes:
                raise InputError(f"{record.place}: {item.place} is listed for a second time")
            plan.set_boxes(number, boxes)
    plan.unlink_items_without_boxes()
    if not len(plan):
        raise InputError(f"{source}: none of its {planned:,} images is among those of --boxes")
    account.skipped["images_not_in_boxes"] += planned - len(plan)


def warn_unless_captioned(plan: Plan, source: Source, account: ReadStats) -> None:
    if not plan.has_captions():
        others = ", or a KEY.txt or KEY.json beside each image" * bool(account.suffixes)
        log.warning(
            f"{source}: holds no captions{_files_seen(account)}; without --captions{others},"
            " its shards cannot serve for pretraining or retrieval"
        )


def _files_seen(account: ReadStats) -> str:
    suffixes = sorted(suffix or "no suffix" for suffix in account.suffixes)
    advice = " (give tars and Parquet files as --webdataset)" * bool({".tar", ".parquet"} & account.suffixes)
    return f" among files with {first_few(suffixes, 8)}{advice}" if suffixes else ""


def _with_own_id(plan: Plan, record: Record, account: ReadStats) -> Record:
    """In tars, one URL is one image, and one key need not be: every download numbers its own from 0."""
    while plan.has_id(record.id):
        record.id += f"~{account.read['images']}"
    return record


def _add_record(plan: Plan, record: Record, account: ReadStats) -> int:
    if record.of_other_split:
        return plan.add_record(record)
    captions = [text for text in record.captions if text.strip()]
    account.read["captions"] += len(record.captions)
    account.skipped["empty_captions"] += len(record.captions) - len(captions)
    record.captions = captions
    return plan.add_record(record)


def items_of(plan: Plan, record: Record, are_photographs: bool) -> dict[int, Item]:
    """All are the same image. The closest match wins: by URL, by path, by COCO id, by bare id."""
    if record.url and not record.file:
        return plan.items_at(record.url) or plan.items_numbered(record.coco_id)
    name = record.file or record.id
    # Ids are scoped to their corpus, so a number is taken for COCO's only if nothing else names the image.
    digits = int(name) if name.isdecimal() and len(name) <= 12 else record.coco_id or twelve_digits_in(name)
    found = plan.items_named(name) or {
        number: item
        for number, item in plan.items_numbered(digits).items()
        if record.coco_id or same_image(name, item.name)
    }
    if not are_photographs:
        bare = str(twelve_digits_in(name) or image_id(name))  # the number of a COCO file
        found = found or _items_called(plan, bare)
        by_id = _items_called(plan, record.id) if record.id not in (bare, image_id(name)) else {}
        if found and by_id and found != by_id:
            raise _ambiguous(record, found | by_id)
        found = found or by_id
    names = {item.name for item in found.values()}
    pictures = {(twelve_digits_in(item.name) or item.name, item.digest) for item in found.values()}
    if len(pictures) > 1 or sum(map(is_doubtful, names)) > 1:
        raise _ambiguous(record, found)
    return found


def _items_called(plan: Plan, identifier: str) -> dict[int, Item]:
    return {n: item for n, item in plan.items_named(identifier).items() if image_id(item.name) == identifier}


def _ambiguous(record: Record, found: dict[int, Item]) -> InputError:
    names = sorted({(item.name, item.digest): item.place for item in found.values()}.values())
    return InputError(f"image {record.file or record.id} is ambiguous: it may be {' or '.join(names[:2])}")


def _claim(plan: Plan, number: int, record: Record, found: dict[int, Item], are_photographs: bool) -> bool:
    """Link a record to its items. False if it only spells the name of an earlier one in another way."""
    first, item = next(iter(found.items()))
    # The longer of two names tells more images apart.
    names = [record.file]
    if record.file and ends_alike(record.file, item.name):
        names.insert(0 if are_photographs else 1, item.name)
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
    plan.link(number, found)
    return True


def _depth(name: str) -> int:
    return len(parts_of(name))
