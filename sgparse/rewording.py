"""Rewords bare labels and rare numbers, which the network learned to drop as tags, sizes and codes."""

import re
from collections.abc import Sequence
from itertools import takewhile

from sgparse.coreference import may_be_plural
from sgparse.model.lexicon import POSSESSIVES, UNITS, Lexicon
from sgparse.model.sentences import Structure, is_content

# Before these words the network finds the noun in "apple", and still none in "wow" or "high quality".
REST_OF_A_LIST = ["and", "dog"]

_LONGEST_LABEL = 4
_LONGEST_COUNTED_PHRASE = 5
_NUMBER = re.compile(
    r"""
      (?!(?:1[5-9]|20)\d\d$) [1-9]\d{0,3} (?:,\d{3})*    # no year
    | eleven | (?:twen|thir|four|for|fif|six|seven|eigh|nine) (?:teen|ty(?:-\w+)?)
    """,
    re.VERBOSE,
)
_SPELLED = {"1": "one", "2": "two", "3": "three", "4": "four"}
_FAMILIAR = UNITS | {"2", "3", "4", "5"}
_BEFORE_A_COUNT = POSSESSIVES | {"all", "and", "are", "only", "or", "the", "these", "those"}
_NUMBER_ENDINGS = UNITS | {"hundred", "thousand", "million"}  # "twenty two" is left whole


def as_label(words: Sequence[str], lexicon: Lexicon) -> list[str]:
    """The words before any punctuation, if they could be a label such as "cats" or "a photo of cats"."""
    label = list(takewhile(is_content, words))
    is_short = 0 < len(label) <= _LONGEST_LABEL
    return label if is_short and not label[-1].isdigit() and not lexicon.find_negations(label) else []


def first_of_list(structure: Structure, label: Sequence[str]) -> Structure:
    """Of a list that begins with `label`, the object that ends the label and the attributes before it."""
    nouns = [node for node in structure.objects if node.stop == len(label)]
    attributes = [
        (node, noun) for node, noun in structure.attributes if noun in nouns and node.stop < noun.stop
    ]
    return Structure(nouns, attributes)


def with_familiar_counts(words: Sequence[str], lexicon: Lexicon) -> list[str]:
    """The words, with a count that the network knows well in place of each rare one."""
    reworded = list(words)
    for place, word in enumerate(words):
        if _NUMBER.fullmatch(word) and _is_rare_count(reworded, place, lexicon):
            reworded[place] = _SPELLED.get(word, "five")
    return reworded


def _is_rare_count(words: Sequence[str], place: int, lexicon: Lexicon) -> bool:
    """Whether a rare number opens a noun phrase that agrees with it: "8 red cups", but not "size 8 shoes"."""
    before = words[place - 1] if place else ","
    is_verb_or_preposition = before in lexicon.lemmas or before in lexicon.markers
    if is_content(before) and not is_verb_or_preposition and before not in _BEFORE_A_COUNT:
        return False
    after = words[place + 1 : place + 1 + _LONGEST_COUNTED_PHRASE]
    phrase = list(takewhile(lambda word: word not in lexicon.markers, after))
    if not phrase or not phrase[0][0].isalpha() or phrase[0] in _NUMBER_ENDINGS:
        return False
    if any(map(may_be_plural, phrase)):
        return words[place] not in _FAMILIAR
    # Training named the members of a group only in words: "five cups, 3 blue and 2 white".
    return words[place] == "1" or (before in (",", "and") and not _FAMILIAR.isdisjoint(words[:place]))
