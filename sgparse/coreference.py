"""Finds the earlier object that a pronoun or a definite noun refers to, by agreement and recency."""

import re
import tomllib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sgparse.model.lexicon import ARTICLES, UNITS
from sgparse.model.sentences import QUOTATION, Structure, is_content

TABLES = tomllib.loads(Path(__file__).with_name("nouns.toml").read_text(encoding="utf-8"))
_KINDS = {kind: frozenset(words.split()) for kind, words in TABLES["kinds"].items()}
_WORDS = {name: frozenset(words.split()) for name, words in TABLES["words"].items()}
_CONTRASTS = [frozenset(line.split()) for line in TABLES["words"]["contrasts"].strip().splitlines()]
_ENDINGS = {
    "female": re.compile(r"(?:woman|girl|lady|mother|tress)$"),
    "male": re.compile(r"(?:(?<!wo)(?<!hu)(?<!otto)man|boy|father)$"),
    "person": re.compile(r"(?:...ist|...ian|smith|keeper)$"),
}
_IRREGULAR = dict(pair.split(":") for pair in _WORDS["irregular"])

# Each pronoun's subject form.
PRONOUNS = {form: line.split()[0] for line in TABLES["words"]["pronouns"].split(",") for form in line.split()}
_SPEAKERS = ("i", "you", "we")
# Bounded, so that time stays linear in the length of a text.
_SENTENCES_REMEMBERED = 30
_SENTENCES_FOR_A_PRONOUN = 4


def singular(noun: str) -> str:
    if noun in _WORDS["singular"] or noun in _IRREGULAR:
        return _IRREGULAR.get(noun, noun)
    for ending, replacement in [
        (r"(?<!abdo)(?<!ra)men$", "man"),
        (r"(?<=..[^aeiou])(?<!cook)(?<!hood)(?<!mov)ies$", "y"),
        (r"(?:(?<=l)|(?<=lea)|(?<=ar))ves$", "f"),
        (r"(?:(?<=ss|sh|ch)|(?<=x)|(?<=bus|ato))es$", ""),
        (r"(?<=.[^s])s$", ""),
    ]:
        if (stem := re.sub(ending, replacement, noun)) != noun:
            return stem
    return noun


def may_be_plural(noun: str) -> bool:
    return noun in _WORDS["plural"] or noun in _WORDS["collective"] or singular(noun) != noun


def is_one_of(words: Sequence[str], start: int) -> bool:
    """Whether the phrase at `start` names a single member, as in "one of the dogs"."""
    is_counted = words[start] in UNITS or words[start].isdigit()
    return start >= 3 and words[start - 3 : start - 1] == ["one", "of"] and not is_counted


@dataclass
class Mention:
    """A noun or a pronoun, and the objects of the graph that it names."""

    words: list[str]
    qualities: set[str]  # the words of its attributes
    is_subject: bool  # nothing in its sentence leads to it
    is_definite: bool
    objects: list[int]
    is_counted: bool = False  # "two dogs", "several dogs"
    group: "Mention | None" = None  # of a member such as "one" or "the others"

    @property
    def pronoun(self) -> str | None:
        return PRONOUNS.get(" ".join(self.words))

    @property
    def is_plural(self) -> bool:
        head = self.words[-1]
        return head in _WORDS["plural"] or singular(head) != head or len(self.objects) > 1

    def is_a(self, kind: str) -> bool:
        head = singular(self.words[-1])
        if kind == "person" and any(map(self.is_a, ("male", "female", "child"))):
            return True
        return head in _KINDS.get(kind, ()) or bool(kind in _ENDINGS and _ENDINGS[kind].search(head))


