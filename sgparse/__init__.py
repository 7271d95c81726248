"""Captions to scene graphs whose nodes point back into the text. Runs on NumPy alone.

NumPy is imported only with the first use, so that a command can limit its threads before that.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from sgparse.graph import Attribute, Graph, Object, Relationship
from sgparse.workers import Workers, batches_of

# The revision of the decoding rules, then the start of the SHA-256 of both weights files, end to end.
PARSER_VERSION = "6-f308cd70afce"
MAX_CHARACTERS = 10_000

__all__ = [
    "MAX_CHARACTERS",
    "PARSER_VERSION",
    "Attribute",
    "Graph",
    "Object",
    "Relationship",
    "parse",
    "parse_many",
    "similarity",
]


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


def similarity(candidate: str, references: Sequence[str], soft: bool = False) -> float:
    """The F-score, from 0 to 1, of a caption's tuples against those of all its references.

    With `soft`, tuples match by degrees, so that a puppy is partly a dog.
    """
    from sgparse.metric import compare_many

    return next(compare_many([(candidate, references)]))["soft" if soft else "f_score"]


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a caption must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the caption is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text


def _parse_here(texts: Iterable[str], fast: bool) -> Iterator[Graph]:
    from sgparse.parser import shipped_parser

    return shipped_parser(fast).parse_many(texts)


def _parse_in_workers(texts: Iterable[str], count: int, fast: bool) -> Iterator[Graph]:
    with Workers(count) as workers:
        for graphs in workers.map_batches(partial(_parse_here, fast=fast), batches_of(texts)):
            yield from graphs
