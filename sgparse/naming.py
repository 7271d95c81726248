"""Builds a caption's graph from its sentences' structures: names, spans, and each object's mentions."""

import html
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sgparse.coreference import PRONOUNS, Discourse, is_one_of, singular
from sgparse.graph import Attribute, Graph, Object, Relationship, Spans
from sgparse.model.lexicon import ARTICLES, POSSESSIVES, UNITS, Lexicon
from sgparse.model.sentences import QUOTATION, Predicate, Sentence, Structure

# The name of a pronoun that refers to nothing in the text. "It" and the possessives are left out.
_STRANGERS = {"he": "man", "she": "woman", "they": "people", "we": "people", "i": "person", "you": "person"}


def build_graph(text: str, analyses: Iterable[tuple[Sentence, Structure]], lexicon: Lexicon) -> Graph:
    builder = _GraphBuilder(text, lexicon)
    for sentence, structure in analyses:
        builder.add(sentence, structure)
    return builder.graph()


class _GraphBuilder:
    """Gathers a graph sentence by sentence. A fact that is stated twice is one node with both spans."""

    def __init__(self, text: str, lexicon: Lexicon) -> None:
        self._text, self._lexicon, self._discourse = text, lexicon, Discourse()
        self._objects: list[tuple[str, list[tuple[int, int]]]] = []
        self._attributes: dict[tuple[int, str], Spans] = defaultdict(tuple)
        self._relationships: dict[tuple[int, str, int], Spans] = defaultdict(tuple)

    def graph(self) -> Graph:
        return Graph(
            self._text,
            tuple(Object(name, tuple(spans)) for name, spans in self._objects),
            tuple(Attribute(*fact, _in_order(spans)) for fact, spans in self._attributes.items()),
            tuple(Relationship(*fact, _in_order(spans)) for fact, spans in self._relationships.items()),
        )

    def add(self, sentence: Sentence, structure: Structure) -> None:
        self._sentence, self._structure = sentence, structure
        self._discourse.begin(sentence.words, structure)
        seams = {node: _seams(sentence.words, structure, node) for node in structure.objects}
        things = {node: self._add_mention(node, 1 + len(seams[node])) for node in structure.objects}

        for node, owner in structure.attributes:
            name = self._name(node, self._lexicon.attribute_names)
            name, spans = self._negated(name, (sentence.span(node),), node, owner)
            owners = things[owner]
            if node.start < owner.start and len(owners) == 1 + len(seams[owner]):
                owners = [owners[bisect(seams[owner], node.start)]]
            for index in owners:
                self._attributes[index, name] += spans

        for subject, predicate, target in structure.relationships:
            name, spans = _name_predicate(sentence, predicate, self._lexicon)
            if target.stop <= predicate.marker.start < subject.start and predicate.verb is not None:
                name = name.removesuffix(" by")  # a passive that is turned round
            name, spans = self._negated(name, spans, subject, target)
            for source in things[subject]:
                for end in things[target]:
                    # "They face each other", where they are two objects, is one link.
                    if subject != target or len(things[subject]) == 1 or source < end:
                        self._relationships[source, name, end] += spans

    def _add_mention(self, node: range, count: int) -> list[int]:
        """Return the indices of the objects that a noun names, after adding `count` if they are new."""
        indices, span = self._discourse.resolve(node), self._sentence.span(node)
        if not indices and (name := self._name_object(node)):
            indices.extend(range(len(self._objects), len(self._objects) + count))
            self._objects += [(name, []) for _ in indices]
            number = self._name(node, self._lexicon.attribute_names)
            is_member = name != self._name(node, {})  # "two" in "five cups, two of them blue"
            if is_member and number.isdigit() and number != "1":
                self._attributes[indices[0], number] += (span,)
        for index in indices:
            self._objects[index][1].append(span)
        return indices

    def _name_object(self, node: range) -> str | None:
        words = self._sentence.words
        if (phrase := " ".join(words[node.start : node.stop])) in PRONOUNS:
            return None if phrase in (*POSSESSIVES, "both") else _STRANGERS.get(PRONOUNS[phrase])
        if substituted := self._discourse.substituted(node):
            index, is_single = substituted
            name = self._objects[index][0]
        else:
            name = self._name(node, self._lexicon.object_names)
            is_single = is_one_of(words, self._structure.phrase_start(node))
        modifiers, space, head = name.rpartition(" ")
        return modifiers + space + singular(head) if is_single else name

    def _name(self, node: range, names: Mapping[str, str]) -> str:
        words = self._sentence.words[node.start : node.stop]
        if QUOTATION in words:
            parts = (self._text[slice(*self._sentence.offsets[i])] for i in node)
            return " ".join(html.unescape(" ".join(parts)).lower().replace("\u2019", "'").split())
        phrase = " ".join(words).replace(" - ", "-")
        return names.get(phrase, phrase)

    def _negated(self, name: str, spans: Spans, source: range, target: range) -> tuple[str, Spans]:
        if (word := self._structure.negations.get((source[-1], target[-1]))) is None:
            return name, spans
        offsets = self._sentence.offsets[word]
        if any(start <= offsets[0] < end for start, end in spans):  # the name says it: "without"
            return name, spans
        return f"not {name}", (offsets, *spans)


def _in_order(spans: Spans) -> Spans:
    kept: list[tuple[int, int]] = []
    for span in sorted(spans):
        if not kept or kept[-1][1] <= span[0]:
            kept.append(span)
    return tuple(kept)


def _name_predicate(sentence: Sentence, predicate: Predicate, lexicon: Lexicon) -> tuple[str, Spans]:
    template, verb, marker = predicate
    if verb is None:
        lemma, parts = "", [marker]
    else:
        lemma = lexicon.lemma(sentence.words[verb])
        adjacent = marker and marker.start == verb + 1
        parts = [range(verb, marker.stop)] if adjacent else [range(verb, verb + 1), marker]
    name = template.format(verb=lemma, marker=lexicon.marker_name(sentence.words[marker.start : marker.stop]))
    return name.strip(), tuple(sentence.span(part) for part in parts if part)


def _seams(words: Sequence[str], structure: Structure, noun: range) -> list[int]:
    """Each "and" or comma that makes one noun name another thing: "a red, a green and a blue car"."""
    return [
        node.stop
        for node in structure.attributes_of(noun)
        if node.stop + 2 < noun.start
        and words[node.stop] in ("and", ",")
        and not (ARTICLES | UNITS).isdisjoint(
            words[node.stop + 1 : node.stop + 2 + (words[node.stop + 1] == "and")]
        )
        and not any(node.stop <= other.stop <= noun.start for other in structure.objects)
    ]
