"""The entries of a JSON file of any size, one at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

import ijson  # type: ignore[import-untyped]
from pydantic import TypeAdapter

from pretrain.common.errors import InputError, first_line
from pretrain.common.files import validating
from pretrain.corpora.text import opened

T = TypeVar("T")

MAX_DEPTH = 64

_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
# An escaped backslash, a whole emoji, or half of one, which ijson fails on.
_ESCAPES = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


class _Utf8Lines:
    """ijson wants UTF-8 and keeps no position. Given a line at a time, it fails on the latest one."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.line, self._line_ended = file, 1, False

    def read(self, size: int) -> bytes:
        if text := self.file.readline(size):
            self.line += self._line_ended
            while "\\" in text[-6:] and text[-1] != "\n" and (more := self.file.read(1)):
                text += more  # so that no escape is cut
            self._line_ended = text.endswith("\n")
        return (_ESCAPES.sub(lambda found: found[1] or "?", text) if "\\u" in text else text).encode()


@contextmanager
def json_events(path: Path, encoding: str) -> Iterator[Iterator[tuple[str, str, Any]]]:
    """ijson's (prefix, event, value) triples."""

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
    """Each entry of the list under `key`, or of the file's own if `key` is empty, after its place."""
    adapter = TypeAdapter(shape)
    with json_events(path, encoding) as events:
        for number, entry in enumerate(ijson.items(events, f"{key}.item".lstrip("."))):
            place = f"{path}: {key}[{number}]"
            with validating(place):
                checked = adapter.validate_python(entry)
            yield place, checked
