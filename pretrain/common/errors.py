"""Failures that end a command with one line instead of a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class CommandError(Exception):
    """The work cannot go on, though the input may be fine."""

    exit_status = 1


class InputError(CommandError, ValueError):
    """A file or a setting is at fault. The message names it, the place and the cause."""

    exit_status = 2


def did_you_mean(name: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {guess}?" for guess in difflib.get_close_matches(name, list(known), n=1))


def first_few(items: Sequence[object], limit: int = 5) -> str:
    return ", ".join(map(str, items[:limit])) + (", ..." if len(items) > limit else "")


def first_line(error: BaseException) -> str:
    """Of a library's message, which may go on for a page."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
