"""An index: a folder with a vector for each image, which grows a part at a time. See docs/search.md.

Its files are only appended to, and the manifest, written last, says how much of them counts.
"""

import json
import logging
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.files import read_json, read_versioned_json, reading, require_empty, write_json, writing
from pretrain.model.embedder import SIGLIP, Embedder, Siglip
from pretrain.regions.catalog import without_local_paths
from pretrain.regions.types import ExtractorInfo

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST_FILE, NAMES_FILE = "manifest.json", "images.jsonl"
VECTORS_FILE, KEYS_FILE = "vectors.npy", "keys.npy"

KEY = np.dtype([("name", "<u8"), ("content", "<u8"), ("source", "<u8"), ("stamp", "<u8")])
"""An image's identity for a later run: hashes of its name and bytes, and of a file's folder and date."""

Keys = NDArray[np.void]


@dataclass
class IndexManifest:
    """The content of an index's `manifest.json`. It names no path."""

    format_version: int
    model_hash: str
    width: int
    dual_encoder: ExtractorInfo | None
    """What `siglip` stands for, if that is the model."""
    images: int = 0
    names_bytes: int = 0
    pending: int = 0
    """How many images the latest run had still to embed."""
    finished_once: bool = False
    missing_rows: list[int] = field(default_factory=list)
    """Those whose files are gone. No search finds them, and their vectors are kept in case they come back."""


@dataclass
class Index:
    """The vectors and names in an index's folder."""

    folder: Path
    manifest: IndexManifest

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def image_count(self) -> int:
        return self.manifest.images

    @staticmethod
    def exists(folder: Path) -> bool:
        path = folder / MANIFEST_FILE
        return path.is_file() and "model_hash" in read_json(path, dict[str, Any])

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Open an index, finished or not. Raises if any file holds less than the manifest says."""
        if not cls.exists(folder):
            raise InputError(
                f"{folder}: no index here; `vil-pretrain index` writes one, from images or shards"
            )
        index = cls(folder, read_versioned_json(folder / MANIFEST_FILE, IndexManifest, FORMAT_VERSION))
        if not all(0 <= row < index.image_count for row in index.manifest.missing_rows):
            raise index.damaged(MANIFEST_FILE)
        index.vectors(), index.keys()
        with reading(names := folder / NAMES_FILE):
            if index.manifest.images and names.stat().st_size < index.manifest.names_bytes:
                raise index.damaged(NAMES_FILE)
        return index

    @classmethod
    def open_finished(cls, folder: Path) -> Self:
        """Open an index to search it. One that is being brought up to date serves as it is."""
        index = cls.open(folder)
        done, pending = index.manifest.images, index.manifest.pending
        if not index.manifest.finished_once:
            raise InputError(
                f"{folder}: is unfinished, with {done:,} of its {done + pending:,} images;"
                " run the same `vil-pretrain index` again"
            )
        if pending:
            log.warning(f"{folder}: `vil-pretrain index` has yet to add {pending:,} images to these {done:,}")
        return index

    @classmethod
    def open_or_create(cls, folder: Path, model: Embedder) -> Self:
        if cls.exists(folder):
            index = cls.open(folder)
            index.check_model(model)
            return index
        require_empty(folder)
        encoder = without_local_paths(model.extractor) if isinstance(model, Siglip) else None
        index = cls(folder, IndexManifest(FORMAT_VERSION, model.fingerprint(), model.vector_width, encoder))
        index.commit()
        return index

    def check_model(self, model: Embedder) -> None:
        model.require_vectors()
        own, encoder = self.manifest.model_hash, self.manifest.dual_encoder
        if (given := model.fingerprint()) != own:
            maker = f"{SIGLIP} with {encoder.settings.get('weights')}" if encoder else "a trained one"
            raise InputError(
                f"{self}: is the index of another model ({maker}, {own[:12]})"
                f" than {model.lazy_extractor.owner}"
                f" ({given[:12]}); give that model, or write a new index"
            )

    def vectors(self) -> NDArray[np.float16]:
        return self._mapped(VECTORS_FILE, np.dtype(("<f2", (self.manifest.width,))))

    def keys(self) -> Keys:
        return self._mapped(KEYS_FILE, KEY)

    def names(self) -> Iterator[str]:
        return map(self._name, self._lines() if self.image_count else ())

    def names_at(self, rows: Collection[int]) -> dict[int, str]:
        """Look up a few names, without parsing or keeping the others."""
        return {row: self._name(line) for row, line in enumerate(self._lines()) if row in rows}

    def append(self, names: Sequence[str], keys: Keys, vectors: NDArray[np.float16]) -> None:
        """Add rows, over whatever a killed run left behind. They count from the next `commit`."""
        for name, rows in ((VECTORS_FILE, vectors), (KEYS_FILE, keys)):
            with self._updating(name) as file:
                header = np.lib.format.header_data_from_array_1_0(rows)
                header["shape"] = (self.manifest.images + len(rows), *rows.shape[1:])
                np.lib.format.write_array_header_1_0(file, header)  # NumPy pads it, so that it can grow
                file.seek(self.manifest.images * rows.dtype.itemsize * math.prod(rows.shape[1:]), os.SEEK_CUR)
                file.write(rows.tobytes())
        with self._updating(NAMES_FILE) as file:
            file.seek(self.manifest.names_bytes)
            self.manifest.names_bytes += sum(file.write(f"{json.dumps(name)}\n".encode()) for name in names)
        self.manifest.images += len(names)

    def overwrite(
        self, rows: NDArray[np.int64], keys: Keys, vectors: NDArray[np.float16] | None = None
    ) -> None:
        """Change rows in place. The keys come last, so that a killed run does it again."""
        for name, values in ((VECTORS_FILE, vectors), (KEYS_FILE, keys)):
            if values is not None and len(rows):
                with writing(self.folder / name):
                    mapped = np.load(self.folder / name, mmap_mode="r+")
                    mapped[rows] = values
                    mapped.flush()

    def commit(self) -> None:
        write_json(self.folder / MANIFEST_FILE, asdict(self.manifest))

    def damaged(self, name: str) -> InputError:
        return InputError(
            f"{self.folder / name}: is cut short or damaged; copy it again, or write a new index"
        )

    def _mapped(self, name: str, row_type: np.dtype) -> NDArray[Any]:
        """Map the rows that count. After a kill, the header may promise more than the file holds."""
        path, count = self.folder / name, self.manifest.images
        if not count:
            return np.empty(0, row_type)
        with reading(path), path.open("rb") as file:
            try:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                if np.dtype((dtype, shape[1:])) != row_type or shape[0] < count:
                    raise ValueError
                if os.fstat(file.fileno()).st_size < file.tell() + count * row_type.itemsize:
                    raise ValueError
            except (ValueError, SyntaxError, TokenError) as error:
                raise self.damaged(name) from error
            return np.memmap(file, dtype, "r", file.tell(), (count, *shape[1:]))

    def _lines(self) -> Iterator[bytes]:
        with reading(path := self.folder / NAMES_FILE), path.open("rb") as file:
            yield from islice(file, self.manifest.images)
            if file.tell() != self.manifest.names_bytes:
                raise self.damaged(NAMES_FILE)

    def _name(self, line: bytes) -> str:
        try:
            return str(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise self.damaged(NAMES_FILE) from error

    @contextmanager
    def _updating(self, name: str) -> Iterator[BinaryIO]:
        """Open a file for writing in place. It ends where the writing does, and is then on disk."""
        with writing(path := self.folder / name), path.open("r+b" if path.exists() else "wb") as file:
            yield file
            file.truncate()
            os.fsync(file.fileno())
