"""A user's own table with an image column and a caption column, in any format that `read_table` takes."""

from collections.abc import Iterator

from pretrain.common.errors import InputError
from pretrain.corpora.columns import COLUMNS, KEY, TableOptions
from pretrain.corpora.layouts import llava
from pretrain.corpora.layouts.caption_file import URL, CaptionFile
from pretrain.corpora.records import Record
from pretrain.corpora.rows import Roles
from pretrain.corpora.tables import rows_with

_COLUMNS = {"image": (*COLUMNS["image"], KEY), "caption": (*COLUMNS["caption"], *llava.COLUMNS)}


def roles_of(file: CaptionFile) -> Roles:
    columns = _COLUMNS | {"id": ("image_id",)} | ({"split": COLUMNS["split"]} if file.splits else {})
    return Roles(columns, TableOptions(file.encoding, file.columns), optional=["id"], lists=["caption"])


def read_own_table(file: CaptionFile) -> Iterator[Record]:
    roles, wanted, seen = roles_of(file), {split.casefold() for split in file.splits}, set()
    for number, row in enumerate(rows_with(file.path, roles)):
        seen.add(split := (row.get("split") or "").casefold())
        if row.is_short or not row["image"]:
            fault = "lacks a cell" if row.is_short else "names no image"
            file.account.skip("bad_lines", f"{row.place}: {fault}")
            continue
        captions = llava.captions_of(row, file.account)
        if URL.match(row["image"]):
            record = file.record_of_url(row.place, row["image"], number, captions)
        else:
            record = Record.named(row["image"], captions, row.place, row.get("id") or "")
        if wanted and split not in wanted:
            file.account.skipped["rows_of_other_splits"] += 1
            record.of_other_split = True
        yield record
    if absent := wanted - seen:
        raise InputError(f"{file.path}: no row is of the split {min(absent)}")
