"""Users' text files, line by line, in the encoding that they name."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, TextIO

from pretrain.common.errors import InputError
from pretrain.common.files import parse_json, reading
from sgparse.tables import MAX_LINE_CHARACTERS

GZIP_START = b"\x1f\x8b"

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
    """Plain or gzipped, without a byte order mark, and with any kind of line end read as `\\n`."""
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
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path}: {error}") from error


def head_of(path: Path, encoding: str) -> str:
    """Enough of a text file to tell its layout."""
    with opened(path, encoding) as file:
        head = file.read(_HEAD_CHARACTERS)
    if "\0" in head[:_CHECKED_FOR_NUL]:
        raise InputError(
            f"{path}: is not {encoding.upper()} text: it has NUL characters, as UTF-16 does; {_ADVICE}"
        )
    return head


def read_document(path: Path, encoding: str, **hooks: Any) -> Any:
    """A whole JSON file at once."""
    with opened(path, encoding) as file:
        return parse_json(path, file.read(), **hooks)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line, with its end."""
    with opened(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(f"{path}: line {number} is longer than {MAX_LINE_CHARACTERS:,} characters")
            yield line.removeprefix("\ufeff")  # each of several joined files may bring one
