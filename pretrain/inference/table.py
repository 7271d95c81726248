"""Running a model over a table of images and texts, of any length and in any order.

It lives in a temporary SQLite file. Pairs are measured image by image, so that each image is extracted
once and at once forgotten, and the results come back in the table's order.
"""

import json
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, compress, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.rng import Indices
from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.layouts.catalog import layout_of, read_captions
from pretrain.corpora.rows import Row, TableOptions, columns_for
from pretrain.corpora.tables import read_table
from pretrain.engine.ranks import Ranks
from pretrain.inference.images import Images, readable_regions
from pretrain.inference.loop import with_progress
from pretrain.inference.outputs import Arrays, write_arrays, write_table
from pretrain.model.pairs import Measure, match_odds, measure_batches
from pretrain.model.stored import StoredModel
from pretrain.regions.types import Regions, cosines
from pretrain.shards.lookup import Name
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

log = logging.getLogger(__name__)

Result = NDArray[np.float32]

_SENT_TOGETHER = 4096
_ALWAYS_PADDED = 256  # characters
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE pairs (row INTEGER PRIMARY KEY, name, text, cells);
    CREATE TABLE own_images (name INTEGER PRIMARY KEY, image);
    CREATE TABLE results (row INTEGER PRIMARY KEY, value);
