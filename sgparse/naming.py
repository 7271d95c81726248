"""Structures to a graph: every node gets its name and its spans."""

from collections.abc import Container, Iterable, Mapping, Sequence

from sgparse.graph import Attribute, Graph, Object, Relationship, Spans
from sgparse.lexicon import ARTICLES, UNITS, Lexicon
from sgparse.negation import denial, is_no_longer, not_before
from sgparse.sentences import Sentence
from sgparse.structure import Predicate, Structure


def build_graph(
    text: str, analyses: Iterable[tuple[Sentence, Structure]], lexicon: Lexicon, dictionary: Container[str]
) -> Graph:
    objects: list[Object] = []
    attributes: list[Attribute] = []
    relationships: list[Relationship] = []
    for sentence, structure in analyses:
        words = sentence.words
        things: dict[range, range] = {}  # a noun's indices among the objects
        for node in structure.objects:
            things[node] = range(len(objects), len(objects) + 1 + (_seam(words, structure, node) is not None))
            objects += [Object(*_name_node(sentence, node, lexicon.object_names))] * len(things[node])

        for node, owner in structure.attributes:
            if is_no_longer(words, node.start):
                continue
            name, spans = _name_node(sentence, node, lexicon.attribute_names)
            name, spans = _negated(sentence, name, spans, not_before(words, node.start))
            owners = things[owner]
            if node.start < owner.start and (seam := _seam(words, structure, owner)) is not None:
                owners = owners[:1] if node.start < seam else owners[1:]
            attributes += [Attribute(index, name, spans) for index in owners]

        for subject, predicate, target in structure.relationships:
            name, spans = _name_predicate(sentence, predicate, lexicon, dictionary)
            name, spans = _negated(
                sentence, name, spans, denial(words, structure, subject, predicate, target)
            )
            relationships += [
                Relationship(s, name, o, spans) for s in things[subject] for o in things[target]
            ]
    return Graph(text, tuple(objects), tuple(attributes), tuple(relationships))


def _name_node(sentence: Sentence, node: range, names: Mapping[str, str]) -> tuple[str, Spans]:
    phrase = " ".join(sentence.words[node.start : node.stop]).replace(" - ", "-")
    return names.get(phrase, phrase), (sentence.span(node),)


def _name_predicate(
    sentence: Sentence, predicate: Predicate, lexicon: Lexicon, dictionary: Container[str]
) -> tuple[str, Spans]:
    template, verb, marker = predicate
    if verb is None:
        lemma, parts = "", [marker]
    else:
        lemma = lexicon.lemma(sentence.words[verb], dictionary)
        adjacent = marker and marker.start == verb + 1
        parts = [range(verb, marker.stop)] if adjacent else [range(verb, verb + 1), marker]
    name = template.format(verb=lemma, marker=lexicon.marker_name(sentence.words[marker.start : marker.stop]))
    return name.strip(), tuple(sorted(sentence.span(part) for part in parts if part))


def _seam(words: Sequence[str], structure: Structure, noun: range) -> int | None:
    """The "and" that makes one noun name two things: "a red and a blue car"."""
    if "and" in words:
        for node, owner in structure.attributes:
            after = node.stop
            if owner == noun and after + 2 < noun.start and words[after] == "and":
                is_alone = not any(after <= other.stop <= noun.start for other in structure.objects)
                if is_alone and (words[after + 1] in ARTICLES or words[after + 1] in UNITS):
                    return after
    return None


def _negated(sentence: Sentence, name: str, spans: Spans, negation: int | None) -> tuple[str, Spans]:
    if negation is None or any(start <= sentence.offsets[negation][0] < end for start, end in spans):
        return name, spans
    return f"not {name}", tuple(sorted([sentence.offsets[negation], *spans]))
