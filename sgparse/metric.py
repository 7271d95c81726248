"""Caption similarity after SPICE (Anderson et al. 2016) and Soft-SPICE (Li et al. 2023), on our graphs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee

import numpy as np

from sgparse import parse_many
from sgparse.coreference import TABLES, singular
from sgparse.graph import Graph
from sgparse.model.sentences import quotations
from sgparse.parser import Parser, shipped_parser
from sgparse.score import Fact

KINDS = {"objects": 1, "attributes": 2, "relationships": 3}  # and the length of their tuples

_SYNONYMS = {
    word: line.split()[0] for line in TABLES["words"]["synonyms"].split(",") for word in line.split()
}


def compare_many(
    pairs: Iterable[tuple[str, Sequence[str]]], fast: bool = False
) -> Iterator[dict[str, float]]:
    """Score each candidate against its references: `f_score`, `soft`, and each kind that they have."""
    parser, (ahead, groups) = shipped_parser(fast), tee(map(_captions, pairs))
    graphs = parse_many((text for texts in ahead for text in texts), fast=fast)
    for texts in groups:
        found, *references = (tuples_of(graph, parser) for graph in islice(graphs, len(texts)))
        wanted = set().union(*references)
        scores = {
            "f_score": _f_score(_with_actions(found, parser), _with_actions(wanted, parser)),
            "soft": _soft(found, references, parser),
        }
        for kind, length in KINDS.items():
            if some := {fact for fact in wanted if len(fact) == length}:
                scores[kind] = _f_score({fact for fact in found if len(fact) == length}, some)
        yield scores


def tuples_of(graph: Graph, parser: Parser) -> set[Fact]:
    """The graph's tuples. An object is its last word; its other words and its verbs are attributes."""
    quoted = quotations(graph.text)
    names = [[node.name] if node.spans[0] in quoted else node.name.split() for node in graph.objects]
    heads = [singular(words[-1]) for words in names]
    facts: set[Fact] = {(head,) for head in heads}
    facts.update((head, word) for head, words in zip(heads, names, strict=True) for word in words[:-1])
    for attribute in graph.attributes:
        is_verb = attribute.name.endswith("ing") or attribute.name in parser.lexicon.lemmas
        name = parser.lexicon.lemma(attribute.name) if is_verb else attribute.name
        facts.add((heads[attribute.object], name))
    for edge in graph.relationships:
        facts.add((heads[edge.subject], edge.name, heads[edge.object]))
        if (verb := edge.name.split()[0]) in parser.lexicon.actions:
            facts.add((heads[edge.subject], verb))
    return {tuple(_SYNONYMS.get(part, part) for part in fact) for fact in facts}


def _with_actions(facts: set[Fact], parser: Parser) -> set[Fact]:
    """Add each action as a tuple of its own, so that a running dog is partly a running boy."""
    return facts | {fact[1:] for fact in facts if len(fact) == 2 and fact[1] in parser.lexicon.actions}


def _captions(pair: tuple[str, Sequence[str]]) -> list[str]:
    candidate, references = pair
    if isinstance(references, str):
        raise TypeError("references must be a list of captions, not one string")
    if len(texts := [candidate, *references]) == 1:
        raise ValueError("there must be at least one reference")
    return texts


def _f_score(found: set[Fact], wanted: set[Fact]) -> float:
    return 2 * len(found & wanted) / max(len(found) + len(wanted), 1)


def _soft(found: set[Fact], references: list[set[Fact]], parser: Parser) -> float:
    if not found or not any(references):
        return 0.0
    graphs = [found, *filter(None, references)]
    # Half is for names alone, so that a red ball is partly a red kite. Predicates tell too little.
    words: list[set[Fact]] = [{(part,) for fact in facts for part in (fact[0], fact[-1])} for facts in graphs]
    return (_agreement(graphs, parser) + _agreement(words, parser)) / 2


def _agreement(graphs: list[set[Fact]], parser: Parser) -> float:
    """The mean of three: precision against all references together, and precision and recall against each."""
    found, *references = (np.array([_vector(fact, parser) for fact in sorted(facts)]) for facts in graphs)
    matches = [np.clip(found @ reference.T, 0, 1) for reference in references]
    best = np.array([match.max(axis=1) for match in matches])
    recall = np.mean([match.max(axis=0).mean() for match in matches])
    return float(best.max(axis=0).mean() + best.mean() + recall) / 3


def _vector(fact: Fact, parser: Parser) -> np.ndarray:
    rows = [row for word in " ".join(fact).split() for row in parser.vocabulary.pieces_of(word)]
    vector = parser.vocabulary.piece_vectors[rows].sum(axis=0, dtype=np.float64)
    return vector / max(float(np.linalg.norm(vector)), 1e-9)
