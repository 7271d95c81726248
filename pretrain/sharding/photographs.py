"""Sources whose regions we extract: a folder of photographs, webdataset tars, and Parquet files."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Protocol

from PIL import Image

from pretrain.common.errors import InputError
from pretrain.corpora import img2dataset
from pretrain.corpora.columns import TableOptions
from pretrain.corpora.records import IMAGE_SUFFIXES, ReadStats
from pretrain.corpora.text import refuse_unread_format
from pretrain.regions.images import decode_image, read_bytes
from pretrain.regions.types import ExtractorInfo, Vector
from pretrain.sharding.parquet_images import ParquetImages
from pretrain.sharding.sources import (
    ExtractedRegions,
    FileChunk,
    Item,
    Scanner,
    all_files_under,
    digest_of,
    expand,
    files_under,
)
from sgparse.workers import Workers, usable_cores

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor


# Downloaders name images after URLs, with any suffix or none, and leave these among them.
_OTHER_SUFFIXES = frozenset(
    {".csv", ".json", ".jsonl", ".npz", ".parquet", ".tar", ".tsv", ".txt", ".xml", ".zip"}
)
_NOTES_PER_BATCH = 2048


class Photographs(Protocol):
    def items(self, scanner: Scanner, account: ReadStats) -> Iterator[Item]: ...


@contextmanager
def listed_items(source: Photographs) -> Iterator[Iterator[Item]]:
    """Outside a job, where no damage is too much. Those unpacked from Parquet last only for the block."""
    with tempfile.TemporaryDirectory() as findings, Workers(usable_cores()) as workers:
        yield source.items(Scanner(Path(findings), workers), ReadStats(max_damaged=1))


def decode_item(item: Item, content: bytes) -> Image.Image:
    return decode_image(content, item.place, *item.details)


class Extraction:
    holds_photographs = True

    def __init__(self, photographs: Photographs, build_extractor: Callable[[], "Extractor"]) -> None:
        self.photographs = photographs
        self._extractor = cache(build_extractor)  # late, so that bad input does not wait for the network

    def __str__(self) -> str:
        return str(self.photographs)

    def items(self, scanner: Scanner, account: ReadStats) -> Iterator[Item]:
        return self.photographs.items(scanner, account)

    def extractor_info(self) -> ExtractorInfo:
        return self._extractor().info

    def embed_captions(self, items: Sequence[Item], captions: Sequence[str]) -> Iterator[Vector]:
        return self._extractor().embed_texts(captions)

    def regions(self, items: Sequence[Item], workers: Workers) -> Iterator[ExtractedRegions | InputError]:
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
            yield result if isinstance(result, InputError) else ExtractedRegions(result, digests[number])


class ImageFolder:
    def __init__(self, folder: Path, any_name: bool, encoding: str | None = None) -> None:
        """With `any_name`, a file needs no image's suffix, as the captions will tell which ones count.

        `encoding` is that of the captions beside the images. Without one, they are not read.
        """
        if not folder.is_dir():
            refuse_unread_format(folder)
            raise InputError(f"{folder}: no such folder of images")
        self.folder, self.any_name, self.encoding = folder, any_name, encoding

    def __str__(self) -> str:
        return str(self.folder)

    def items(self, scanner: Scanner, account: ReadStats) -> Iterator[Item]:
        read_notes, no_note = partial(_read_notes, self.folder, self.encoding), img2dataset.note_of({})
        for files in files_under(self.folder):
            account.suffixes.update(PurePosixPath(name).suffix for name in files)
            samples = img2dataset.samples_among(zip(files, files, strict=True))
            noted = {image: others for image, others in samples if others}
            found = scanner.workers.map(read_notes, list(noted.values()), _NOTES_PER_BATCH)
            notes = dict(zip(noted, found, strict=True))
            for name in filter(self._is_image, files):
                file = str(self.folder / name)
                yield Item(name, file, file, 0, None, *notes.get(name, no_note))

    def _is_image(self, name: str) -> bool:
        suffix = PurePosixPath(name).suffix.lower()
        return suffix not in _OTHER_SUFFIXES if self.any_name else suffix in IMAGE_SUFFIXES


def _read_notes(folder: Path, encoding: str | None, samples: Sequence[dict[str, str]]) -> list[Any]:
    def read(name: str) -> tuple[str, bytes]:
        return str(folder / name), read_bytes(folder / name, 0, img2dataset.MAX_NOTE_BYTES)

    return [img2dataset.read_note(files, read, encoding) for files in samples]


class Webdataset:
    def __init__(self, label: str, tars: Sequence[Path], encoding: str | None) -> None:
        """`encoding` is that of the captions inside. Without one, they are not read."""
        self.label, self.tars, self.encoding = label, tars, encoding

    def __str__(self) -> str:
        return self.label

    def items(self, scanner: Scanner, account: ReadStats) -> Iterator[Item]:
        stretches = [FileChunk(tar) for tar in self.tars]
        findings = scanner.scan(partial(_scan_tar, self.encoding), stretches, f"captions in {self.encoding}")
        for tar, (samples, broken_at, suffixes) in zip(self.tars, findings, strict=True):
            account.suffixes.update(suffixes)
            account.read["tars"] += 1
            if broken_at is not None:
                message = f"the rest of {tar}: it is cut short or damaged at byte {broken_at:,}"
                account.skip("truncated_tars", f"{message}, after {len(samples):,} whole samples")
            if self.encoding and (failed := img2dataset.failed_downloads(tar)):  # or the captions tell
                account.skipped["missing_images"] += failed
            for name, offset, length, note in samples:
                yield Item(name, f"{tar}: {name}", str(tar), offset, length, *note)
        account.check_damage(self, "truncated_tars", len(self.tars))


def _scan_tar(encoding: str | None, stretch: FileChunk) -> object:
    return img2dataset.read_tar(stretch.path, encoding)


def photographs_at(
    folder: Path | None, patterns: Sequence[str] | None, captions: TableOptions | None = None
) -> Photographs | None:
    """A folder, or tars or Parquet files. Their own captions are read only if `captions` says how."""
    encoding = captions.encoding if captions else None
    if folder and folder.suffix.lower() != ".parquet":
        return ImageFolder(folder, any_name=not captions, encoding=encoding)
    if not (patterns := [str(folder)] if folder else patterns):
        return None
    label = patterns[0] + ", ..." * (len(patterns) > 1)
    files = [file for path in expand(patterns) for file in _archives_at(path)]
    if not files:
        raise InputError(f"{label}: holds no tars and no Parquet files")
    # img2dataset leaves a Parquet file of notes beside each tar.
    if tars := [file for file in files if file.suffix.lower() != ".parquet"]:
        if captions and any(captions.chosen.values()):
            raise InputError(f"{label}: tars have no columns to choose")
        return Webdataset(label, tars, encoding)
    return ParquetImages(label, files, captions)


def _archives_at(path: Path) -> list[Path]:
    refuse_unread_format(path)
    if not path.is_dir():
        return [path]
    return [path / name for name in all_files_under(path) if name.lower().endswith((".tar", ".parquet"))]
