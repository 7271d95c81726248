"""Sources of regions that someone else extracted: bottom-up TSVs, and one npz file per image."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from pretrain.common.errors import CommandError, InputError
from pretrain.corpora.records import ReadStats
from pretrain.corpora.splits import split_of_image, splits_of_files
from pretrain.corpora.text import GZIP_START, refuse_unread_format, start_of
from pretrain.regions.importers import (
    FeatureRow,
    Line,
    describe_import,
    name_in,
    read_npz,
    read_tsv_row,
    scan_lines,
)
from pretrain.regions.types import ExtractorInfo
from pretrain.sharding.sources import (
    ExtractedRegions,
    FileChunk,
    Item,
    Scanner,
    Source,
    all_files_under,
    digest_of,
)
from sgparse.workers import Workers

CHUNK_BYTES = 2**28
_ROWS_PER_BATCH = 32
_TSV_NAME = re.compile(r".*\.tsv(\.\d+)?", re.IGNORECASE)
_NPZ_NAME = re.compile(r"(.*)\.npz", re.IGNORECASE)


class FeatureFiles(Source):
    """A source that imports feature files."""

    holds_images = False

    def __init__(
        self, label: str, paths: Sequence[Path], name: str, class_names: list[str], attribute_names: list[str]
    ) -> None:
        self.label, self.paths = label, paths
        self.tables: list[Path] = []
        for path in self.paths:
            refuse_unread_format(path)
            if path.is_dir():
                self.tables += [path / file for file in all_files_under(path) if _TSV_NAME.fullmatch(file)]
            elif start_of(path).startswith((b"PAR1", GZIP_START)):
                raise InputError(
                    f"{path}: is Parquet or gzipped; features are read from plain TSVs and npz files"
                )
            elif not _NPZ_NAME.fullmatch(path.name):
                self.tables.append(path)
        if not next(self._first_items(), None):
            for folder in filter(Path.is_dir, self.paths):
                for file in all_files_under(folder):
                    refuse_unread_format(folder / file)
        self.info = describe_import(self, map(_read, self._first_items()), name, class_names, attribute_names)

    def __str__(self) -> str:
        return self.label

    def extractor_info(self) -> ExtractorInfo:
        return self.info

    def items(self, scanner: Scanner, stats: ReadStats) -> Iterator[Item]:
        starts = {path: range(0, path.stat().st_size, CHUNK_BYTES) for path in self.tables}
        chunks = [FileChunk(path, start) for path in starts for start in starts[path]]
        scans = scanner.scan(partial(_scan, CHUNK_BYTES), chunks)
        for path, split in zip(starts, splits_of_files(list(starts)), strict=True):
            yield from _items_of_lines(path, chain.from_iterable(islice(scans, len(starts[path]))), split)
        yield from self._items_of_archives()

    def regions(self, items: Sequence[Item], workers: Workers) -> Iterator[ExtractedRegions | InputError]:
        return workers.map(partial(_decode, self.info), items, _ROWS_PER_BATCH)

    def _first_items(self) -> Iterator[Item]:
        for path in self.tables:
            yield from _items_of_lines(path, scan_lines(path, 0, CHUNK_BYTES))
        yield from self._items_of_archives()

    def _items_of_archives(self) -> Iterator[Item]:
        for path, split in zip(self.paths, splits_of_files(self.paths), strict=True):
            folder, files = (path, all_files_under(path)) if path.is_dir() else (path.parent, [path.name])
            for match in filter(None, map(_NPZ_NAME.fullmatch, files)):
                file = str(folder / match[0])  # its own name is an image's, and names no split
                yield Item(match[1], file, file, split=(path.is_dir() and split) or split_of_image(match[1]))


def _scan(length: int, path: Path, start: int) -> list[Line]:
    return list(scan_lines(path, start, start + length))


def _items_of_lines(path: Path, lines: Iterable[Line], split: str = "") -> Iterator[Item]:
    for number, (name, offset, length) in enumerate(lines, 1):
        if name is not None:
            yield Item(name, f"{path}: line {number}", str(path), offset, length, split=split)


def _read(item: Item) -> FeatureRow | InputError:
    is_archive = item.length is None
    # A TSV that fails to be read is not one bad row: the job stops, and can be resumed.
    line = b"" if is_archive else item.content()
    if not is_archive and (len(line), name_in(line)) != (item.length, item.name):
        raise CommandError(f"{item.place}: the file has changed since it was scanned")
    try:
        return read_npz(item.content(), item.place) if is_archive else read_tsv_row(line, item.place)
    except InputError as error:
        return error


def _decode(info: ExtractorInfo, items: Sequence[Item]) -> Iterator[ExtractedRegions | InputError]:
    for row in map(_read, items):
        try:
            if isinstance(row, InputError):
                raise row
            regions = row.regions(info)
            yield ExtractedRegions(regions, digest_of(regions.features.tobytes()))
        except InputError as error:
            yield error
