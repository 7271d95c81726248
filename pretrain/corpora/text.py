"""Users' files: text in the encoding that they name, JSON one entry at a time, and pickles of plain data."""

import codecs
import gzip
import io
import pickle
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn, TextIO, TypeVar

import ijson  # type: ignore[import-untyped]
from pydantic import TypeAdapter

from pretrain.common.errors import InputError, first_line
from pretrain.common.files import parse_json, reading, validating
from sgparse.tables import BadLine, numbered_lines

T = TypeVar("T")

GZIP_START = b"\x1f\x8b"
PICKLE_SUFFIXES = (".p", ".pkl", ".pickle")
MAX_DEPTH = 64

_HEAD_CHARACTERS, _CHECKED_FOR_NUL = 2**16, 16
_ADVICE = (
    "save it as UTF-8, or name a table's encoding with --encoding, such as cp1252, utf-16 or utf-16-le"
    " (in a recipe, data.encoding)"
)
_AS_FEATURES = (
    "give features as a bottom-up TSV, or as one NAME.npz for each image with x, bbox, image_w and image_h,"
    " and a table as CSV, JSON or Parquet"
)
_UNREAD_FORMATS = {
    ".xlsx .xlsm .xlsb .xls .ods": "an Excel or other workbook is not read; save the sheet as CSV UTF-8",
    ".h5 .hdf5 .hdf": f"HDF5 is not read; {_AS_FEATURES}",
    ".lmdb .mdb": f"LMDB is not read; {_AS_FEATURES}",
    ".npy": f"NumPy's .npy is not read; {_AS_FEATURES}",
    ".pkl .pickle .pt .pth": f"a pickle is not read here; {_AS_FEATURES}",
    ".arrow .feather": "Arrow is not read; save it as Parquet",
    ".zip .7z .rar .bz2 .xz .zst": "this kind of archive is not read; unpack it first",
}
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
# An escaped backslash, a whole emoji, or half of one, which ijson fails on.
_ESCAPES = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


def codec_of(encoding: str) -> str:
    try:
        "text".encode(encoding)  # also refuses codecs such as base64
    except (LookupError, UnicodeError) as error:
        raise InputError(f"--encoding {encoding}: no such text encoding") from error
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def refuse_unread_format(path: Path) -> None:
    """Name the formats that people have and no command reads, with what to do instead."""
    for suffixes, refusal in _UNREAD_FORMATS.items():
        if path.suffix.lower() in suffixes.split():
            raise InputError(f"{path}: {refusal}")


def start_of(path: Path) -> bytes:
    """The first bytes, which tell a binary format."""
    refuse_unread_format(path)
    with reading(path):
        if path.is_fifo():
            raise InputError(f"{path}: is a pipe, but must be read more than once; save it as a file")
        with path.open("rb") as file:
            return file.read(4)


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a plain or gzipped text file. Faults in reading it are reported with its name."""
    opener: Any = gzip.open if start_of(path).startswith(GZIP_START) else open
    with reading(path):
        file = opener(path, "rt", encoding=codec_of(encoding))
    with file:
        try:
            yield file
        except UnicodeError as error:
            line = 1
            if isinstance(error, UnicodeDecodeError):
                offset = file.buffer.tell() - len(error.object) + error.start
                with opener(path, "rb") as raw:
                    line = next((n for n, end in enumerate(accumulate(map(len, raw)), 1) if end > offset), 1)
            raise InputError(f"{path}: line {line} is not {encoding.upper()}; {_ADVICE}") from error
        except (BadLine, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path}: {error}") from error


def head_of(path: Path, encoding: str) -> str:
    """Read enough of a text file to tell its layout."""
    with opened(path, encoding) as file:
        head = file.read(_HEAD_CHARACTERS)
    if "\0" in head[:_CHECKED_FOR_NUL]:
        raise InputError(
            f"{path}: is not {encoding.upper()} text: it has NUL characters, as UTF-16 does; {_ADVICE}"
        )
    return head


def read_document(path: Path, encoding: str, **hooks: Any) -> Any:
    """Parse a whole JSON file at once."""
    with opened(path, encoding) as file:
        return parse_json(path, file.read(), **hooks)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield each line, with its line end."""
    with opened(path, encoding) as file:
        yield from (line for _, line in numbered_lines(file))


class _Utf8Lines:
    """Feeds ijson UTF-8 a line at a time: it keeps no position, but fails on the latest line."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.line, self._line_ended = file, 1, False

    def read(self, size: int) -> bytes:
        if text := self.file.readline(size):
            self.line += self._line_ended
            while "\\" in text[-6:] and text[-1] != "\n" and (more := self.file.read(1)):
                text += more  # so that no escape is cut
            self._line_ended = text.endswith("\n")
        return (_ESCAPES.sub(lambda match: match[1] or "?", text) if "\\u" in text else text).encode()


@contextmanager
def json_events(path: Path, encoding: str) -> Iterator[Iterator[tuple[str, str, Any]]]:
    """Stream a JSON file as ijson's (prefix, event, value) triples."""

    def shallow(events: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in events:
            if event[0] in _DEPTH_CHANGES and (depth := depth + _DEPTH_CHANGES[event[0]]) > MAX_DEPTH:
                raise InputError(f"{path}: line {lines.line}: is nested more than {MAX_DEPTH} deep")
            yield event

    with opened(path, encoding) as file:
        lines = _Utf8Lines(file)
        try:
            yield ijson.parse(shallow(ijson.basic_parse(lines)))
        except ijson.JSONError as error:
            raise InputError(f"{path}: line {lines.line}: is not valid JSON: {first_line(error)}") from error


def read_list(path: Path, encoding: str, key: str, shape: type[T]) -> Iterator[tuple[str, T]]:
    """Yield the place and the checked value of each entry of the JSON list under `key`, or at the top."""
    adapter = TypeAdapter(shape)
    with json_events(path, encoding) as events:
        for number, entry in enumerate(ijson.items(events, f"{key}.item".lstrip("."))):
            place = f"{path}: {key}[{number}]"
            with validating(place):
                checked = adapter.validate_python(entry)
            yield place, checked


class _PlainData(pickle._Unpickler):
    """An unpickler of lists, dicts, texts and numbers. The C one would allocate whatever a file claims."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code is run from a data file")


def read_pickle(path: Path) -> Any:
    with reading(path):
        content = path.read_bytes()
    try:
        return _PlainData(io.BytesIO(content), encoding="utf-8", errors="replace").load()
    except Exception as error:  # a damaged pickle raises errors of a dozen types
        raise InputError(f"{path}: is not a pickle of plain data: {error or 'it is cut short'}") from error


def read_refs(path: Path) -> list[Any]:
    """The entries of a `refs` file of RefCOCO or its kin; the caller checks their fields."""
    if not isinstance(entries := read_pickle(path), list):
        raise InputError(f"{path}: holds no list of refs")
    return entries
