"""A user's own captions: a table with image and caption columns, or a JSON object keyed by image."""

from collections.abc import Iterator

import ijson  # type: ignore[import-untyped]

from pretrain.common.errors import InputError
from pretrain.corpora.columns import COLUMNS, KEY, TableOptions
from pretrain.corpora.layouts.caption_file import URL, CaptionFile
from pretrain.corpora.records import ReadStats, Record
from pretrain.corpora.rows import Roles, Row
from pretrain.corpora.tables import rows_with
from pretrain.corpora.text import json_events

CONVERSATION_COLUMNS = ("conversations",)  # LLaVA's
_COLUMNS = {"image": (*COLUMNS["image"], KEY), "caption": (*COLUMNS["caption"], *CONVERSATION_COLUMNS)}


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
        captions = captions_of(row, file.account)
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


def captions_of(row: Row, account: ReadStats) -> list[str]:
    """A row's captions, also from a conversation. A longer one answers questions, and is left out."""
    turns = cell if isinstance(cell := row.raw("caption"), list) else []
    if not turns or not all(isinstance(turn, dict) and isinstance(turn.get("value"), str) for turn in turns):
        return row.texts("caption")
    replies = [turn["value"].strip() for turn in turns if turn.get("from") in ("gpt", "assistant")]
    account.skipped["longer_conversations"] += len(replies) > 1
    return replies if len(replies) == 1 else []


def read_json_object(file: CaptionFile) -> Iterator[Record]:
    with json_events(file.path, file.encoding) as events:
        for number, (name, value) in enumerate(ijson.kvitems(events, "")):
            row = Row(f"{file.path}: {name}", {"its caption": value}, {"caption": ["its caption"]})
            if URL.match(name):
                yield file.record_of_url(row.place, name, number, row.texts("caption"))
            else:
                yield Record.named(name.strip(), row.texts("caption"), row.place)
