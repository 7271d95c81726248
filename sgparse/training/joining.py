"""Longer captions made from FACTUAL's short phrases, so that the parser meets full sentences."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from sgparse.sentences import MAX_WORDS
from sgparse.structure import Predicate, Structure
from sgparse.training.alignment import Example

_CONJUNCTIONS = [["and"], [","], [",", "and"], ["while"], ["as"]]
_FINITE_VERBS = {"is", "are", "has", "have", "was", "were"}
_CONJOINED_SHARE = 0.25


class Joiner:
    def __init__(self, examples: Sequence[Example], rng: random.Random) -> None:
        self._examples = [example for example in examples if example.structure.relationships]
        self._rng = rng
        self._by_topic: dict[str, list[Example]] = defaultdict(list)
        for example in self._examples:
            if _can_continue_a_noun(example):
                self._by_topic[example.words[example.structure.objects[0][-1]]].append(example)

    def sample(self, count: int) -> Iterator[Example]:
        """Up to `count` captions, each made of two or three phrases."""
        for _ in range(count if self._examples else 0):
            joined = self._extend(self._rng.choice(self._examples))
            if self._rng.random() < 0.3:
                joined = self._extend(joined)
            if len(joined.words) <= MAX_WORDS:
                yield joined

    def _extend(self, example: Example) -> Example:
        rng, objects = self._rng, example.structure.objects
        if rng.random() > _CONJOINED_SHARE:
            anchor = rng.choice([objects[0], objects[-1]])
            tails = self._by_topic.get(example.words[anchor[-1]], [])
            for tail in rng.sample(tails, min(len(tails), 5)):
                if _reads_naturally(example, anchor, tail):
                    return graft(example, anchor, tail)
        return conjoin(example, rng.choice(_CONJUNCTIONS), rng.choice(self._examples))


def conjoin(first: Example, conjunction: list[str], second: Example) -> Example:
    """Two phrases side by side, with no link between them."""
    shift = len(first.words) + len(conjunction)
    moved = _move(second.structure, shift, lambda node: _shifted(node, shift))
    return Example(first.words + conjunction + second.words, _merge(first.structure, moved))


def graft(first: Example, anchor: range, second: Example) -> Example:
    """Say of `anchor` what `second` says of its first noun.

    "man on a horse" and "a brown horse in a field" give "man on a horse in a field".
    """
    topic, *objects = second.structure.objects
    attributes = [(node, owner) for node, owner in second.structure.attributes if node.start >= topic.stop]
    tail = Structure(objects, attributes, second.structure.relationships)
    shift = len(first.words) - topic.stop
    moved = _move(tail, shift, lambda node: anchor if node == topic else _shifted(node, shift))
    return Example(first.words + second.words[topic.stop :], _merge(first.structure, moved))


def _can_continue_a_noun(example: Example) -> bool:
    """True if the first noun is followed by a predicate, and everything else by that."""
    topic, *others = example.structure.objects
    starts = [_start(predicate) for _, predicate, _ in example.structure.relationships]
    return (
        bool(others)
        and all(node.start > topic.stop for node in others)
        and all(start is None or start >= topic.stop for start in starts)
        and (topic.stop in starts or example.words[topic.stop] in _FINITE_VERBS)
        and example.words[topic.stop] not in {"of", "'s"}
    )


def _reads_naturally(example: Example, anchor: range, tail: Example) -> bool:
    after_topic = tail.structure.objects[0].stop
    if {example.words[n[-1]] for n in example.structure.objects} & set(tail.words[after_topic:]):
        return False
    is_finite = tail.words[after_topic] in _FINITE_VERBS
    if anchor.stop == len(example.words):
        return not is_finite
    # Only a verb reaches back past other nouns: "man in a hat" + "is riding a horse".
    has_verb = any(predicate.verb == after_topic for _, predicate, _ in tail.structure.relationships)
    is_subject = anchor == example.structure.relationships[0][0]
    return is_subject and (has_verb or is_finite) and _FINITE_VERBS.isdisjoint(example.words)


def _start(predicate: Predicate) -> int | None:
    return min([*predicate.marker, *([] if predicate.verb is None else [predicate.verb])], default=None)


def _move(structure: Structure, shift: int, place: Callable[[range], range]) -> Structure:
    def moved(predicate: Predicate) -> Predicate:
        verb = None if predicate.verb is None else predicate.verb + shift
        return Predicate(predicate.template, verb, _shifted(predicate.marker, shift))

    return Structure(
        [place(node) for node in structure.objects],
        [(place(node), place(owner)) for node, owner in structure.attributes],
        [(place(s), moved(predicate), place(o)) for s, predicate, o in structure.relationships],
    )


def _shifted(node: range, shift: int) -> range:
    return range(node.start + shift, node.stop + shift) if node else node


def _merge(first: Structure, second: Structure) -> Structure:
    return Structure(
        first.objects + second.objects,
        first.attributes + second.attributes,
        first.relationships + second.relationships,
    )
