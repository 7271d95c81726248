"""The input file, and an output file that appears whole or not at all."""

import gzip
import io
import os
import select
import shutil
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

STANDARD_STREAM = "-"


class BadInput(Exception):
    """A mistake that the user can mend. The message says where and what."""


def is_gzip(name: str) -> bool:
    return name.lower().endswith(".gz")


@contextmanager
def open_input(name: str) -> Iterator[TextIO]:
    source = sys.stdin.fileno() if name == STANDARD_STREAM else name
    try:
        raw = gzip.open(name) if is_gzip(name) else open(source, "rb", closefd=source == name)  # noqa: SIM115
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from error
    try:
        with io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{name} is not a whole gzip file: {error}") from error


def is_paused(file: TextIO) -> bool:
    """Whether a pipe or a terminal has nothing new to read. Windows cannot tell."""
    return os.name == "posix" and not select.select([file], [], [], 0)[0]


def count_lines(name: str) -> int:
    with Path(name).open("rb") as file:
        return sum(block.count(b"\n") for block in iter(partial(file.read, 2**20), b""))


def refuse_to_overwrite(source: TextIO, output: str) -> None:
    """Compares files, not names, so that links and shell redirections are caught too."""
    try:
        destination = os.stat(sys.stdout.fileno() if output == STANDARD_STREAM else output)  # noqa: PTH116
    except OSError:
        return  # a new file, or one that open_output will explain
    if stat.S_ISREG(destination.st_mode) and os.path.samestat(destination, os.fstat(source.fileno())):
        label = "standard output" if output == STANDARD_STREAM else output
        raise BadInput(f"{label} is the input file; write to another")


@contextmanager
def open_output(name: str) -> Iterator[TextIO]:
    """A file is written under another name and renamed on success. Pipes and devices are written directly."""
    if name in (STANDARD_STREAM, "/dev/stdout"):  # which may lead to a file that is being appended to
        # Not sys.stdout itself: its last flush would fail at exit, where nothing can report it.
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="\n", closefd=False) as stream:
            yield stream
    elif Path(name).exists() and not Path(name).is_file():
        with _create(Path(name), name) as file:
            yield file
    else:
        target = Path(name).resolve()
        draft = target.with_name(f".sgparse-{os.urandom(8).hex()}.tmp")
        file = _create(draft, name)
        try:
            with file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _create(path: Path, name: str) -> TextIO:
    try:
        return path.open("w", encoding="utf-8", newline="\n")
    except OSError as error:
        raise BadInput(f"cannot write {name}: {error.strerror}") from error