class Discourse:
    """The mentions of a text so far. Call `begin` for each sentence, then `resolve` its nodes in order."""

    def __init__(self) -> None:
        self._sentences: deque[dict[range, Mention]] = deque(maxlen=_SENTENCES_REMEMBERED)

    def begin(self, words: Sequence[str], structure: Structure) -> None:
        self._words, self._structure = words, structure
        self._sentences.appendleft({})

    def resolve(self, node: range) -> list[int]:
        """The objects that the node refers to. If there are none, the caller adds new ones to the list."""
        words, structure = self._words, self._structure
        start = structure.phrase_start(node)
        attributes = structure.attributes_of(node)
        qualities = {words[i] for attribute in attributes for i in attribute}
        before = {*words[max(start - 2, 0) : node.start]}
        mention = Mention(
            list(words[node.start : node.stop]),
            qualities,
            all(target != node for _, _, target in structure.relationships),
            start > 0 and words[start - 1] in _WORDS["definite"] and before.isdisjoint(_WORDS["distinct"]),
            [],
            any(word.isdigit() or word in UNITS or word in _WORDS["counts"] for word in qualities | before),
        )
        earlier = None
        if pronoun := mention.pronoun:
            earlier = next(self._antecedents(pronoun, node), None)
        elif mention.is_definite and QUOTATION not in mention.words and not is_one_of(words, start):
            # Only what stands before the noun, or places it, tells which one is meant.
            telling = {
                words[i] for attribute in attributes if attribute.start <= node.stop for i in attribute
            }
            earlier = self._same_noun(mention, node, telling)
        if earlier:
            mention.is_counted = earlier.is_counted
            mention.words, mention.objects = earlier.words, earlier.objects
            mention.qualities |= earlier.qualities
        self._sentences[0][node] = mention
        return mention.objects

    def substituted(self, node: range) -> tuple[int, bool] | None:
        """The object whose noun a resolved node stands for, and whether the node is a single thing.

        In "a red car and a blue one" that is the car, and in "five cups, two of them blue" the cups.
        """
        mention = self._sentences[0][node]
        word = " ".join(mention.words)
        is_single = word in _WORDS["substitutes"] or word in _WORDS["single_members"]
        if not (is_single or word in _WORDS["members"] or word in UNITS or word.isdigit()):
            return None
        for mentions in self._sentences:
            earlier = [other for other in mentions.values() if other.objects]
            # "One hand" goes with "the other". Failing a group, a subject goes with the first subject.
            paired = [other.group or other for other in earlier if other.group or "one" in other.qualities]
            kind = paired[-1] if paired else self._group_among(earlier, node)
            if not kind and earlier and word in _WORDS["substitutes"]:
                kind = earlier[0 if mention.is_subject else -1]
            if kind:
                mention.group = kind if kind.is_plural else None
                mention.words = [*kind.words[:-1], singular(kind.words[-1]) if is_single else kind.words[-1]]
                return kind.objects[0], is_single
        return None

    def _group_among(self, mentions: list[Mention], member: range) -> Mention | None:
        """The likeliest group of a member: one that is counted, named just before it, or a subject."""
        words, start = self._words, self._structure.phrase_start(member)
        article = words[start - 1] if start and words[start - 1] in ARTICLES else ""
        pause = start - 1 - bool(article)
        last = next((m for node, m in self._sentences[0].items() if node.stop == pause), None)

        def evidence(group: Mention) -> tuple[bool, bool, bool]:
            is_just_before = group is last and not is_content(words[pause])
            return group.is_counted and article in ("", "the"), is_just_before, group.is_subject

        groups = [mention for mention in mentions if mention.is_plural and any(evidence(mention))]
        return max(groups, key=evidence, default=None)

    def _others(self, node: range) -> Iterator[list[Mention]]:
        """Each sentence's mentions, latest sentence first. A thing is not what it is related to."""
        current = self._sentences[0]
        ends = [end for subject, _, target in self._structure.links_of(node) for end in (subject, target)]
        related = [current[end].objects for end in ends if end in current]
        for sentence in self._sentences:
            yield [
                mention for mention in sentence.values() if mention.objects and mention.objects not in related
            ]

    def _antecedents(self, pronoun: str, node: range) -> Iterator[Mention]:
        """Yield what a pronoun may refer to, likeliest first. Its own sentence seldom has the noun."""
        current, *earlier = self._others(node)
        if pronoun in _SPEAKERS:
            yield from (m for mentions in [current, *earlier] for m in mentions if m.pronoun == pronoun)
            return
        sentences = [*earlier[:_SENTENCES_FOR_A_PRONOUN], current]
        sentences = [[m for m in mentions if m.pronoun not in _SPEAKERS] for mentions in sentences]
        sentences = [sorted(mentions, key=lambda mention: not mention.is_subject) for mentions in sentences]
        if pronoun == "they":
            for mentions in sentences:
                subjects = [mention for mention in mentions if mention.is_subject]
                if len(subjects) > 1 and not subjects[0].is_plural:  # "a man and a woman"
                    objects = list(dict.fromkeys(index for mention in subjects for index in mention.objects))
                    yield Mention(["they"], set(), True, True, objects)
                yield from (m for m in mentions if m.is_plural or m.words[-1] in _WORDS["collective"])
            return
        single = [mention for mentions in sentences for mention in mentions if not mention.is_plural]
        if pronoun == "it":
            yield from (m for m in single if not m.is_a("person") and m.words[-1] not in ("he", "she"))
            return
        other, its_pronoun = ("female", "she") if pronoun == "he" else ("male", "he")
        single = [mention for mention in single if not mention.is_a(other) and mention.words != [its_pronoun]]
        yield from (mention for mention in single if mention.is_a("person") or mention.words == [pronoun])
        yield from (mention for mention in single if mention.is_subject and mention not in current)

    def _same_noun(self, mention: Mention, node: range, telling: set[str]) -> Mention | None:
        current, *earlier = self._others(node)
        # "The man in red and the man in blue" are two, whatever went before.
        taken = [other.objects for other in current if other.is_definite]
        candidates = [
            other
            for mentions in [current, *earlier]
            for other in mentions
            if other.objects not in taken
            and other.is_plural == mention.is_plural
            and not _contradict(telling, other.qualities)
        ]
        same = [other for other in candidates if _is_ending(mention.words, other.words)]
        same = same or [other for other in candidates if other.is_a(singular(" ".join(mention.words)))]
        return max(same, key=lambda other: len(other.qualities & telling), default=None)


def _contradict(first: set[str], second: set[str]) -> bool:
    """Whether two descriptions differ in a contrast. "The black dog" may be a black and white one."""
    return any(line & first and line & second and not line & first & second for line in _CONTRASTS)


def _is_ending(first: list[str], second: list[str]) -> bool:
    """Whether one name ends the other, as "pool" ends "swimming pool"."""
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))
