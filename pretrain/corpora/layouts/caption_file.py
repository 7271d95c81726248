"""A caption file with what the user said about it, and the readers of users' own layouts."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from string import Formatter
from urllib.parse import unquote

import ijson  # type: ignore[import-untyped]

from pretrain.common.errors import InputError
from pretrain.corpora.records import ReadStats, Record, coco_id_at, image_id, without_secrets
from pretrain.corpora.rows import COLUMNS, KEY, Columns, Roles, Row, TableOptions
from pretrain.corpora.tables import rows_with
from pretrain.corpora.text import json_events

URL = re.compile(r"(?:https?|ftp)://", re.IGNORECASE)
CONVERSATION_COLUMNS = ("conversations",)  # LLaVA's
_COLUMNS = {"image": (*COLUMNS["image"], KEY), "caption": (*COLUMNS["caption"], *CONVERSATION_COLUMNS)}


def _name_fields(url: str, row: int) -> dict[str, str | int]:
    encoded = url.encode(errors="replace")
    return {
        "basename": unquote(re.split("[?#]", url)[0].rpartition("/")[2]),
        "crc32": zlib.crc32(encoded),
        **{name: hashlib.new(name, encoded).hexdigest() for name in ("md5", "sha1", "sha256")},
        "row0": row,
        "row1": row + 1,
    }


def check_image_name(rule: str) -> None:
    fields = _name_fields("", 0)
    try:
        used = {name for _, name, _, _ in Formatter().parse(rule) if name is not None}
        if not used or not used <= fields.keys():
            raise ValueError(f"its fields must be among {', '.join(f'{{{name}}}' for name in fields)}")
        rule.format_map(fields)
    except (ValueError, LookupError) as error:
        raise InputError(f"--image_name {rule}: {error}") from error


@dataclass(frozen=True)
class CaptionFile:
    """A file of captions, and how to read it."""

    path: Path
    encoding: str = "utf-8"
    image_name: str = ""
    """How the download of a URL was named, such as `{row0}_{crc32}`."""
    columns: Columns = field(default_factory=dict)
    """The columns that the user chose, if it is a table."""
    companion: Path | None = None
    """The second file of a layout that has one, if the user named it."""
    stats: ReadStats = field(default_factory=ReadStats)

    def record(self, place: str, name: str, row: int, captions: list[str], identifier: str = "") -> Record:
        """Make the record of a file's name, or of a URL's download. `row` counts from 0."""
        if not URL.match(name):
            return Record.named(name, captions, place, identifier)
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
        record = Record(digest[:16], "", captions, coco_id_at(name), without_secrets(name), place)
        if self.image_name:
            fields = _name_fields(name, row)
            record.file = self.image_name.format_map(fields)
            other = self.image_name.format_map(fields | {"row0": row + 1, "row1": row})
            record.id, record.neighbour = image_id(record.file), "" if other == record.file else other
        return record


def roles_of(file: CaptionFile) -> Roles:
    columns = _COLUMNS | {"id": ("image_id",), "split": COLUMNS["split"]}
    return Roles(
        columns, TableOptions(file.encoding, file.columns), optional=["id", "split"], lists=["caption"]
    )


def read_own_table(file: CaptionFile) -> Iterator[Record]:
    """Read a table with columns for the image and the caption."""
    for number, row in enumerate(rows_with(file.path, roles_of(file))):
        if row.is_short or not row["image"]:
            fault = "lacks a cell" if row.is_short else "names no image"
            file.stats.skip("bad_lines", f"{row.place}: {fault}")
            continue
        record = file.record(
            row.place, row["image"], number, captions_of(row, file.stats), row.get("id") or ""
        )
        record.split = row.split
        yield record


def captions_of(row: Row, stats: ReadStats) -> list[str]:
    """A row's captions, also from a conversation. A longer one answers questions, and is left out."""
    turns = cell if isinstance(cell := row.raw("caption"), list) else []
    if not turns or not all(isinstance(turn, dict) and isinstance(turn.get("value"), str) for turn in turns):
        return row.texts("caption")
    replies = [turn["value"].strip() for turn in turns if turn.get("from") in ("gpt", "assistant")]
    stats.skipped["longer_conversations"] += len(replies) > 1
    return replies if len(replies) == 1 else []


def read_json_object(file: CaptionFile) -> Iterator[Record]:
    """Read a JSON object that gives each image's name its captions."""
    with json_events(file.path, file.encoding) as events:
        for number, (name, value) in enumerate(ijson.kvitems(events, "")):
            place = f"{file.path}: {without_secrets(name)}"
            row = Row(place, {"its caption": value}, {"caption": ["its caption"]})
            yield file.record(place, name.strip(), number, row.texts("caption"))