"""
_OWN_PAIRS = "FROM pairs JOIN own_images USING (name) WHERE text != ''"


class Entry(NamedTuple):
    """One pair of a `PairTable`."""

    image: Name
    text: str
    cells: dict[str, Any]
    """What to give back with the result."""


class _LoadedPair(NamedTuple):
    row: int
    image: int
    text: str
    regions: Regions


class PairTable:
    """Pairs of an image and a text, and a model's results for them. `numbered` images have no names."""

    def __init__(self, entries: Iterable[Entry], source: object, *, numbered: bool = False) -> None:
        self._db, self._source, self._numbered = sqlite3.connect(""), source, numbered
        self._columns: dict[str, None] = {}
        numbers: dict[Name, int] = {}

        def stored(entry: Entry) -> tuple[int, str, str]:
            self._columns |= dict.fromkeys(entry.cells)
            cells = json.dumps(entry.cells, default=_plain)
            return numbers.setdefault(entry.image, len(numbers)), entry.text.strip(), cells

        self._db.executescript(_SCHEMA)
        self._db.executemany("INSERT INTO pairs VALUES (NULL, ?, ?, ?)", map(stored, entries))
        self._names = list(numbers)
        if not self._names:
            raise InputError(f"{source}: holds no pairs of an image and a text")

    @classmethod
    def of_table(cls, path: Path, role: str, options: TableOptions, *, whole_rows: bool = True) -> Self:
        """Read a table's rows, whole or just the image and `role`. A list of texts gives a row for each."""

        def entries(row: Row) -> Iterator[Entry]:
            for text in row.texts(role) or [""]:
                cells = row.cells if whole_rows else {"image": row["image"], role: text}
                is_listed = whole_rows and row.is_list(role)
                yield Entry(row["image"], text, cells | {row.names[role][0]: text} if is_listed else cells)

        rows = read_table(path, columns_for("image", role), options)
        return cls(chain.from_iterable(map(entries, rows)), path)

    @classmethod
    def of_captions(cls, path: Path, options: TableOptions, *, whole_rows: bool) -> Self:
        """Read a table, or a layout of `shard` that names files. COCO's ids need not be images' names."""
        file = CaptionFile(path, options.encoding, columns=options.chosen)
        if layout_of(file) not in ("coco", "flickr", "json-object"):
            return cls.of_table(path, "caption", options, whole_rows=whole_rows)
        pairs = ((record.name, text) for record in read_captions([file]) for text in record.captions)
        return cls((Entry(name, text, {"image": name, "caption": text}) for name, text in pairs), path)

    @classmethod
    def of_shards(cls, shards: Images) -> Self:
        """Pair each caption of the shards with its own image."""
        assert isinstance(shards, Shards)

        def entries() -> Iterator[Entry]:
            for image, record in enumerate(shards.records()):
                for graph in shards.graphs_of(*shards.captions_of([image])):
                    yield Entry(image, graph["text"], {"image": record.name, "caption": graph["text"]})

        return cls(entries(), shards, numbered=True)

    def __len__(self) -> int:
        return self._count("FROM pairs")

    def predict(
        self,
        model: StoredModel,
        measure: Measure,
        images: Images,
        ranks: Ranks,
        batch_size: int,
        replace: Callable[[Indices], Indices] | None = None,
        *,
        similarity: bool = False,
    ) -> dict[str, int]:
        """Give the main rank every result, and count the rows that get none.

        Call it while `running`. `replace` gives other images. `similarity` appends the cosine of the model's
        vectors to each result.
        """
        if self._numbered:
            numbers = np.array(self._names)
        else:
            numbers = ImageResolver(images).find(self._names, self._source, missing_ok=True)
        names = np.flatnonzero(numbers >= 0)
        shown = replace(numbers[names]) if replace else numbers[names]
        is_own = np.isin(shown, np.array_split(np.unique(shown), ranks.count)[ranks.rank])
        own, unreadable = zip(names[is_own].tolist(), shown[is_own].tolist(), strict=True), []

        def pairs() -> Iterator[tuple[_LoadedPair, str, Regions]]:
            wanted = list(self._column(f"SELECT DISTINCT image {_OWN_PAIRS} ORDER BY image"))
            rows = self._db.execute(f"SELECT image, row, text {_OWN_PAIRS} ORDER BY image, row")
            by_image = groupby(with_progress(rows, self._count(_OWN_PAIRS), "pair", ranks), itemgetter(0))
            for (image, group), regions in zip(by_image, readable_regions(images, wanted), strict=True):
                if regions is None:
                    unreadable.append(image)
                else:
                    yield from (
                        (_LoadedPair(row, image, text, regions), text, regions) for _, row, text in group
                    )

        self._db.executemany("INSERT INTO own_images VALUES (?, ?)", own)
        for batch, results in measure_batches(model.to(ranks.device), measure, pairs(), batch_size):
            values = results.numpy()
            if similarity:
                values = np.column_stack([values, _similarities(model, images, batch)])
            self._store((pair.row, value.tobytes()) for pair, value in zip(batch, values, strict=True))
        self._gather(ranks)
        if not (measured := ranks.gather(self._count("FROM results"))[0]):
            raise InputError(f"{self._source}: no row has both a text and an image that can be read")
        return {
            "rows": len(self),
            "rows_without_result": len(self) - measured,
            "empty_texts": self._count("FROM pairs WHERE text = ''"),
            "missing_images": len(numbers) - len(names),
            "unreadable_images": sum(ranks.gather(len(unreadable))),
            "cut_texts": model.report_cut(self._column("SELECT text FROM pairs")) if ranks.is_main else 0,
        }

    def cells(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._column("SELECT cells FROM pairs ORDER BY row"))

    def results(self) -> Iterator[Result | None]:
        values = self._column("SELECT value FROM pairs LEFT JOIN results USING (row) ORDER BY row")
        return (value and np.frombuffer(value, np.float32) for value in values)

    def write(self, path: Path, added: Sequence[str], cells_of: Callable[[Result], Sequence[object]]) -> None:
        """Write the entries' cells as a table, with the `added` columns, renamed if they have those."""
        taken, names = {column.casefold() for column in self._columns}, []
        for name in added:
            while name in taken:
                log.info(f"{self._source}: has a column {name} already, so ours is predicted_{name}")
                name = f"predicted_{name}"
            names.append(name)
        rows = (
            [*map(cells.get, self._columns), *([None] * len(names) if result is None else cells_of(result))]
            for cells, result in zip(self.cells(), self.results(), strict=True)
        )
        write_table(path, [*self._columns, *names], rows)

    def write_vectors(self, path: Path, width: int) -> None:
        """Write an .npz of the entries' cells, which are text, and `vector`. A missing result is NaN.

        NumPy pads texts to the longest. So one far longer than the rest is cut in its column, and stored
        whole under a name such as `caption.17`.
        """
        arrays: Arrays = {}
        for name in self._columns:
            lengths = np.fromiter((len(cells[name]) for cells in self.cells()), np.int64)
            limit = min(lengths.max(), max(_ALWAYS_PADDED, 4 * int(lengths.mean())))
            arrays[name] = f"U{limit}", (len(self),), map(itemgetter(name), self.cells())
            for row, cells in compress(enumerate(self.cells()), lengths > limit):
                arrays[f"{name}.{row}"] = f"U{lengths[row]}", (), [cells[name]]
            if long := (lengths > limit).sum():
                log.info(f"{path}: {long:,} texts are cut at {limit} characters, and whole in `{name}.ROW`")
        vectors = (np.full(width, np.nan) if result is None else result for result in self.results())
        write_arrays(path, arrays | {"vector": ("f4", (len(self), width), vectors)})

    def _column(self, query: str) -> Iterator[Any]:
        return map(itemgetter(0), self._db.execute(query))

    def _count(self, clause: str) -> int:
        return next(self._column(f"SELECT count(*) {clause}"))

    def _store(self, results: Iterable[tuple[int, bytes]]) -> None:
        self._db.executemany("INSERT INTO results VALUES (?, ?)", results)

    def _gather(self, ranks: Ranks) -> None:
        """Send the results to the main rank in pieces, as the ranks may share no folder."""
        own = self._db.execute("SELECT row, value FROM results WHERE ?", [not ranks.is_main])
        while any(pieces := ranks.gather(own.fetchmany(_SENT_TOGETHER))):
            if ranks.is_main:
                self._store(result for piece in pieces for result in piece)


def log_odds_of(
    model: StoredModel, pairs: Iterable[tuple[int, str]], images: Images, ranks: Ranks, batch_size: int
) -> tuple[Iterator[float | None], int]:
    """Run the matching head on pairs of an image's number and a text, and count the unreadable images.

    Only the main rank gets all the results. A pair whose image cannot be read has None.
    """
    table = PairTable((Entry(image, text, {}) for image, text in pairs), images, numbered=True)
    unreadable = table.predict(model, match_odds, images, ranks, batch_size)["unreadable_images"]
    return (None if odds is None else odds.item() for odds in table.results()), unreadable


def _similarities(model: Any, images: Images, pairs: Sequence[_LoadedPair]) -> Result:
    """Compare each pair's vectors. A caption that the shards hold spares the encoder's text tower."""
    _, numbers, texts, regions = zip(*pairs, strict=True)
    stored = images.caption_vectors_of(sorted(set(numbers))) if isinstance(images, Shards) else None
    return cosines(model.vectors_of_regions(regions), model.vectors_of_texts(texts, stored))


def _plain(value: object) -> object:
    """Convert a cell of JSON or Parquet that `json` cannot write."""
    return float(value) if isinstance(value, Decimal) else str(value)
