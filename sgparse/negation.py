"""Finds the word that denies an attribute or a relationship. The network does not."""

from collections.abc import Sequence

from sgparse.model.lexicon import ARTICLES
from sgparse.model.structure import Predicate, Structure

_NEGATIONS = frozenset(
    {"not", "never", "cannot", "neither", "nor"} | {"isnt", "arent", "wasnt", "doesnt", "dont", "hasnt"}
)
_NO = frozenset({"no", "neither"})
_FILLERS = frozenset({"be", "been", "being", "even", "quite", "so", "too", "very", "yet"})  # "not very tall"
_AFFIRMING = frozenset({"only", "merely", "simply"})  # "not only tall"


def not_before(words: Sequence[str], start: int) -> int | None:
    place = start - 1
    if place > 1 and words[place] == "or":  # "not red or blue"
        place -= 2
    elif place > 0 and (words[place] in _FILLERS or _is_adverb(words[place]) or is_no_longer(words, place)):
        place -= 1
    if place < 0:
        return None
    is_negation = words[place] in _NEGATIONS or words[place].endswith("n't") or is_no_longer(words, place + 1)
    return place if is_negation else None


def denial(
    words: Sequence[str], structure: Structure, subject: range, predicate: Predicate, target: range
) -> int | None:
    """Of a relationship: "is not wearing a hat", "has no hat"."""
    if not _NO.isdisjoint(words) and (predicate.marker or predicate.verb is not None):
        for noun in (subject, target):
            if (place := _no_before(words, structure, noun)) is not None:
                return place
    return not_before(words, predicate.marker.start if predicate.verb is None else predicate.verb)


def is_no_longer(words: Sequence[str], place: int) -> bool:
    return place > 0 and words[place] == "longer" and words[place - 1] == "no"


def _no_before(words: Sequence[str], structure: Structure, noun: range) -> int | None:
    start = structure.phrase_start(noun)
    start -= start > 0 and words[start - 1] in ARTICLES  # "neither the dog nor the cat"
    if start and words[start - 1] in ("or", "nor"):  # "no windows or doors"
        earlier = next((other for other in structure.objects if other.stop == start - 1), None)
        return None if earlier is None else _no_before(words, structure, earlier)
    return start - 1 if start and words[start - 1] in _NO else None


def _is_adverb(word: str) -> bool:
    return word.endswith("ly") and word not in _AFFIRMING
