"""Photographs inside Parquet files, as the Hugging Face hub and img2dataset store them.

Parquet is read in order, but shards are written in shuffled order. So each file's images are first unpacked
into one plain file in the job's folder, each after a line of JSON that describes it.
"""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write
from pretrain.corpora.columns import COLUMNS, TableOptions, positions_of
from pretrain.corpora.img2dataset import note_of
from pretrain.corpora.layouts.caption_file import CONVERSATION_COLUMNS, captions_of
from pretrain.corpora.records import ReadStats, clean_name
from pretrain.corpora.rows import Roles
from pretrain.corpora.tables import image_columns, rows_and_images
from pretrain.sharding.sources import FileChunk, Item, Scanner, digest_of

_HUB_FILE = re.compile(r"(train|test|val|validation|dev)-\d+-of-\d+")
_COLUMNS = {
    "name": [name for name in COLUMNS["image"] if "url" not in name],
    "id": ("image_id", "img_id", "key"),
    "caption": (*COLUMNS["caption"], *CONVERSATION_COLUMNS),
}


@dataclass
class ParquetImages:
    label: str
    files: Sequence[Path]
    captions: TableOptions | None
    """Without them, the captions inside are not read."""

    def __post_init__(self) -> None:
        splits = sorted({match[1] for file in self.files if (match := _HUB_FILE.match(file.name))})
        if self.captions and "train" in splits and len(splits) > 1:
            raise InputError(
                f"{self.label}: has the splits {' and '.join(splits)}; name the files of one, as in 'train-*'"
            )

    def __str__(self) -> str:
        return self.label

    def items(self, scanner: Scanner, account: ReadStats) -> Iterator[Item]:
        unpack = partial(_unpack, scanner.folder, self.captions)
        names = scanner.scan(unpack, list(map(FileChunk, self.files)), repr(self.captions))
        for path, unpacked in zip(self.files, names, strict=True):
            with (scanner.folder / unpacked).open("rb") as file:
                for number, line in enumerate(iter(file.readline, b""), 1):
                    name, length, *rest = json.loads(line)
                    if length:
                        yield Item(name, f"{path}: row {number}", file.name, file.tell(), length, *rest)
                    elif self.captions:  # otherwise the captions tell
                        account.skipped["missing_images"] += 1
                    file.seek(length, 1)


def _unpack(folder: Path, captions: TableOptions | None, stretch: FileChunk) -> str:
    chosen = captions.chosen if captions else {}
    column = _image_column(stretch.path, chosen.get("image", ()))
    columns = _COLUMNS | {"own name": [column]} | ({} if captions else {"caption": ()})
    roles = Roles(columns, TableOptions(chosen=chosen), optional=columns, lists=["caption"])
    with (
        atomic_write(unpacked := folder / f"images-{uuid.uuid4().hex}") as temporary,
        temporary.open("wb") as file,
    ):
        for row, image in rows_and_images(stretch.path, roles, column):
            note = note_of(row.cells)._replace(captions=captions_of(row, ReadStats()))
            digest = digest_of(image := image or b"")
            name = row.get("name") or row.get("own name") or row.get("id") or f"{digest:016x}"
            file.write(json.dumps([clean_name(name), len(image), *note, digest]).encode() + b"\n")
            file.write(image)
    return unpacked.name


def _image_column(path: Path, chosen: Sequence[str]) -> str:
    columns = image_columns(path)
    if not columns:
        raise InputError(f"{path}: has no images inside; give it as --captions, with --images or --features")
    if len(chosen) < 2 and (found := positions_of(columns, chosen or ["image", "jpg"], numbered=False)):
        return columns[found[0]]
    if chosen or len(columns) > 1:
        raise InputError(f"{path}: has images in {', '.join(columns)}; choose one with --image_column")
    return columns[0]
