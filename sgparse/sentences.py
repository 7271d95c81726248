"""Text to sentences of lower-case words that remember where they stood."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

# Pairs of words are scored, so the cost of a sentence is quadratic in its length.
MAX_WORDS = 48

_LAST_LATIN_LETTER = "\u024f"
_LETTERS = r"[^\W_](?:[^\W_]|[\u0300-\u036f])*"  # with their combining accents
_JOINT = r"(?:-|(?<=\d)[.,:](?=\d)|['\u2019](?!s\b))"  # t-shirt, 10:30, o'clock
_TOKEN = re.compile(
    rf"""
      (?P<noise>(?:https?://|www\.)\S*[^\s.,;:!?] | </?[a-z][^<>]{{0,500}}> | &\#?\w{{2,8}};)
    | (?:mrs?|dr|st|mt)\.(?=\ +\w)    # an abbreviation, whose period ends nothing
    | {_LETTERS}(?:{_JOINT}{_LETTERS})*
    | ['\u2019]s\b
    | [,;:&/] | (?<=\w\ )-(?=\ \w)    # Conceptual Captions writes "snow - capped"
    | (?P<stop>[.!?](?=["')\u201d]?(?:\s|$))|\n)
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Sentence(NamedTuple):
    words: list[str]
    offsets: list[tuple[int, int]]

    def span(self, positions: range) -> tuple[int, int]:
        """The characters from the first of these words to the last."""
        return self.offsets[positions[0]][0], self.offsets[positions[-1]][1]


def split_sentences(text: str) -> Iterator[Sentence]:
    """Non-empty sentences of at most MAX_WORDS words. Symbols, URLs and markup are left out."""
    words: list[str] = []
    offsets: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(text):
        if token["noise"]:
            continue
        if token["stop"]:
            if words:
                yield Sentence(words, offsets)
            words, offsets = [], []
            continue
        if len(words) == MAX_WORDS:
            cut = _last_pause(words)
            yield Sentence(words[:cut], offsets[:cut])
            words, offsets = words[cut:], offsets[cut:]
        # Words are normalised one by one, as doing that to the text could change its length.
        words.append(unicodedata.normalize("NFC", token[0]).lower().replace("\u2019", "'"))
        offsets.append(token.span())
    if words:
        yield Sentence(words, offsets)


def is_content(word: str) -> bool:
    """False for punctuation, the possessive and other scripts, which cannot begin or end a node."""
    return word[0].isalnum() and word[0] <= _LAST_LATIN_LETTER


def _last_pause(words: list[str]) -> int:
    pauses = (i + 1 for i, word in enumerate(words) if word in {",", ";", ":"})
    return max(pauses, default=len(words))
