"""Sources whose regions we extract: a folder of photographs, and webdataset tars."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Protocol

from PIL import Image

from pretrain.corpora.account import Account
from pretrain.corpora.img2dataset import MAX_NOTE_BYTES, Note, failed_downloads, read_note, read_tar
from pretrain.corpora.records import IMAGE_SUFFIXES, without_image_suffix
from pretrain.errors import InputError
from pretrain.regions.images import decode_image, read_bytes
from pretrain.regions.types import ExtractorInfo
from pretrain.sharding.sources import Found, Item, Scanner, Stretch, digest_of, expand, files_under
from sgparse.workers import Workers

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor


log = logging.getLogger(__name__)

# Downloaders name images after URLs, with any suffix or none, and leave these among them.
_OTHER_SUFFIXES = frozenset(
    {".csv", ".json", ".jsonl", ".npz", ".parquet", ".tar", ".tsv", ".txt", ".xml", ".zip"}
)
_NOTES_PER_BATCH = 2048


class Photographs(Protocol):
    def items(self, scanner: Scanner, account: Account) -> Iterator[Item]: ...


def decode_item(item: Item, content: bytes) -> Image.Image:
    return decode_image(content, item.place, *item.details)


class Extraction:
    holds_photographs = True

    def __init__(self, photographs: Photographs, build_extractor: Callable[[], "Extractor"]) -> None:
        self.photographs = photographs
        self._extractor = cache(build_extractor)  # late, so that bad input does not wait for the network

    def __str__(self) -> str:
        return str(self.photographs)

    def items(self, scanner: Scanner, account: Account) -> Iterator[Item]:
        return self.photographs.items(scanner, account)

    def describe(self) -> ExtractorInfo:
        return self._extractor().info

    def regions(self, items: Sequence[Item], workers: Workers) -> Iterator[Found | InputError]:
        digests = {}

        def load(number: int) -> Image.Image:
            item = items[number]
            content = item.content()
            digests[number] = digest_of(content)
            image = decode_item(item, content)
            if item.boxes and image.width == item.boxes.height != item.boxes.width == image.height:
                raise InputError(f"{item.place}: its boxes were drawn on it lying on its side")
            if item.boxes:  # in place: boxes in pixels become shares only now, before the extractor uses them
                boxes[number][:] = item.boxes.shares_of(image.size, item.place)
            return image

        boxes = [list(item.boxes.corners) for item in items if item.boxes]
        results = self._extractor().extract([partial(load, number) for number in range(len(items))], boxes)
        for number, result in enumerate(results):
            yield result if isinstance(result, InputError) else Found(result, digests[number])


class ImageFolder:
    def __init__(self, folder: Path, any_name: bool) -> None:
        """With `any_name`, a file needs no image's suffix, as the captions will tell which ones count."""
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder of images")
        self.folder, self.any_name = folder, any_name

    def __str__(self) -> str:
        return str(self.folder)

    def items(self, scanner: Scanner, account: Account) -> Iterator[Item]:
        for files in files_under(self.folder):
            names = list(filter(self._is_image, files))
            noted = {name.removesuffix(".json") for name in files if name.endswith(".json")}
            paths = [
                f"{self.folder}/{stem}.json" for stem in map(without_image_suffix, names) if stem in noted
            ]
            notes = scanner.workers.map(_read_notes, paths, _NOTES_PER_BATCH)
            for name in names:
                note = next(notes) if without_image_suffix(name) in noted else Note()
                file = str(self.folder / name)
                yield Item(name, file, file, url=note.url, details=(note.original_size, note.orientation))

    def _is_image(self, name: str) -> bool:
        suffix = PurePosixPath(name).suffix.lower()
        return suffix not in _OTHER_SUFFIXES if self.any_name else suffix in IMAGE_SUFFIXES


def _read_notes(paths: Sequence[str]) -> list[Note]:
    return [read_note(read_bytes(Path(path), 0, MAX_NOTE_BYTES)) for path in paths]


class Webdataset:
    def __init__(self, patterns: Sequence[str], encoding: str | None) -> None:
        """`encoding` is that of the captions inside. Without one, they are not read."""
        self.patterns, self.encoding = patterns, encoding
        self.tars = [
            tar
            for path in expand(patterns)
            for tar in (sorted(path.glob("[!.]*.tar")) if path.is_dir() else [path])
        ]
        if not self.tars:
            raise InputError(f"{self}: holds no tars")

    def __str__(self) -> str:
        return self.patterns[0] + ", ..." * (len(self.patterns) > 1)

    def items(self, scanner: Scanner, account: Account) -> Iterator[Item]:
        stretches = [Stretch(tar) for tar in self.tars]
        findings = scanner.scan(partial(_scan_tar, self.encoding), stretches, str(self.encoding))
        for tar, (samples, broken_at) in zip(self.tars, findings, strict=True):
            account.read["tars"] += 1
            if broken_at is not None:
                message = f"the rest of {tar}: it is cut short or damaged at byte {broken_at:,}"
                account.skip("truncated_tars", f"{message}, after {len(samples):,} whole samples")
            if self.encoding and (failed := failed_downloads(tar)):  # otherwise the captions tell
                account.skipped["missing_images"] += failed
            for name, *rest in samples:
                yield Item(name, f"{tar}: {name}", str(tar), *rest)
        account.check_damage(self, "truncated_tars", len(self.tars))
        if self.encoding and account.read["images"] and not account.read["captions"]:
            log.warning("%s: holds no captions; without --captions, its shards will serve VQA only", self)


def _scan_tar(encoding: str | None, stretch: Stretch) -> tuple[list[Any], int | None]:
    samples, broken_at = read_tar(stretch.path, encoding)
    return [
        (*where, note.url, note.caption, (note.original_size, note.orientation)) for *where, note in samples
    ], broken_at


def photographs_at(folder: Path | None, tars: Sequence[str] | None) -> Photographs | None:
    """To be looked at, so whatever their names, and without their captions."""
    if folder:
        return ImageFolder(folder, any_name=True)
    return Webdataset(tars, encoding=None) if tars else None
