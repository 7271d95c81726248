"""Structures to a graph: every node gets its name and its spans, and an object all of its mentions."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from sgparse.coreference import PRONOUNS, Discourse, singular
from sgparse.graph import Attribute, Graph, Object, Relationship, Spans
from sgparse.model.lexicon import ARTICLES, UNITS, Lexicon
from sgparse.model.sentences import Sentence
from sgparse.model.structure import Predicate, Structure
from sgparse.negation import denial, is_no_longer, not_before

# What FACTUAL calls a pronoun that refers to nothing in the text. Any other is left out.
_STRANGERS = {
    "he": "man",
    "him": "man",
    "she": "woman",
    "they": "people",
    "them": "people",
    "they're": "people",
}


def build_graph(
    text: str, analyses: Iterable[tuple[Sentence, Structure]], lexicon: Lexicon, dictionary: Container[str]
) -> Graph:
    objects: list[tuple[str, list[tuple[int, int]]]] = []
    # A fact that is stated twice is one node with the spans of both.
    attributes: dict[tuple[int, str], Spans] = defaultdict(tuple)
    relationships: dict[tuple[int, str, int], Spans] = defaultdict(tuple)
    discourse = Discourse()
    for sentence, structure in analyses:
        words = sentence.words
        discourse.begin(words, structure)
        things: dict[range, list[int]] = {}  # a noun's indices among the objects
        seams = {node: _seams(words, structure, node) for node in structure.objects}
        for node in structure.objects:
            things[node] = discourse.resolve(node)
            phrase = " ".join(words[node.start : node.stop])
            if not things[node] and (phrase not in PRONOUNS or phrase in _STRANGERS):
                name = _STRANGERS.get(phrase) or _name_node(sentence, node, lexicon.object_names)
                if (kind := discourse.replaced(node)) is not None:
                    name = singular(objects[kind][0])
                for _ in range(1 + len(seams[node])):
                    things[node].append(len(objects))
                    objects.append((name, []))
            for index in things[node]:
                objects[index][1].append(sentence.span(node))

        for node, owner in structure.attributes:
            if is_no_longer(words, node.start):
                continue
            name, spans = _name_node(sentence, node, lexicon.attribute_names), (sentence.span(node),)
            name, negated_spans = _negated(sentence, name, spans, not_before(words, node.start))
            owners = things[owner]
            if node.start < owner.start and len(owners) == 1 + len(seams[owner]):
                owners = [owners[bisect(seams[owner], node.start)]]
            for index in owners:
                attributes[index, name] += negated_spans

        for subject, predicate, target in structure.relationships:
            name, parts = _name_predicate(sentence, predicate, lexicon, dictionary)
            if target.stop <= predicate.marker.start < subject.start and predicate.verb is not None:
                name = name.removesuffix(" by")  # a passive that is turned round
            name, parts = _negated(
                sentence, name, parts, denial(words, structure, subject, predicate, target)
            )
            for source in things[subject]:
                for end in things[target]:
                    # "They face each other", where they are two objects, is one link.
                    if subject != target or len(things[subject]) == 1 or source < end:
                        relationships[source, name, end] += parts
    return Graph(
        text,
        tuple(Object(name, tuple(spans)) for name, spans in objects),
        tuple(Attribute(*fact, _in_order(spans)) for fact, spans in attributes.items()),
        tuple(Relationship(*fact, _in_order(spans)) for fact, spans in relationships.items()),
    )


def _in_order(spans: Spans) -> Spans:
    kept: list[tuple[int, int]] = []
    for span in sorted(spans):
        if not kept or kept[-1][1] <= span[0]:
            kept.append(span)
    return tuple(kept)


def _name_node(sentence: Sentence, node: range, names: Mapping[str, str]) -> str:
    phrase = " ".join(sentence.words[node.start : node.stop]).replace(" - ", "-")
    return names.get(phrase, phrase)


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
    return name.strip(), tuple(sentence.span(part) for part in parts if part)


def _seams(words: Sequence[str], structure: Structure, noun: range) -> list[int]:
    """Each "and" or comma that makes one noun name another thing: "a red, a green and a blue car"."""
    return [
        node.stop
        for node, owner in structure.attributes
        if owner == noun
        and node.stop + 2 < noun.start
        and words[node.stop] in ("and", ",")
        and not (ARTICLES | UNITS).isdisjoint(
            words[node.stop + 1 : node.stop + 2 + (words[node.stop + 1] == "and")]
        )
        and not any(node.stop <= other.stop <= noun.start for other in structure.objects)
    ]


def _negated(sentence: Sentence, name: str, spans: Spans, negation: int | None) -> tuple[str, Spans]:
    if negation is None or any(start <= sentence.offsets[negation][0] < end for start, end in spans):
        return name, spans
    return f"not {name}", (sentence.offsets[negation], *spans)
