"""How the words of a caption become the names of a graph. Training fills the tables."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

# In a template, the place of an optional verb: "{verb} on" gives both "sit on" and "on".
VERB = "{verb}"
# The template of a relationship that is named by its own words, as most are.
LITERAL = "{verb} {marker}"
ARTICLES = frozenset({"a", "an", "the"})
POSSESSIVES = frozenset({"his", "her", "its", "their"})
PLACES = frozenset(
    {"back", "base", "both", "bottom", "center", "centre", "corner", "edge", "either", "end", "far"}
    | {"front", "left", "middle", "midst", "rear", "right", "side", "sides", "top"}
)

UNITS = frozenset({"one", "two", "three", "four", "five", "six", "seven", "eight", "nine"})

_LONGEST_MARKER = 5
_ENDING = re.compile(r"(?<=...)(?:(?:(?<=([bdgmnpt]))\1)?(?:ing|ed)|(?<![su'])s)$")


def wording(words: Sequence[str]) -> str:
    """The form under which a marker is looked up: "on the top of" is "on top of"."""
    return " ".join(word for word in words if word not in ARTICLES)


@dataclass(frozen=True)
class Lexicon:
    """The tables that name a graph's nodes.

    A marker is the part of a relationship that is not its verb: "on top of", "with", "'s".
    """

    templates: list[str]
    markers: dict[str, list[int]]  # wording -> the templates that it supports; "" stands for no marker
    marker_names: dict[str, str]  # "beneath" -> "under"
    negations: list[str]  # the words that may negate a fact: "not", "except"
    lemmas: dict[str, str]  # "sitting" -> "sit", for the verbs of the training captions
    dictionary: dict[str, str]  # the same for all other English verbs
    object_names: dict[str, str]  # "cell phone" -> "cellphone"
    attribute_names: dict[str, str]  # "two" -> "2"

    def find_markers(self, words: Sequence[str]) -> Iterator[tuple[range, list[int]]]:
        """Every run of words that supports some templates, with those templates."""
        kept = [i for i, word in enumerate(words) if word not in ARTICLES]
        for n, first in enumerate(kept):
            if words[first] not in self._openers:
                continue
            if first and self.marker_name(words[first - 1 : first + 1]) == "without" != words[first]:
                continue  # the "of" of "free of" would say the opposite
            phrase = ""
            for last in kept[n : n + _LONGEST_MARKER]:
                phrase = f"{phrase} {words[last]}" if phrase else words[last]
                if phrase in self.markers:
                    yield range(first, last + 1), self.markers[phrase]
                elif words[last] == "of" and words[last - 1] in PLACES:  # "on the sunny side of"
                    yield range(first, last + 1), [self.templates.index(LITERAL)]

    def marker_name(self, words: Sequence[str]) -> str:
        phrase = wording(words)
        return self.marker_names.get(phrase, phrase)

    @cached_property
    def _openers(self) -> set[str]:
        return {marker.partition(" ")[0] for marker in self.markers}

    @cached_property
    def actions(self) -> set[str]:
        """The verbs that say something even without an object."""
        return set(self.lemmas.values()) - {"be", "have", "wear"}

    def find_negations(self, words: Sequence[str]) -> list[int]:
        """The places of the words that may negate a fact. The network decides whether they do."""
        return [i for i, word in enumerate(words) if word in self._negations]

    @cached_property
    def _negations(self) -> set[str]:
        return set(self.negations)

    def lemma(self, verb: str) -> str:
        """The verb's base form. A word that is in no dictionary just loses its ending."""
        return self.lemmas.get(verb) or self.dictionary.get(verb) or _ENDING.sub("", verb)
