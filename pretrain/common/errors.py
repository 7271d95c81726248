"""Failures that end a command with one line instead of a traceback."""

import difflib
import re
from collections.abc import Iterable, Sequence


class CommandError(Exception):
    """A failure that ends a command with status 1, though the input may be fine."""

    exit_status = 1


class InputError(CommandError, ValueError):
    """Bad input, which ends a command with status 2. The message names the file, the place and the cause."""

    exit_status = 2


def refuse_url(setting: str, value: object) -> None:
    """Refuse a URL where only a path will do: it would be taken for a local folder, such as `s3:`."""
    if scheme := re.match(r"[a-zA-Z][a-zA-Z0-9+]*://", str(value)):
        advice = "; train.mirror copies a run to a bucket" * (setting == "out")
        raise InputError(f"{setting}: must be a local path, not a URL ({scheme[0]}...){advice}")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {guess}?" for guess in difflib.get_close_matches(name, list(known), n=1))


def first_few(items: Sequence[object], limit: int = 5) -> str:
    return ", ".join(map(str, items[:limit])) + (", ..." if len(items) > limit else "")


def first_line(error: BaseException) -> str:
    """The first line of a library's message, which may go on for a page."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
