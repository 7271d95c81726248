"""Joining records to their regions and graphs, with an account of what had to be left out."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import sgparse
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.errors import InputError, first_few
from pretrain.regions.tsv import FeatureRow, FeatureTable
from pretrain.regions.types import Regions
from pretrain.shards.lookup import ImageLookup
from pretrain.shards.writer import Sample

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

log = logging.getLogger(__name__)

_IMAGES_PARSED_TOGETHER = 128


def present_in_folder(records: list[Record], folder: Path, skipped: Counter[str]) -> list[Record]:
    present: list[Record] = []
    missing: list[str] = []
    for record in records:
        if os.path.isfile(folder / record.file):  # noqa: PTH113 (Path's raises on an overlong name)
            present.append(record)
        else:
            missing.append(record.file or f"id {record.id} (no file_name)")
    if not present:
        wanted = f"none of the {len(missing)} images is here: {first_few(missing)}"
        raise InputError(f"{folder}: {wanted if missing else 'no images'}")
    if missing:
        log.warning("%s: skipped %d missing images: %s", folder, len(missing), first_few(missing))
        skipped["missing_images"] = len(missing)
    return present


def from_images(
    records: list[Record], folder: Path, extractor: "Extractor", skipped: Counter[str]
) -> Iterator[tuple[Record, Regions]]:
    results = extractor.extract([folder / record.file for record in records])
    for record, regions in zip(records, results, strict=True):
        if isinstance(regions, InputError):
            log.warning("skipped %s", regions)
            skipped["unreadable_images"] += 1
        else:
            yield record, regions
    if skipped["unreadable_images"] == len(records):
        raise InputError(f"{folder}: none of the {len(records)} images could be read")


def from_features(
    records: list[Record] | None, table: FeatureTable, skipped: Counter[str]
) -> Iterator[tuple[Record, Regions]]:
    """The rows that `records` name, by file name or by id; without records, every row."""
    lookup = None if records is None else ImageLookup(records)
    written: set[str] = set()

    def skip(reason: object) -> None:
        log.warning("skipped %s", reason)
        skipped["bad_rows"] += 1

    for row in table.rows():
        if isinstance(row, InputError):
            skip(row)
        elif (record := _record_of(row, lookup)) is None:
            skipped["rows_not_in_captions"] += 1
        elif record.id in written:
            skip(f"{row.place}: a second row for image {row.name}")
        else:
            try:
                regions = table.decode(row)
            except InputError as error:
                skip(error)
            else:
                written.add(record.id)
                yield record, regions

    missing = [record.id for record in records or [] if record.id not in written]
    if not written:
        wanted = f" for any captioned image ({first_few(missing)})" if missing else ""
        raise InputError(f"{table.files[0]}: no usable row{wanted}")
    if missing:
        log.warning("skipped %d images that have no features: %s", len(missing), first_few(missing))
        skipped["missing_images"] = len(missing)


def _record_of(row: FeatureRow, lookup: ImageLookup | None) -> Record | None:
    if lookup is None:
        return Record(image_id(row.name), coco_id=coco_id_in(row.name))
    try:
        number = lookup.find(row.name)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error
    return None if number is None else lookup.records[number]


def with_graphs(images: Iterable[tuple[Record, Regions]], skipped: Counter[str]) -> Iterator[Sample]:
    remaining = iter(images)
    while chunk := list(islice(remaining, _IMAGES_PARSED_TOGETHER)):
        captions = [[text for text in record.captions if text.strip()] for record, _ in chunk]
        graphs = sgparse.parse_many(text for texts in captions for text in texts)
        for (record, regions), texts in zip(chunk, captions, strict=True):
            if empty := len(record.captions) - len(texts):
                skipped["empty_captions"] += empty
            yield Sample(record, regions, list(islice(graphs, len(texts))))
