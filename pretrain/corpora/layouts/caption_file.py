"""What every caption reader is given: the file, and what the user said about it."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Formatter
from urllib.parse import unquote

from pretrain.common.errors import InputError
from pretrain.corpora.columns import Columns
from pretrain.corpora.records import ReadStats, Record, coco_id_at, image_id

URL = re.compile(r"(?:https?|ftp)://", re.IGNORECASE)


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
    path: Path
    encoding: str = "utf-8"
    splits: Sequence[str] = ()
    image_name: str = ""
    """How the download of a URL was named, such as `{row0}_{crc32}`."""
    columns: Columns = field(default_factory=dict)
    """Of a table, those that the user chose."""
    companion: Path | None = None
    """The second file of a layout that has one, if the user named it."""
    account: ReadStats = field(default_factory=ReadStats)

    def record_of_url(self, place: str, url: str, row: int, captions: list[str]) -> Record:
        if self.image_name:
            fields = _name_fields(url, row)
            name = self.image_name.format_map(fields)
            other = self.image_name.format_map(fields | {"row0": row + 1, "row1": row})
            neighbour = "" if other == name else other
            return Record(image_id(name), name, captions, coco_id_at(url), url, place, neighbour=neighbour)
        digest = hashlib.sha256(url.encode(errors="replace")).hexdigest()
        return Record(digest[:16], "", captions, coco_id_at(url), url, place)
