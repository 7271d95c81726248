"""Sources whose regions we extract: a folder of images, webdataset tars, and Parquet files."""

import logging
import posixpath
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from pretrain.common.errors import InputError, first_few
from pretrain.common.files import atomic_write
from pretrain.corpora import img2dataset
from pretrain.corpora.layouts.caption_file import CONVERSATION_COLUMNS, captions_of
from pretrain.corpora.layouts.coco_boxes import Size, ignores_exif
from pretrain.corpora.records import IMAGE_SUFFIXES, ReadStats, clean_name, without_secrets
from pretrain.corpora.rows import COLUMNS, Roles, TableOptions
from pretrain.corpora.splits import split_of_image, splits_of_files
from pretrain.corpora.tables import image_columns, rows_and_images
from pretrain.corpora.text import refuse_unread_format
from pretrain.regions.images import MAX_BYTES, ORIENTATION, decode_image, is_image, read_bytes, upright_size
from pretrain.regions.types import ExtractorInfo, Vector
from pretrain.sharding.sources import (
    ExtractedRegions,
    File,
    FileChunk,
    Item,
    Scanner,
    all_files_under,
    digest_of,
    expand,
    files_under,
    label_of,
)
from pretrain.shards.storage.bucket import RemoteFile, files_at, local_copies
from sgparse.tables import find_column
from sgparse.workers import Workers, usable_cores

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

log = logging.getLogger(__name__)

# Downloaders name images after URLs, with any suffix or none, and leave these among them.
_OTHER_SUFFIXES = frozenset(
    {".csv", ".json", ".jsonl", ".npz", ".parquet", ".tar", ".tsv", ".txt", ".xml", ".zip"}
)
_ARCHIVE_SUFFIXES = (".tar", ".parquet")
_SIDECARS_PER_BATCH = 2048
_JPEG_HEADER_BYTES = 2**17
_PARQUET_COLUMNS = {
    "name": [name for name in COLUMNS["image"] if "url" not in name],
    "id": ("image_id", "img_id", "key"),
    "caption": (*COLUMNS["caption"], *CONVERSATION_COLUMNS),
    "split": COLUMNS["split"],
}


def decode_item(item: Item, content: bytes) -> Image.Image:
    return decode_image(content, item.place, *item.details)


class ImageFolder:
    """The images under a folder, with their sidecar files. Captions are read only if given their `encoding`.

    With `any_name`, a file needs no image's suffix, as a caption file will tell which ones count.
    """

    def __init__(self, folder: Path, any_name: bool, encoding: str | None = None) -> None:
        if not folder.is_dir():
            refuse_unread_format(folder)
            raise InputError(f"{folder}: no such folder of images")
        self.folder, self.any_name, self.encoding = folder, any_name, encoding

    def __str__(self) -> str:
        return str(self.folder)

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]:
        read_sidecars = partial(_read_sidecars, self.folder, self.encoding)
        no_sidecar = img2dataset.sidecar_of({})
        others = Counter[str]()
        for files in files_under(self.folder, counts=others):
            suffixes = {name: posixpath.splitext(name)[1] for name in files}
            stats.suffixes.update(suffixes.values())
            images = dict.fromkeys(name for name in files if self._is_image(name, suffixes[name].lower()))
            samples = img2dataset.samples_among(
                zip(files, files, strict=True), () if self.any_name else images
            )
            with_sidecars = {image: beside for image, beside in samples if beside}
            read = scanner.workers.map(read_sidecars, [*with_sidecars.values()], _SIDECARS_PER_BATCH)
            sidecars = dict(zip(with_sidecars, read, strict=True))
            used = {*images, *(name for beside in with_sidecars.values() for name in beside.values())}
            others.update(suffixes[name] or "no suffix" for name in files if name not in used)
            for name in images:
                file, sidecar = str(self.folder / name), sidecars.get(name, no_sidecar)
                split = sidecar.split or split_of_image(name)
                yield Item(name, file, file, 0, None, sidecar.url, sidecar.captions, sidecar.changes, split)
        if others:
            stats.skipped["other_files"] += others.total()
            listed = first_few([f"{count:,} {suffix}" for suffix, count in others.most_common()])
            log.info("%s: left out files that are no images in a known format: %s", self, listed)

    def _is_image(self, name: str, suffix: str) -> bool:
        if suffix in _OTHER_SUFFIXES or suffix in img2dataset.SIDECAR_SUFFIXES:
            return False
        path = self.folder / name
        return self.any_name or suffix in IMAGE_SUFFIXES or (path.is_file() and is_image(path))


