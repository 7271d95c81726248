"""Captions to graphs: split into sentences, score, decode, and give the nodes names and spans."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice

import numpy as np

from sgparse.decoding import decode
from sgparse.graph import Attribute, Graph, Object, Relationship, Spans
from sgparse.network import Network
from sgparse.sentences import Sentence, split_sentences
from sgparse.structure import Predicate, Structure
from sgparse.weights import SHIPPED, Weights

# The revision of the decoding rules, then the start of the shipped weights' SHA-256.
PARSER_VERSION = "1-b0ea7e45d6b8"
MAX_CHARACTERS = 10_000

_BATCH_CHARACTERS = 16_000


def parse(text: str) -> Graph:
    """The scene graph of a caption. Raises ValueError if it is longer than MAX_CHARACTERS."""
    return next(parse_many([text]))


def parse_many(texts: Iterable[str]) -> Iterator[Graph]:
    """The same graphs as `map(parse, texts)`, several times faster: it reads a batch ahead."""
    return _shipped_parser().parse_many(texts)


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the caption is longer than the limit of {MAX_CHARACTERS:,} characters")


class Parser:
    def __init__(self, weights: Weights) -> None:
        self._vocabulary = weights.vocabulary
        self._lexicon = weights.lexicon
        self._network = Network(weights.parameters)

    def parse_many(self, texts: Iterable[str]) -> Iterator[Graph]:
        if isinstance(texts, str):
            raise TypeError("parse_many takes an iterable of captions; use parse for a single one")
        for batch in _batches(texts):
            split = [list(split_sentences(text)) for text in batch]
            structures = self._analyse([sentence for sentences in split for sentence in sentences])
            for text, sentences in zip(batch, split, strict=True):
                yield self._build(text, zip(sentences, islice(structures, len(sentences)), strict=True))

    def _analyse(self, sentences: Sequence[Sentence]) -> Iterator[Structure]:
        if not sentences:
            return
        rows: dict[str, int] = {}  # most of a batch's words are repeats
        words = [sentence.words for sentence in sentences]
        rows_N = np.array([rows.setdefault(word, len(rows)) for word in chain.from_iterable(words)])
        inputs = self._network.embed(*self._vocabulary.encode(list(rows)))
        yield from decode(words, self._network.read(inputs, rows_N, list(map(len, words))), self._lexicon)

    def _build(self, text: str, analyses: Iterable[tuple[Sentence, Structure]]) -> Graph:
        objects: list[Object] = []
        attributes: list[Attribute] = []
        relationships: list[Relationship] = []
        for sentence, structure in analyses:
            index = {node: i for i, node in enumerate(structure.objects, len(objects))}
            for node in structure.objects:
                objects.append(Object(*_name_node(sentence, node, self._lexicon.object_names)))
            for node, owner in structure.attributes:
                name, spans = _name_node(sentence, node, self._lexicon.attribute_names)
                attributes.append(Attribute(index[owner], name, spans))
            for subject, predicate, target in structure.relationships:
                name, spans = self._name_predicate(sentence, predicate)
                relationships.append(Relationship(index[subject], name, index[target], spans))
        return Graph(text, tuple(objects), tuple(attributes), tuple(relationships))

    def _name_predicate(self, sentence: Sentence, predicate: Predicate) -> tuple[str, Spans]:
        template, verb, marker = predicate
        if verb is None:
            lemma, parts = "", [marker]
        else:
            lemma = self._lexicon.lemma(sentence.words[verb], self._vocabulary.pieces)
            adjacent = marker and marker.start == verb + 1
            parts = [range(verb, marker.stop)] if adjacent else [range(verb, verb + 1), marker]
        spans = sorted(sentence.span(part) for part in parts if part)
        return template.format(
            verb=lemma, marker=self._lexicon.marker_name(sentence.words[marker.start : marker.stop])
        ).strip(), tuple(spans)


def _name_node(sentence: Sentence, node: range, names: Mapping[str, str]) -> tuple[str, Spans]:
    phrase = " ".join(sentence.words[node.start : node.stop])
    return names.get(phrase, phrase), (sentence.span(node),)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Bounded by characters, so that memory is the same for short captions and long ones."""
    batch: list[str] = []
    size = 0
    for text in texts:
        check_length(text)
        batch.append(text)
        size += len(text) + 1  # an endless run of empty captions must fill a batch too
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@cache
def _shipped_parser() -> Parser:
    return Parser(Weights.load(SHIPPED))
