"""Users' text files, line by line, in the encoding that they name."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import TextIO

from pretrain.errors import InputError
from pretrain.files import reading

MAX_LINE_CHARACTERS = 1_000_000


def codec_of(encoding: str) -> str:
    try:
        "text".encode(encoding)  # also refuses codecs such as base64
    except (LookupError, UnicodeError) as error:
        raise InputError(f"--encoding {encoding}: no such text encoding") from error
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[TextIO]:
    """Without a byte order mark, and with any kind of line end read as `\\n`."""
    with reading(path):
        file = path.open(encoding=codec_of(encoding))
    with file:
        try:
            yield file
        except UnicodeError as error:
            line = _line_of(path, file, error) if isinstance(error, UnicodeDecodeError) else 1
            raise InputError(
                f"{path}: line {line} is not {encoding.upper()};"
                " name the file's encoding with --encoding, such as cp1252 or utf-16"
                " (in a recipe, data.encoding)"
            ) from error


def _line_of(path: Path, file: TextIO, error: UnicodeDecodeError) -> int:
    offset = file.buffer.tell() - len(error.object) + error.start
    with path.open("rb") as raw:
        return next((number for number, end in enumerate(accumulate(map(len, raw)), 1) if end > offset), 1)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line, with its end."""
    with opened(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(f"{path}: line {number} is longer than {MAX_LINE_CHARACTERS:,} characters")
            yield line