def _read_sidecars(folder: Path, encoding: str | None, samples: Sequence[dict[str, str]]) -> list[Any]:
    def read(name: str) -> tuple[str, bytes]:
        return str(folder / name), read_bytes(folder / name, 0, img2dataset.MAX_SIDECAR_BYTES)

    return [img2dataset.read_sidecar(files, read, encoding) for files in samples]


@dataclass
class Archives:
    """The images in webdataset tars, or inside Parquet files as the Hugging Face hub stores them."""

    label: str
    files: Sequence[File]
    captions: TableOptions | None
    """How to read the captions inside; None if they are not wanted."""

    def __str__(self) -> str:
        return self.label

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]:
        scanned = self._scan_parquet if _is_parquet(self.files[0]) else self._scan_tars
        splits = splits_of_files([Path(str(file)) for file in self.files])
        for (data, items), file, split in zip(scanned(scanner, stats), self.files, splits, strict=True):
            for item in starmap(Item, items):
                own_split = item.split or split or split_of_image(item.name)
                yield item._replace(place=f"{file}: {item.place}", file=data, split=own_split)
        stats.check_damage(self, "truncated_tars", len(self.files))

    def _scan_tars(self, scanner: Scanner, stats: ReadStats) -> Iterator[tuple[str, list[Any]]]:
        encoding = self.captions.encoding if self.captions else None
        # Looking for copies later would cost a request for each remote image.
        settings = encoding, any(isinstance(tar, RemoteFile) for tar in self.files)
        scans = scanner.scan(partial(_scan_tar, *settings), [*map(FileChunk, self.files)], repr(settings))
        for tar, (items, broken_at, suffixes, other_files) in zip(self.files, scans, strict=True):
            stats.skipped["other_files"] += other_files
            stats.suffixes.update(suffixes)
            stats.read["tars"] += 1
            if broken_at is not None:
                message = f"the rest of {tar}: it is cut short or damaged at byte {broken_at:,}"
                stats.skip("truncated_tars", f"{message}, after {len(items):,} whole samples")
            if self.captions:  # otherwise the caption file tells
                stats.skipped["missing_images"] += _failed_downloads(tar)
            yield str(tar) if isinstance(tar, Path) else tar.url.with_secrets(), items

    def _scan_parquet(self, scanner: Scanner, stats: ReadStats) -> Iterator[tuple[str, list[Any]]]:
        scanner = replace(scanner, bucket=None)  # each machine needs the unpacked images themselves
        unpack, chunks = partial(_unpack, scanner.folder, self.captions), [*map(FileChunk, self.files)]
        for unpacked, items, skipped in scanner.scan(unpack, chunks, repr(self.captions)):
            stats.skipped.update(skipped if self.captions else {})
            yield str(scanner.folder / unpacked), items


ImageFiles = ImageFolder | Archives


@contextmanager
def listed_items(source: ImageFiles) -> Iterator[Iterator[Item]]:
    """List images outside a job, where no damage is too much. Those from Parquet last only for the block."""
    with tempfile.TemporaryDirectory() as folder, Workers(usable_cores()) as workers:
        yield source.items(Scanner(Path(folder), workers), ReadStats(max_damaged=1))


class ExtractorSource:
    """A source that runs an extractor on images."""

    holds_images = True

    def __init__(self, images: ImageFiles, build_extractor: Callable[[], "Extractor"]) -> None:
        self.images = images
        self._ignores_exif: bool | None = None
        self._extractor = cache(build_extractor)  # late, so that bad input does not wait for the network

    def __str__(self) -> str:
        return str(self.images)

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]:
        return self.images.items(scanner, stats)

    def extractor_info(self) -> ExtractorInfo:
        return self._extractor().info

    def embed_captions(self, items: Sequence[Item], captions: Sequence[str]) -> Iterator[Vector]:
        return self._extractor().embed_texts(captions)

    def detect_exif_convention(self, items: Iterable[Item]) -> None:
        """Learn from the images that lie on their side whether the given boxes were drawn ignoring EXIF."""

        def sizes() -> Iterator[tuple[Size, Size, int]]:
            for item in items:
                if item.boxes and item.boxes.width:
                    with suppress(Exception):  # it is no JPEG, or is counted when its shard is written
                        header = item.content(_JPEG_HEADER_BYTES)
                        yield item.boxes[:2], *upright_size(header)

        self._ignores_exif = ignores_exif(sizes())

    def regions(self, items: Sequence[Item], workers: Workers) -> Iterator[ExtractedRegions | InputError]:
        digests = {}

        def load(number: int) -> Image.Image:
            item = items[number]
            content = item.content()
            digests[number] = digest_of(content)
            image = decode_item(item, content)
            if item.boxes:  # in place: boxes in pixels become shares only now, before the extractor uses them
                boxes[number][:] = item.boxes.shares_of(
                    image.size, item.place, image.info[ORIENTATION], self._ignores_exif
                )
            return image

        boxes = [list(item.boxes.corners) for item in items if item.boxes]
        results = self._extractor().extract([partial(load, number) for number in range(len(items))], boxes)
        for number, result in enumerate(results):
            yield result if isinstance(result, InputError) else ExtractedRegions(result, digests[number])


