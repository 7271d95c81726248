"""Captions to graphs: split into sentences, score, decode, and give the nodes names and spans."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice

import numpy as np

from sgparse.decoding import decode
from sgparse.graph import Graph
from sgparse.naming import build_graph
from sgparse.network import Network
from sgparse.sentences import Sentence, split_sentences
from sgparse.stream import batches_of
from sgparse.structure import Structure
from sgparse.weights import SHIPPED, Weights

# The revision of the decoding rules, then the start of the shipped weights' SHA-256.
PARSER_VERSION = "3-47859d79bb72"
MAX_CHARACTERS = 10_000

_BATCH_CHARACTERS = 16_000


def parse(text: str) -> Graph:
    """The scene graph of a caption. Raises ValueError if it is longer than MAX_CHARACTERS."""
    return next(parse_many([text]))


def parse_many(texts: Iterable[str]) -> Iterator[Graph]:
    """The same graphs as `map(parse, texts)`, several times faster: it reads a batch ahead."""
    return _shipped_parser().parse_many(texts)


def _checked(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the caption is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text


class Parser:
    def __init__(self, weights: Weights) -> None:
        self._vocabulary = weights.vocabulary
        self._lexicon = weights.lexicon
        self._network = Network(weights.parameters)

    def parse_many(self, texts: Iterable[str]) -> Iterator[Graph]:
        for batch in batches_of(map(_checked, texts), characters=_BATCH_CHARACTERS):
            split = [list(split_sentences(text)) for text in batch]
            structures = self._analyse([sentence for sentences in split for sentence in sentences])
            for text, sentences in zip(batch, split, strict=True):
                analyses = zip(sentences, islice(structures, len(sentences)), strict=True)
                yield build_graph(text, analyses, self._lexicon, self._vocabulary.pieces)

    def _analyse(self, sentences: Sequence[Sentence]) -> Iterator[Structure]:
        if not sentences:
            return
        rows: dict[str, int] = {}  # most of a batch's words are repeats
        words = [list(map(self._vocabulary.respell, sentence.words)) for sentence in sentences]
        rows_N = np.array([rows.setdefault(word, len(rows)) for word in chain.from_iterable(words)])
        inputs = self._network.embed(*self._vocabulary.encode(list(rows)))
        yield from decode(words, self._network.read(inputs, rows_N, list(map(len, words))), self._lexicon)


@cache
def _shipped_parser() -> Parser:
    return Parser(Weights.load(SHIPPED))
