"""Finds the words behind a FACTUAL graph, which has names but no spans."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, product

from lemminflect import getLemma

from sgparse.model.lexicon import ARTICLES, LITERAL, PLACES, VERB, wording
from sgparse.model.network import MAX_NODE_WORDS
from sgparse.model.sentences import Predicate, Structure, is_content, split_sentences
from sgparse.score import INSTANCE_MARK, VERB_MARK, Fact, Row
from sgparse.training.examples import Example


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
DIGITS = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
_VERB_ALIASES = {"lie": "lay", "seat": "sit"}
_ALIASES = {
    **{digits: {word} for word, digits in DIGITS.items()},
    "man": {"he", "men"},
    "woman": {"she", "women"},
    "person": {"guy", "someone", "somebody", "he", "she"},
    "people": {"guys", "they", "persons"},
    "child": {"children"},
    "leaves": {"leaf", "leafed", "leafy"},
}
_PREPOSITIONS = _word_set(
    """'s about above across adjacent against along alongside amid among amongst around at atop away
    behind below beneath beside besides between beyond by close down for from in infront inside into
    near nearby next of off on onto ontop opposite out outside over past through throughout thru to
    toward towards under underneath up upon with within"""
)


def align(row: Row) -> Example | None:
    """Align a graph with its caption. Returns None if that is not one sentence, or lacks an object."""
    sentences = list(split_sentences(row.caption))
    if len(sentences) != 1 or not row.facts:
        return None
    example = Example(sentences[0].words, Structure())
    names = {name for fact in row.facts for name in (fact[0], *fact[2:])}
    mentions = _object_mentions(example.words, names)
    if not all(mentions.values()):
        return None

    # Relationships go first: they tell best which mention of a repeated noun is meant.
    related = []
    for fact in sorted(row.facts, key=len, reverse=True):
        if len(fact) == 3:
            subject, target = min(product(mentions[fact[0]], mentions[fact[2]]), key=lambda pair: _gap(*pair))
            _add_object(example, subject, fact[0])
            _add_object(example, target, fact[2])
            related.append((subject, fact[1], target))
        else:
            _add_description(example, fact, mentions[fact[0]])
    for subject, name, target in dict.fromkeys(related):
        predicate = _align_predicate(example, subject, name, target)
        example.structure.relationships.append((subject, predicate, target))
    example.structure.objects.extend(sorted(example.object_names, key=lambda node: node.stop))
    return example


def _object_mentions(words: Sequence[str], names: set[str]) -> dict[str, list[range]]:
    """Where each object could be. "train" keeps out of "train station" if it has another mention."""
    found = {name: _mentions(words, INSTANCE_MARK.sub("", name)) for name in names}
    nodes = [node for mentions in found.values() for node in mentions]
    inner = {a for a, b in product(nodes, nodes) if a != b and a[0] in b and a[-1] in b}
    return {name: [m for m in mentions if m not in inner] or mentions for name, mentions in found.items()}


def _mentions(words: Sequence[str], name: str) -> list[range]:
    """Find a name in the words, ignoring spaces and hyphens. Fall back on aliases, then on inflections."""
    spelling = {
        range(start, stop): _squash("".join(words[start:stop]))
        for start in range(len(words))
        for stop in range(start + 1, min(start + MAX_NODE_WORDS, len(words)) + 1)
        if is_content(words[start]) and is_content(words[stop - 1])
    }
    wanted = _squash(name)
    return (
        [node for node, text in spelling.items() if text == wanted]
        or [node for node, text in spelling.items() if text in _ALIASES.get(name, ())]
        or [node for node, text in spelling.items() if _stem(text) == _stem(wanted)]
    )


@cache
def _lemmas(word: str) -> set[str]:
    lemmas = {word, *getLemma(word, "VERB")}
    return lemmas | {_VERB_ALIASES[lemma] for lemma in lemmas & _VERB_ALIASES.keys()}


def _squash(text: str) -> str:
    return re.sub(r"[\s'-]", "", text)


def _stem(word: str) -> str:
    return re.sub(r"(?<=...)(?:e?s|e[dn]?|ing|y)$", "", word)


def _gap(first: range, second: range) -> float:
    """How unlikely two mentions are to belong together. A tie goes to reading order."""
    if first[-1] == second[-1]:
        return float("inf")
    return abs(second[-1] - first[-1]) + (0.5 if second[-1] < first[-1] else 0)


def _add_object(example: Example, node: range, name: str) -> None:
    example.object_names[node] = INSTANCE_MARK.sub("", name)


def _add_description(example: Example, fact: Fact, owners: list[range]) -> None:
    """Add a lone object, or an object and its attribute. An attribute with no words is dropped."""
    attributes = _mentions(example.words, fact[1]) if len(fact) == 2 else []
    if not attributes:
        _add_object(example, next((o for o in owners if o in example.object_names), owners[0]), fact[0])
        return
    attribute, owner = min(product(attributes, owners), key=lambda pair: _gap(*pair))
    _add_object(example, owner, fact[0])
    example.attribute_names[attribute] = fact[1]
    example.structure.attributes.append((attribute, owner))


def _align_predicate(example: Example, subject: range, name: str, target: range) -> Predicate:
    words = example.words
    taken = {i for node in example.object_names for i in node}
    earlier, later = sorted([subject[-1], target[-1]])

    def remoteness(position: int) -> tuple[bool, int]:
        return not earlier < position < later, abs(later - position)

    verb, template, rest = None, f"{VERB} {name}", name
    if VERB_MARK.match(name):
        name = VERB_MARK.sub("", name)
        lemma, _, rest = name.partition(" ")
        forms = [i for i, word in enumerate(words) if i not in taken and lemma in _lemmas(word)]
        if forms:
            verb = min(forms, key=remoteness)
            example.lemmas[verb] = lemma
            taken.add(verb)
            template = f"{VERB} {rest}".strip()
            if not rest:
                return Predicate(LITERAL, verb, range(0))
        else:
            template = name  # a verb that the annotator supplied: "ear of a cat" is "have"

    phrases = list(_prepositional_phrases(words, taken))
    candidates = [_widen(words, match, phrases) for match in _literal_matches(words, rest, taken)]
    candidates = candidates or [phrase for phrase in phrases if earlier < phrase.start < later]
    marker = min(candidates, key=lambda c: remoteness(c[-1]), default=range(0))
    is_literal = template == f"{VERB} {wording(words[marker.start : marker.stop])}"
    return Predicate(LITERAL if is_literal else template, verb, marker)


def _literal_matches(words: Sequence[str], marker: str, taken: set[int]) -> Iterator[range]:
    wanted = wording(marker.split())
    ends = [i for i, word in enumerate(words) if word in wanted.split()]
    for first, last in product(ends, ends):
        match = range(first, last + 1)
        if wording(words[first : last + 1]) == wanted and taken.isdisjoint(match):
            yield match


def _widen(words: Sequence[str], match: range, phrases: list[range]) -> range:
    """Take all of "inside of" or "on top of" where the graph has only "inside" or "on"."""
    return next((p for p in phrases if match[0] in p and match[-1] in p and words[p[-1]] == "of"), match)


def _prepositional_phrases(words: Sequence[str], taken: set[int]) -> Iterator[range]:
    """Longest runs such as "underneath" or "to the left of", outside the words already taken."""

    def may_be_inside(i: int) -> bool:
        return i not in taken and (words[i] in _PREPOSITIONS or words[i] in PLACES or words[i] in ARTICLES)

    for inside, run in groupby(range(len(words)), key=may_be_inside):
        if inside and (prepositions := [i for i in run if words[i] in _PREPOSITIONS]):
            yield range(prepositions[0], prepositions[-1] + 1)