def image_files_at(
    folder: Path | None, patterns: Sequence[str] | None, captions: TableOptions | None = None
) -> ImageFiles | None:
    """The images in a folder, in tars or in Parquet. Their own captions are read if `captions` says how."""
    if folder and not _is_parquet(folder):
        return ImageFolder(folder, any_name=not captions, encoding=captions.encoding if captions else None)
    if not (patterns := [str(folder)] if folder else patterns):
        return None
    label = label_of(patterns)
    if not (files := [file for found in expand(patterns, _ARCHIVE_SUFFIXES) for file in _archives_at(found)]):
        raise InputError(f"{label}: holds no tars and no Parquet files")
    # img2dataset leaves a Parquet file of notes beside each tar.
    tars = [file for file in files if not _is_parquet(file)]
    if tars and captions and any(captions.chosen.values()):
        raise InputError(f"{label}: tars have no columns to choose")
    return Archives(label, tars or files, captions)


def _is_parquet(file: File) -> bool:
    return str(file).lower().endswith(".parquet")


def _archives_at(path: File) -> list[File]:
    refuse_unread_format(Path(str(path)))
    if isinstance(path, RemoteFile) or not path.is_dir():
        return [path]
    return [path / name for name in all_files_under(path) if name.lower().endswith(_ARCHIVE_SUFFIXES)]


def _failed_downloads(tar: File) -> int:
    if isinstance(tar, Path):
        return img2dataset.failed_downloads(tar.with_name(f"{tar.stem}_stats.json"))
    beside = replace(tar.url, path=f"{posixpath.splitext(tar.url.path)[0]}_stats.json")
    with suppress(InputError), local_copies(files_at([beside])) as (copy,):  # most tars have none
        return img2dataset.failed_downloads(copy)
    return 0


def _scan_tar(encoding: str | None, with_digests: bool, path: Path, _: int) -> object:
    samples, *rest = img2dataset.read_tar(path, encoding)
    items = []
    for name, offset, length, sidecar in samples:
        digest = digest_of(read_bytes(path, offset, min(length, MAX_BYTES))) if with_digests else 0
        items.append(Item(name, name, "", offset, length, *sidecar, digest))
    return items, *rest


def _unpack(folder: Path, captions: TableOptions | None, path: Path, _: int) -> object:
    """Copy a Parquet file's images into one plain file, from which they can be read in shuffled order."""
    chosen = captions.chosen if captions else {}
    column = _image_column(path, chosen.get("image", ()))
    columns = _PARQUET_COLUMNS | {"own name": [column]} | ({} if captions else {"caption": ()})
    roles = Roles(columns, TableOptions(chosen=chosen), optional=columns, lists=["caption"])
    items, stats, unpacked = [], ReadStats(), folder / f"images-{uuid.uuid4().hex}"
    with atomic_write(unpacked) as temporary, temporary.open("wb") as file:
        for number, (row, image) in enumerate(rows_and_images(path, roles, column), 1):
            if not image:
                stats.skipped["missing_images"] += 1
                continue
            sidecar = img2dataset.sidecar_of(row.cells)._replace(
                captions=captions_of(row, stats), split=row.split
            )
            digest = digest_of(image)
            name = clean_name(
                without_secrets(row.get("name") or row.get("own name") or row.get("id") or f"{digest:016x}")
            )
            items.append(Item(name, f"row {number}", "", file.tell(), len(image), *sidecar, digest))
            file.write(image)
    return unpacked.name, items, stats.skipped


def _image_column(path: Path, chosen: Sequence[str]) -> str:
    if not (columns := image_columns(path)):
        raise InputError(f"{path}: has no images inside; give it as --captions, with --images or --features")
    if len(chosen) < 2 and (position := find_column(columns, chosen or ["image", "jpg"])) is not None:
        return columns[position]
    if chosen or len(columns) > 1:
        raise InputError(f"{path}: has images in {', '.join(columns)}; choose one with --image_column")
    return columns[0]
