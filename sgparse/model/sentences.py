"""Splits text into sentences of lower-case words, and defines a sentence's graph in word positions."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Pairs of words are scored, so the cost of a sentence is quadratic in its length.
MAX_WORDS = 64
# The one word that the network reads in place of quoted text. No other word has a quotation mark.
QUOTATION = 'quote"'

_LAST_LATIN_LETTER = "\u024f"
_LETTERS = r"[^\W_](?:[^\W_]|[\u0300-\u036f])*"  # with their combining accents
_JOINT = r"(?:-|(?<=\d)[.,:](?=\d)|['\u2019](?!s\b))"  # t-shirt, 10:30, o'clock
_BLOCK_TAG = r"</?(?:p|br|div|h[1-6]|li|t[dhr]|title|figcaption)\b[^<>]{0,500}>"
_ENTITY = re.compile(r"&#?\w{2,8};")
_QUOTED = r"""
    (?<!\w) (?: (?P<double>["\u201c\u00ab]|``) (?!(?<=\d\ ")\ )    # not inches
              | ['\u2018] (?!(?:[snmdt]|em|ll|[rv]e)\b) (?=[^\W\d]) )    # not a clipped word
    [\ \#(]{0,2} (?P<quoted>\w.{0,200}?) (?<=\w) (?P<ending>[^\w\n]{0,9}?)
    (?(double)(?:["\u201d\u00bb]|'')|['\u2019]) (?!\w)
"""
_NOISE = r"""
      (?:https?://|www\.)[^\s<]*[^\s<.,;:!?] | \w{1,63}\.(?:com|net|org|co\.uk)\b
    | (?!<person>)</?[a-z][^<>]{0,500}>    # Conceptual 12M writes <PERSON> for a name
    | [$\u00a3\u20ac]\ ?\d+(?:[.,]\d+)* | \d{1,3}\ ?% | :[01]\.\d+    # a price, a share, a prompt's weight
    | (?<!\S)--(?:ar|chaos|niji|no|q|s|seed|style|stylize|v)\b.*    # a prompt's flags
    | (?:\#[a-z]\w*\ *){2,}
"""
_PUNCTUATION = (
    {"\u2013": "-", "'": "'s"} | dict.fromkeys("()[]\u2014", ",") | dict.fromkeys("\u00b7\u2022", "|")
)
_TOKEN = re.compile(
    rf"""
      {_QUOTED}
    | (?P<stop>[.!?](?=["')\u201d]?(?:[\s<]|$)) | \n | {_BLOCK_TAG})
    | (?P<noise>{_NOISE})
    | (?:mrs?|dr|st|mt)\.(?=\ +\w)    # an abbreviation, whose period ends nothing
    | {_LETTERS}(?:{_JOINT}{_LETTERS})*
    | ['\u2019]s\b | (?<=\ws)['\u2019](?=\ \w)
    | [,;:&/|()\[\]\u2014\u00b7\u2022]
    | (?<=\S\ )[-\u2013](?=\ \S)    # Conceptual Captions writes "snow - capped"
    """,
    re.VERBOSE | re.IGNORECASE,
)
_WHOLLY_QUOTED = re.compile(rf"\s*{_QUOTED}\W*", re.VERBOSE)


class Sentence(NamedTuple):
    """Words, each with its character offsets in the text."""

    words: list[str]
    offsets: list[tuple[int, int]]

    def span(self, positions: range) -> tuple[int, int]:
        """The characters from the first of these words to the last."""
        return self.offsets[positions[0]][0], self.offsets[positions[-1]][1]


class Predicate(NamedTuple):
    """The words of a relationship, and the template that turns them into its name."""

    template: str
    verb: int | None
    marker: range  # empty if there is none


Link = tuple[range, Predicate, range]  # subject, predicate, object


@dataclass
class Structure:
    """A sentence's graph, whose nodes are ranges of words. Training aligns it, and decoding finds it."""

    objects: list[range] = field(default_factory=list)
    attributes: list[tuple[range, range]] = field(default_factory=list)  # attribute, object
    relationships: list[Link] = field(default_factory=list)
    # The word that negates a fact, by the last words of the fact's two ends.
    negations: dict[tuple[int, int], int] = field(default_factory=dict)

    def attributes_of(self, noun: range) -> list[range]:
        return [node for node, owner in self.attributes if owner == noun]

    def links_of(self, noun: range) -> list[Link]:
        return [link for link in self.relationships if noun in (link[0], link[2])]

    def remove(self, noun: range) -> None:
        """Remove an object, with its attributes and relationships."""
        self.objects.remove(noun)
        self.attributes = [(node, owner) for node, owner in self.attributes if owner != noun]
        links = self.links_of(noun)
        self.relationships = [link for link in self.relationships if link not in links]

    def phrase_start(self, noun: range) -> int:
        """The first word of an object, or of the attributes in front of it."""
        return min(node.start for node in [noun, *self.attributes_of(noun)])

    def facts(self) -> list[tuple[range, range]]:
        """The two ends of each attribute and relationship."""
        return [*self.attributes, *((subject, target) for subject, _, target in self.relationships)]

    def used_words(self) -> set[int]:
        used = {i for node in self.objects for i in node} | {i for node, _ in self.attributes for i in node}
        for _, (_, verb, marker), _ in self.relationships:
            used.update(marker, () if verb is None else (verb,))
        return used


def split_sentences(text: str) -> Iterator[Sentence]:
    """Split text into non-empty sentences of at most MAX_WORDS words."""
    words: list[str] = []
    offsets: list[tuple[int, int]] = []
    for word, span in _words(text):
        if not word:
            if words:
                yield Sentence(words, offsets)
            words, offsets = [], []
            continue
        if word == "," and words[-1:] in ([], [","]):  # brackets, as in "((best quality)), a cat"
            continue
        if len(words) == MAX_WORDS:
            cut = _last_pause(words)
            yield Sentence(words[:cut], offsets[:cut])
            words, offsets = words[cut:], offsets[cut:]
        words.append(word)
        offsets.append(span)
    if words:
        yield Sentence(words, offsets)


def quotations(text: str) -> set[tuple[int, int]]:
    """The spans of a text's quotations."""
    return {span for word, span in _words(text) if word == QUOTATION}


def _words(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield words with their offsets, and "" where a sentence ends. Noise and other scripts are left out."""
    text, places = _unescape(text)
    whole = _WHOLLY_QUOTED.fullmatch(text)  # then the marks enclose the caption, not text in the image
    is_enclosed = whole and not re.search(r"""["\u201c]|\s['\u2018](?!s\b)""", whole["quoted"])
    for token in _TOKEN.finditer(text, whole.start("quoted") if whole and is_enclosed else 0):
        if token["quoted"]:
            yield QUOTATION, (places[token.start("quoted")], places[token.end("quoted")])
            is_capital_next = text[token.end() : token.end() + 2].isupper()
            if "." in token["ending"] or (is_capital_next and token["ending"] in ("!", "?")):
                yield "", (0, 0)
        elif token["stop"]:
            yield "", (0, 0)
        elif not token["noise"]:
            # Words are normalised one by one, as doing that to the text could change its length.
            word = unicodedata.normalize("NFKC", token[0]).lower().replace("\u2019", "'")
            if (word := _PUNCTUATION.get(word, word))[0] <= _LAST_LATIN_LETTER:
                yield word, (places[token.start()], places[token.end()])


def is_content(word: str) -> bool:
    """Whether a word can begin or end a node, which punctuation and the possessive cannot."""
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
