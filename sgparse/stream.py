"""Any number of captions to their graphs, in one process or in several."""

from collections.abc import Iterable, Iterator
from functools import partial

from sgparse.graph import Graph
from sgparse.workers import Workers, batches_of

MAX_CHARACTERS = 10_000


def parse(text: str, *, fast: bool = False) -> Graph:
    """The scene graph of a caption. Raises ValueError if it is longer than MAX_CHARACTERS.

    With `fast`, a smaller network parses several times as fast, and makes more mistakes.
    """
    return next(parse_many([text], fast=fast))


def parse_many(texts: Iterable[str], *, workers: int = 1, fast: bool = False) -> Iterator[Graph]:
    """The same graphs as `map(parse, texts)`, several times faster. It is lazy, but reads ahead.

    Several `workers` are spawned processes, so a script needs the usual `if __name__ == "__main__":`.
    """
    if isinstance(texts, str):
        raise TypeError("parse_many takes an iterable of captions; use parse for a single one")
    if workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    texts = map(_checked, texts)
    return _parse_here(texts, fast) if workers == 1 else _parse_in_workers(texts, workers, fast)


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a caption must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the caption is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text


def _parse_here(texts: Iterable[str], fast: bool) -> Iterator[Graph]:
    from sgparse.parser import shipped_parser  # late: see __init__.py

    return shipped_parser(fast).parse_many(texts)


def _parse_in_workers(texts: Iterable[str], count: int, fast: bool) -> Iterator[Graph]:
    with Workers(count) as workers:
        for graphs in workers.map_batches(partial(_parse_here, fast=fast), batches_of(texts)):
            yield from graphs
