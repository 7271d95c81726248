"""Captions to graphs: split into sentences, score, decode, and give the nodes names and spans."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

from sgparse.graph import Graph
from sgparse.model.decoding import decode
from sgparse.model.network import Network
from sgparse.model.sentences import Structure, split_sentences
from sgparse.model.weights import SHIPPED, SHIPPED_FAST, Weights
from sgparse.naming import build_graph
from sgparse.rewording import REST_OF_A_LIST, as_label, first_of_list, with_familiar_counts
from sgparse.workers import batches_of

_BATCH_CHARACTERS = 16_000


class Parser:
    """Parses captions with one set of weights."""

    def __init__(self, weights: Weights) -> None:
        self.vocabulary = weights.vocabulary
        self.lexicon = weights.lexicon
        self.network = Network(weights.parameters, weights.vocabulary)

    def parse_many(self, texts: Iterable[str]) -> Iterator[Graph]:
        for batch in batches_of(texts, characters=_BATCH_CHARACTERS):
            split = [list(split_sentences(text)) for text in batch]
            structures = iter(self.analyse([sentence.words for sentences in split for sentence in sentences]))
            for text, sentences in zip(batch, split, strict=True):
                analyses = zip(sentences, islice(structures, len(sentences)), strict=True)
                yield build_graph(text, analyses, self.lexicon)

    def analyse(self, sentences: Sequence[list[str]]) -> list[Structure]:
        """Each sentence's structure. One that seems to name nothing may be a label, and is read again."""
        structures = self._read(sentences)
        labels = {
            index: label
            for index, words in enumerate(sentences)
            if not structures[index].objects and (label := as_label(words, self.lexicon))
        }
        lists = self._read([label + REST_OF_A_LIST for label in labels.values()])
        for (index, label), structure in zip(labels.items(), lists, strict=True):
            structures[index] = first_of_list(structure, label)
        return structures

    def _read(self, sentences: Sequence[list[str]]) -> list[Structure]:
        if not sentences:
            return []
        scores = self.network.read([with_familiar_counts(words, self.lexicon) for words in sentences])
        return decode(sentences, scores, self.lexicon)


@cache
def shipped_parser(fast: bool) -> Parser:
    return Parser(Weights.load(SHIPPED_FAST if fast else SHIPPED))
