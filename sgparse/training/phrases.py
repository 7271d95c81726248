"""What the generator borrows from FACTUAL: whole phrases with their graphs, and words."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sgparse.model.lexicon import ARTICLES, LITERAL
from sgparse.model.structure import Predicate, Structure
from sgparse.training.example import Example

_FINITE = frozenset({"is", "are", "has", "have"})
_UNLABELLED = ARTICLES | _FINITE | {"and", "his", "her", "some"}
_PEOPLE = frozenset(
    {"man", "woman", "person", "boy", "girl", "people", "child", "lady", "guy", "men", "player"}
)


class Phrases(NamedTuple):
    examples: dict[str, list[Example]]
    words: dict[str, list[str]]


def collect_phrases(examples: Sequence[Example]) -> Phrases:
    """Only graphs that account for every word are used, as a longer sentence would inherit their gaps."""
    whole = [e for e in examples if e.structure.relationships and _is_whole(e)]
    verbs = [(e, p.verb) for e in whole for _, p, _ in e.structure.relationships if p.verb is not None]
    finite = {id(e) for e, verb in verbs if e.words[verb].endswith("s")}
    finite |= {id(e) for e in whole if not _FINITE.isdisjoint(e.words)}
    return Phrases(
        {
            "PHRASE": [e for e in whole if id(e) not in finite],
            "STATEMENT": [e for e in whole if id(e) in finite],
            "DEED": [deed for e in whole if (deed := _verb_phrase(e))],
        },
        {
            "ANY_NOUN": _repeated(
                e.phrase(node)
                for e in whole
                for node in e.structure.objects
                if not e.phrase(node).endswith(("s", "ed"))
            ),
            "ANY_QUALITY": _repeated(
                e.phrase(node)
                for e in whole
                for node, owner in e.structure.attributes
                if len(node) == 1
                and node.stop == owner.start
                and not e.attribute_names.get(node, "").isdigit()
            ),
            "ANY_VERB": _repeated(
                e.lemmas[p.verb]
                for e in whole
                for _, p, _ in e.structure.relationships
                if p.verb in e.lemmas and p.template == LITERAL and not p.marker
            ),
        },
    )


def _is_whole(example: Example) -> bool:
    used = example.structure.used_words()
    return all(i in used or word in _UNLABELLED for i, word in enumerate(example.words))


def _repeated(phrases: Iterable[str]) -> list[str]:
    """What occurs once is often a slip."""
    return [phrase.replace(" ", "_") for phrase, count in Counter(phrases).items() if count > 1]


def _verb_phrase(example: Example) -> Example | None:
    """Of "a man is riding a horse": "ride a horse", whose subject is the empty node."""
    (subject, *objects), attributes, relationships = example.structure
    start = subject.stop + (example.words[subject.stop : subject.stop + 1] in (["is"], ["are"]))
    verbs = [predicate.verb for _, predicate, _ in relationships if predicate.verb is not None]
    if example.phrase(subject) not in _PEOPLE or verbs != [start] or example.words[start].endswith("ed"):
        return None
    if any(target == subject or 0 < marker.stop <= start for _, (_, _, marker), target in relationships):
        return None
    if any((node.start >= start) == (owner == subject) for node, owner in attributes):
        return None

    def moved(node: range) -> range:
        return range(node.start - start, node.stop - start) if node and node != subject else range(0)

    structure = Structure(
        list(map(moved, objects)),
        [(moved(node), moved(owner)) for node, owner in attributes if owner != subject],
        [
            (moved(s), Predicate(template, None if verb is None else 0, moved(marker)), moved(o))
            for s, (template, verb, marker), o in relationships
        ],
    )
    return Example([example.lemmas[start], *example.words[start + 1 :]], structure)
