"""Text to sentences of lower-case words that remember where they stood."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Pairs of words are scored, so the cost of a sentence is quadratic in its length.
MAX_WORDS = 64

_LAST_LATIN_LETTER = "\u024f"
_LETTERS = r"[^\W_](?:[^\W_]|[\u0300-\u036f])*"  # with their combining accents
_JOINT = r"(?:-|(?<=\d)[.,:](?=\d)|['\u2019](?!s\b))"  # t-shirt, 10:30, o'clock
_BLOCK_TAG = r"</?(?:p|br|div|h[1-6]|li|t[dhr]|title|figcaption)\b[^<>]{0,500}>"
_ENTITY = re.compile(r"&#?\w{2,8};")
_TOKEN = re.compile(
    rf"""
      (?P<stop>[.!?](?=["')\u201d]?(?:[\s<]|$)) | \n | {_BLOCK_TAG})
    | (?P<noise>(?:https?://|www\.)[^\s<]*[^\s<.,;:!?] | </?[a-z][^<>]{{0,500}}>)
    | (?:mrs?|dr|st|mt)\.(?=\ +\w)    # an abbreviation, whose period ends nothing
    | {_LETTERS}(?:{_JOINT}{_LETTERS})*
    | ['\u2019]s\b
    | [,;:&/] | (?<=\w\ )-(?=\ \w)    # Conceptual Captions writes "snow - capped"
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
    """Non-empty sentences of at most MAX_WORDS words. Symbols, URLs, tags and other scripts are left out."""
    words: list[str] = []
    offsets: list[tuple[int, int]] = []
    text, places = _unescape(text)
    for token in _TOKEN.finditer(text):
        # Words are normalised one by one, as doing that to the text could change its length.
        word = unicodedata.normalize("NFKC", token[0]).lower().replace("\u2019", "'")
        if token["noise"] or word[0] > _LAST_LATIN_LETTER:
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
        words.append(word)
        offsets.append((places[token.start()], places[token.end()]))
    if words:
        yield Sentence(words, offsets)


def is_content(word: str) -> bool:
    """False for punctuation and the possessive, which cannot begin or end a node."""
    return word[0].isalnum()


def _unescape(text: str) -> tuple[str, Sequence[int]]:
    """The text with one character for each HTML entity, and the offset that each of its places had."""
    if "&" not in text:
        return text, range(len(text) + 1)
    inside = {place for entity in _ENTITY.finditer(text) for place in range(entity.start() + 1, entity.end())}
    plain = _ENTITY.sub(lambda entity: sign if len(sign := html.unescape(entity[0])) == 1 else " ", text)
    return plain, [place for place in range(len(text) + 1) if place not in inside]


def _last_pause(words: list[str]) -> int:
    pauses = (i + 1 for i, word in enumerate(words) if word in {",", ";", ":"})
    return max(pauses, default=len(words))
