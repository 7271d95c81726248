"""Where our graphs depart from FACTUAL's: a bare position is an attribute, and "a photo of" says nothing."""

import re
from collections import Counter
from collections.abc import Sequence

from sgparse.model.lexicon import LITERAL, VERB
from sgparse.model.network import MAX_NODE_WORDS
from sgparse.model.sentences import QUOTATION, Predicate
from sgparse.training.alignment import DIGITS
from sgparse.training.examples import Example

_POSITIONS = frozenset({"left", "right", "background", "foreground", "distance", "middle", "center"})
_MEDIA = re.compile(r"(?:image|picture|photo|photograph|shot|view|close.?up|illustration|drawing|painting)$")
_RECIPROCAL = frozenset({"other", "another", "eachother"})
_OPENING_PRONOUNS = frozenset({"he", "she", "it", "they", "his", "her", "its", "their"})
# A word is a noun if it ends an object in this share of its uses.
_MIN_NOUN_SHARE = 0.7


def is_comparable(example: Example) -> bool:
    """Whether a graph of FACTUAL's can be brought to our conventions. It ignores negation and quotations."""
    return {QUOTATION, "says", "no", "not"}.isdisjoint(example.words)


def mark_omissions(examples: Sequence[Example]) -> None:
    """Mark as unsure the nouns and counts that FACTUAL leaves out, lest they vanish from long sentences."""
    uses = Counter(word for example in examples for word in example.words)
    ends = Counter(example.words[node[-1]] for example in examples for node in example.structure.objects)
    expected = {word for word, count in ends.items() if count >= _MIN_NOUN_SHARE * uses[word]}
    for example in examples:
        words, used = example.words, example.structure.used_words()
        nouns = {i for i, word in enumerate(words) if i not in used and word in expected}
        heads = nouns.union(node.start for node in example.structure.objects)
        example.unsure = [
            i
            for i, word in enumerate(words)
            if (i in nouns and i + 1 not in heads)  # not the first word of "toilet lid"
            or (i not in used and (word in DIGITS or (i == 0 and word in _OPENING_PRONOUNS)))
        ]


def conform(example: Example) -> Example:
    """Bring an example's graph to our conventions, in place."""
    _drop_unstated_links(example)
    _keep_participles(example)
    _follow_pronouns(example)
    for node in list(example.structure.objects):
        if example.phrase(node) in _POSITIONS:
            _make_attribute(example, node)
    if example.structure.objects:
        _drop_medium(example, min(example.structure.objects, key=min))
    return example


def _drop_unstated_links(example: Example) -> None:
    """Drop the links that annotators gave "a cat and a dog", or two that "walk together"."""
    attributes, relationships = example.structure.attributes, example.structure.relationships
    for link in list(relationships):
        subject, (template, verb, marker), target = link
        if marker or not template.startswith(f"{VERB} ") or template == LITERAL:
            continue
        is_joint = subject == target or example.words[subject.stop : subject.stop + 1] == ["and"]
        if is_joint and _RECIPROCAL.isdisjoint(example.words):
            relationships.remove(link)
            if verb is not None and all(verb != other.verb for _, other, _ in relationships):
                owners = dict.fromkeys([subject, target])  # a set's order would differ from run to run
                attributes.extend((range(verb, verb + 1), owner) for owner in owners)


def _keep_participles(example: Example) -> None:
    """Make participles attributes, where to annotators a "tiled floor" has a tile."""
    structure = example.structure
    for node, name in list(example.object_names.items()):
        links = structure.links_of(node)
        is_participle = example.phrase(node).endswith("ed") and not name.endswith("ed")
        # In "a dark haired man" the hair is needed, to be dark.
        if is_participle and len(links) == 1 and not structure.attributes_of(node):
            subject, _, target = links[0]
            structure.remove(node)
            del example.object_names[node]
            structure.attributes.append((node, target if subject == node else subject))


def _follow_pronouns(example: Example) -> None:
    """Put the clock on the shelf in "a shelf with a clock on it", as most annotators do."""
    words, relationships = example.words, example.structure.relationships
    end = len(words) - 2
    if words[end:] in (["on", "it"], ["in", "it"]) and end not in example.structure.used_words():
        last = [predicate.marker for _, predicate, target in relationships if target.stop == end]
        for index, (subject, (_, _, marker), target) in enumerate(relationships):
            if example.phrase(marker) == "with" and marker in last:
                relationships[index] = target, Predicate(LITERAL, None, range(end, end + 1)), subject


def _make_attribute(example: Example, position: range) -> None:
    """Make "on the left" an attribute, where to annotators the left is an object."""
    structure = example.structure
    if not (links := structure.links_of(position)) or structure.attributes_of(position):
        return
    if all(
        target == position and marker and 0 < position.stop - marker.start <= MAX_NODE_WORDS
        for _, (_, _, marker), target in links
    ):
        structure.remove(position)
        for subject, (_, verb, marker), _ in links:
            structure.attributes.append((range(marker.start, position.stop), subject))
            if verb is not None:
                structure.attributes.append((range(verb, verb + 1), subject))


def _drop_medium(example: Example, medium: range) -> None:
    """Drop the photo of "a blurry photo of a dog", but not that of "a photo of a dog hanging on a wall"."""
    after = example.words[medium.stop : medium.stop + 1]
    if not _MEDIA.search(example.phrase(medium)) or after not in (["of"], ["shows"], ["showing"]):
        return
    links = example.structure.links_of(medium)
    if all(s != medium or verb == medium.stop or medium.stop in marker for s, (_, verb, marker), _ in links):
        example.structure.remove(medium)
