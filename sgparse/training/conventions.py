"""Where our graphs depart from FACTUAL's: a bare position is an attribute, and "a photo of" says nothing."""

from collections import Counter
from collections.abc import Sequence

from sgparse.model.lexicon import ARTICLES, LITERAL, VERB
from sgparse.model.network import MAX_NODE_WORDS
from sgparse.model.structure import Predicate
from sgparse.training.alignment import DIGITS
from sgparse.training.example import Example

_POSITIONS = frozenset({"left", "right", "background", "foreground", "distance", "middle", "center"})
_FRAMES = frozenset(
    {
        "image",
        "picture",
        "photo",
        "photograph",
        "shot",
        "view",
        "closeup",
        "close up",
        "close-up",
        "illustration",
    }
)
_RECIPROCAL = frozenset({"other", "another", "eachother"})
_OPENING_PRONOUNS = frozenset({"he", "she", "it", "they", "his", "her", "its", "their"})
# A word is a noun if it ends an object in this share of its uses.
_MIN_NOUN_SHARE = 0.7


def mark_omissions(examples: Sequence[Example]) -> None:
    """FACTUAL leaves out nouns and counts. Taught as no nodes, they would vanish from long sentences."""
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
    """Changes the example in place."""
    _drop_unstated_links(example)
    _keep_participles(example)
    _follow_pronouns(example)
    for node in list(example.structure.objects):
        if example.phrase(node) in _POSITIONS:
            _make_attribute(example, node)
    if (
        example.structure.objects
        and example.phrase(first := min(example.structure.objects, key=min)) in _FRAMES
    ):
        _unlink_frame(example, first)
    return example


def _drop_unstated_links(example: Example) -> None:
    """Annotators put "a cat and a dog" side by side, and two that "walk together" next to each other."""
    _, attributes, relationships = example.structure
    for link in list(relationships):
        subject, (template, verb, marker), target = link
        if marker or not template.startswith(f"{VERB} ") or template == LITERAL:
            continue
        is_joint = subject == target or example.words[subject.stop : subject.stop + 1] == ["and"]
        if is_joint and _RECIPROCAL.isdisjoint(example.words):
            relationships.remove(link)
            if verb is not None and all(verb != other.verb for _, other, _ in relationships):
                attributes.extend((range(verb, verb + 1), owner) for owner in {subject, target})


def _keep_participles(example: Example) -> None:
    """To annotators a "tiled floor" has a tile. Other participles are attributes, and so is this one."""
    objects, attributes, relationships = example.structure
    for node, name in list(example.object_names.items()):
        links = [link for link in relationships if node in (link[0], link[2])]
        is_participle = example.phrase(node).endswith("ed") and not name.endswith("ed")
        # In "a dark haired man" the hair is needed, to be dark.
        if is_participle and len(links) == 1 and all(owner != node for _, owner in attributes):
            subject, _, target = links[0]
            objects.remove(node)
            relationships.remove(links[0])
            del example.object_names[node]
            attributes.append((node, target if subject == node else subject))


def _follow_pronouns(example: Example) -> None:
    """In "a shelf with a clock on it" the clock is on the shelf, as most annotators have it."""
    words, relationships = example.words, example.structure.relationships
    end = len(words) - 2
    if words[end:] in (["on", "it"], ["in", "it"]) and end not in example.structure.used_words():
        last = [predicate.marker for _, predicate, target in relationships if target.stop == end]
        for index, (subject, (_, _, marker), target) in enumerate(relationships):
            if example.phrase(marker) == "with" and marker in last:
                relationships[index] = target, Predicate(LITERAL, None, range(end, end + 1)), subject


def _make_attribute(example: Example, position: range) -> None:
    objects, attributes, relationships = example.structure
    links = [link for link in relationships if position in (link[0], link[2])]
    if not links or any(position == owner for _, owner in attributes):
        return
    if all(
        target == position and marker and 0 < position.stop - marker.start <= MAX_NODE_WORDS
        for _, (_, _, marker), target in links
    ):
        objects.remove(position)
        for link in links:
            subject, (_, verb, marker), _ = link
            relationships.remove(link)
            attributes.append((range(marker.start, position.stop), subject))
            if verb is not None:
                attributes.append((range(verb, verb + 1), subject))


def _unlink_frame(example: Example, frame: range) -> None:
    """A frame stays an object only if something else is said of it: "a blurry photo of a dog"."""
    objects, attributes, relationships = example.structure
    after = example.words[frame.stop : frame.stop + 1]
    before = example.words[: example.structure.phrase_start(frame)]
    if after in (["of"], ["shows"], ["showing"]) and ARTICLES.union(("this", "is")).issuperset(before):
        for link in list(relationships):
            subject, (_, verb, marker), target = link
            if frame in (subject, target) and (verb == frame.stop or frame.stop in marker):
                relationships.remove(link)
        is_linked = any(frame in (subject, target) for subject, _, target in relationships)
        if not is_linked and all(owner != frame for _, owner in attributes):
            objects.remove(frame)
