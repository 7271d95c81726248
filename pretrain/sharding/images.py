"""Sources whose regions we extract: a folder of images, webdataset tars, and Parquet files."""

import json
import logging
import posixpath
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from PIL import Image

from pretrain.common.errors import InputError, first_few
from pretrain.common.files import atomic_write
from pretrain.corpora import img2dataset
from pretrain.corpora.layouts.caption_file import CONVERSATION_COLUMNS, captions_of
from pretrain.corpora.layouts.coco_boxes import Size, ignores_exif
from pretrain.corpora.records import IMAGE_SUFFIXES, ReadStats, clean_name, without_secrets
from pretrain.corpora.rows import COLUMNS, Roles, TableOptions, positions_of
from pretrain.corpora.splits import split_of_image, splits_of_files
from pretrain.corpora.tables import image_columns, rows_and_images
from pretrain.corpora.text import refuse_unread_format
from pretrain.regions.images import MAX_BYTES, ORIENTATION, decode_image, is_image, read_bytes, upright_size
from pretrain.regions.types import ExtractorInfo, Vector
from pretrain.sharding.sources import (
    ExtractedRegions,
    FileChunk,
    Item,
    Scanner,
    all_files_under,
    digest_of,
    expand,
    expand_urls,
    files_under,
)
from pretrain.shards.storage.bucket import RemoteFile, files_at, local_copies
from pretrain.shards.storage.location import is_url, location
from sgparse.workers import Workers, usable_cores

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

log = logging.getLogger(__name__)

Archive = Path | RemoteFile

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


class ImageFiles(Protocol):
    """Image files that can be listed."""

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]: ...


@contextmanager
def listed_items(source: ImageFiles) -> Iterator[Iterator[Item]]:
    """List images outside a job, where no damage is too much. Those from Parquet last only for the block."""
    with tempfile.TemporaryDirectory() as folder, Workers(usable_cores()) as workers:
        yield source.items(Scanner(Path(folder), workers), ReadStats(max_damaged=1))


def decode_item(item: Item, content: bytes) -> Image.Image:
    return decode_image(content, item.place, *item.details)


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


class Webdataset:
    """The images in webdataset tars, with their sidecars.

    Captions are read only if given their `encoding`.
    """

    def __init__(self, label: str, tars: Sequence[Archive], encoding: str | None) -> None:
        self.label, self.tars, self.encoding = label, tars, encoding

    def __str__(self) -> str:
        return self.label

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]:
        # Looking for copies later would cost a request for each remote image.
        with_digests = any(isinstance(tar, RemoteFile) for tar in self.tars)
        scan, settings = partial(_scan_tar, self.encoding, with_digests), repr((self.encoding, with_digests))
        results = scanner.scan(scan, _chunks(self.tars), settings, portable=True)
        for tar, split, content in zip(self.tars, _splits(self.tars), results, strict=True):
            file = str(tar) if isinstance(tar, Path) else tar.url.with_secrets()
            samples, broken_at, suffixes, other_files, digests = content
            stats.skipped["other_files"] += other_files
            stats.suffixes.update(suffixes)
            stats.read["tars"] += 1
            if broken_at is not None:
                message = f"the rest of {tar}: it is cut short or damaged at byte {broken_at:,}"
                stats.skip("truncated_tars", f"{message}, after {len(samples):,} whole samples")
            if self.encoding and (failed := _failed_downloads(tar)):  # or the captions tell
                stats.skipped["missing_images"] += failed
            for (name, offset, length, sidecar), digest in zip(samples, digests, strict=True):
                item = Item(name, f"{tar}: {name}", file, offset, length, *sidecar)
                yield item._replace(split=item.split or split or split_of_image(name), digest=digest)
        stats.check_damage(self, "truncated_tars", len(self.tars))


def _chunks(files: Sequence[Archive]) -> list[FileChunk | RemoteFile]:
    return [FileChunk(file) if isinstance(file, Path) else file for file in files]


def _splits(files: Sequence[Archive]) -> list[str]:
    return splits_of_files([Path(str(file)) for file in files])


def _failed_downloads(tar: Archive) -> int:
    if isinstance(tar, Path):
        return img2dataset.failed_downloads(tar)
    beside = replace(tar.url, path=f"{posixpath.splitext(tar.url.path)[0]}_stats.json")
    with suppress(InputError), local_copies(files_at([beside])) as (stats,):  # most tars have none
        return img2dataset.failed_downloads(stats.with_name(stats.name.replace("_stats.json", ".tar")))
    return 0


