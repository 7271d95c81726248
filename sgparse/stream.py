"""Any number of captions to their graphs, in one process or in several."""

from collections.abc import Callable, Iterable, Iterator

from sgparse.graph import Graph
from sgparse.workers import Workers

_BATCH_CHARACTERS = 64_000


def parse_many(texts: Iterable[str], *, workers: int = 1) -> Iterator[Graph]:
    """The same graphs as `map(parse, texts)`, several times faster. It is lazy, but reads ahead.

    Several `workers` are spawned processes, so a script needs the usual `if __name__ == "__main__":`.
    """
    if isinstance(texts, str):
        raise TypeError("parse_many takes an iterable of captions; use parse for a single one")
    if workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    return _parse_here(texts) if workers == 1 else _parse_in_workers(texts, workers)


def batches_of(
    texts: Iterable[str], is_paused: Callable[[], bool] = lambda: False, characters: int | None = None
) -> Iterator[list[str]]:
    """Bounded by characters, so that memory is the same for short captions and long ones.

    A batch also ends when `is_paused`, so that no answer waits for a caption yet to be written.
    """
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + 1  # an endless run of empty captions must fill a batch too
        if size >= (characters or _BATCH_CHARACTERS) or is_paused():
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _parse_here(texts: Iterable[str]) -> Iterator[Graph]:
    from sgparse import parser  # late: see __init__.py

    return parser.parse_many(texts)


def _parse_in_workers(texts: Iterable[str], count: int) -> Iterator[Graph]:
    with Workers(count) as workers:
        for graphs in workers.map_batches(_parse_here, batches_of(texts)):
            yield from graphs