def _scan_tar(encoding: str | None, with_digests: bool, chunk: FileChunk) -> object:
    content = img2dataset.read_tar(chunk.path, encoding)
    extents = [(offset, min(length, MAX_BYTES)) for _, offset, length, _ in content.samples]
    return *content, [digest_of(read_bytes(chunk.path, *extent)) if with_digests else 0 for extent in extents]


def image_files_at(
    folder: Path | None, patterns: Sequence[str] | None, captions: TableOptions | None = None
) -> ImageFiles | None:
    """The images in a folder, in tars or in Parquet. Their own captions are read if `captions` says how."""
    encoding = captions.encoding if captions else None
    if folder and folder.suffix.lower() != ".parquet":
        return ImageFolder(folder, any_name=not captions, encoding=encoding)
    if not (patterns := [str(folder)] if folder else patterns):
        return None
    label = str(location(patterns[0]) if is_url(patterns[0]) else patterns[0]) + ", ..." * (len(patterns) > 1)
    paths = expand([pattern for pattern in patterns if not is_url(pattern)])
    files: list[Archive] = [
        *(file for path in paths for file in _archives_at(path)),
        *expand_urls(patterns, _ARCHIVE_SUFFIXES),
    ]
    if not files:
        raise InputError(f"{label}: holds no tars and no Parquet files")
    # img2dataset leaves a Parquet file of notes beside each tar.
    if tars := [file for file in files if not str(file).lower().endswith(".parquet")]:
        if captions and any(captions.chosen.values()):
            raise InputError(f"{label}: tars have no columns to choose")
        return Webdataset(label, tars, encoding)
    return ParquetImages(label, files, captions)


def _archives_at(path: Path) -> list[Path]:
    refuse_unread_format(path)
    if not path.is_dir():
        return [path]
    return [path / name for name in all_files_under(path) if name.lower().endswith(_ARCHIVE_SUFFIXES)]


@dataclass
class ParquetImages:
    """The images inside Parquet files, as the Hugging Face hub and img2dataset store them.

    Parquet is read in order, but shards are written in shuffled order. So each file's images are first
    unpacked into one plain file in the job's folder, each after a line of JSON that describes it.
    """

    label: str
    files: Sequence[Archive]
    captions: TableOptions | None
    """Without them, the captions inside are not read."""

    def __str__(self) -> str:
        return self.label

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]:
        unpack = partial(_unpack, scanner.folder, self.captions)
        names = scanner.scan(unpack, _chunks(self.files), repr(self.captions))
        for path, split, unpacked in zip(self.files, _splits(self.files), names, strict=True):
            with (scanner.folder / unpacked).open("rb") as file:
                for number, line in enumerate(iter(file.readline, b""), 1):
                    name, length, *rest = json.loads(line)
                    if length:
                        item = Item(name, f"{path}: row {number}", file.name, file.tell(), length, *rest)
                        yield item._replace(split=item.split or split or split_of_image(name))
                    elif self.captions:  # otherwise the captions tell
                        stats.skipped["missing_images"] += 1
                    file.seek(length, 1)


def _unpack(folder: Path, captions: TableOptions | None, chunk: FileChunk) -> str:
    chosen = captions.chosen if captions else {}
    column = _image_column(chunk.path, chosen.get("image", ()))
    columns = _PARQUET_COLUMNS | {"own name": [column]} | ({} if captions else {"caption": ()})
    roles = Roles(columns, TableOptions(chosen=chosen), optional=columns, lists=["caption"])
    with (
        atomic_write(unpacked := folder / f"images-{uuid.uuid4().hex}") as temporary,
        temporary.open("wb") as file,
    ):
        for row, image in rows_and_images(chunk.path, roles, column):
            sidecar = img2dataset.sidecar_of(row.cells)._replace(
                captions=captions_of(row, ReadStats()), split=row.split
            )
            digest = digest_of(image := image or b"")
            name = row.get("name") or row.get("own name") or row.get("id") or f"{digest:016x}"
            file.write(
                json.dumps([clean_name(without_secrets(name)), len(image), *sidecar, digest]).encode() + b"\n"
            )
            file.write(image)
    return unpacked.name


def _image_column(path: Path, chosen: Sequence[str]) -> str:
    columns = image_columns(path)
    if not columns:
        raise InputError(f"{path}: has no images inside; give it as --captions, with --images or --features")
    if len(chosen) < 2 and (positions := positions_of(columns, chosen or ["image", "jpg"], numbered=False)):
        return columns[positions[0]]
    if chosen or len(columns) > 1:
        raise InputError(f"{path}: has images in {', '.join(columns)}; choose one with --image_column")
    return columns[0]
