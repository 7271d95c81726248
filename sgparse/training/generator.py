"""A generator of sentences with known graphs, from a grammar and from FACTUAL's phrases.

A rule is a name with an indented line for each alternative: `weight items | facts`. An item is

    variable:choice/choice.argument(variables)?      of which only one choice is required.

- A choice is a rule, a word class, or words joined by `_`. A final `?` makes the item optional.
- A variable gathers the rule's own `x`, or failing that its words. `x`, `y`, `z` and `u` gather objects.
- The argument replaces `$` in a rule, or inflects a word: pl, s, ing, past, done, base, fin (agreeing).
- The variables in brackets are the rule's `s` and `t`.

A fact is `object attribute`, or `subject verb+marker object template`. Markers are named `m` or `n`.
Without a template the words name the relationship, and `?` leaves the name to FACTUAL.
A fact that ends in `!d` is negated by `d`. `!d` alone negates the first fact that is
stated after `d`, and `x !d` the first after `x`.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from sgparse.model.lexicon import ARTICLES, LITERAL
from sgparse.model.sentences import MAX_WORDS, Predicate, Structure
from sgparse.training.examples import UNNAMED, Example

GRAMMAR = [Path(__file__).with_name(name) for name in ("grammar.txt", "web_grammar.txt", "words.txt")]

_ITEM = re.compile(r"(?:(\w):)?([^.(?]+)(?:\.([^(?]+))?(?:\((.+)\))?(\?)?")
_ALTERNATIVE = re.compile(r" +(?:([\d.]+) )?([^|]+)(?:\|(.+))?")
_OPTIONAL_SHARE = 0.3
_USUAL_WORDS = 17  # of longer sentences, which cost more and teach no more, ever fewer are kept
_FINITE = frozenset({"is", "are", "has", "have"})
_UNLABELLED = ARTICLES | _FINITE | {"and", "his", "her", "some"}
_PEOPLE = frozenset(
    {"man", "woman", "person", "boy", "girl", "people", "child", "lady", "guy", "men", "player"}
)

# The singular forms, of which one is drawn, and the plural.
_AGREEING = {
    "be": (["is"], "are"),
    "was": (["was"], "were"),
    "have": (["has"], "have"),
    "isn't": (["isn't", "isn't", "isn't", "wasn't", "isnt"], "aren't"),
    "doesn't": (["doesn't", "doesn't", "doesn't", "didn't", "doesnt"], "don't"),
    "it": (["it"], "them"),
    "he": (["he", "she"], "they"),
    "him": (["him", "her"], "them"),
}

# A noun has one irregular form and a verb two, which tells them apart.
Irregular = Mapping[tuple[str, int], Sequence[str]]
Variables = defaultdict[str, list[range]]


class Phrases(NamedTuple):
    """Phrases and words, by the names under which the grammar asks for them."""

    examples: dict[str, list[Example]]
    words: dict[str, list[str]]


def collect_phrases(examples: Sequence[Example]) -> Phrases:
    """Collect the phrases whose graphs account for every word, as a sentence would inherit their gaps."""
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
    """The phrases that recur, as what occurs once is often a slip."""
    return [phrase.replace(" ", "_") for phrase, count in Counter(phrases).items() if count > 1]


def _verb_phrase(example: Example) -> Example | None:
    """Turn "a man is riding a horse" into "ride a horse", whose subject is the empty node."""
    subject, *objects = example.structure.objects
    attributes, relationships = example.structure.attributes, example.structure.relationships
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


class Grammar:
    """The rules and word classes of some grammar files."""

    def __init__(self, paths: Iterable[Path] = GRAMMAR) -> None:
        self.rules: dict[str, list[tuple[float, str, str]]] = {}
        self.classes: dict[str, list[str]] = {}
        text = "\n".join(re.sub(r"(?m)^#.*", "", path.read_text(encoding="utf-8")) for path in paths)
        for name, is_class, body in re.findall(r"(?m)^(\w+)( =)?(.*(?:\n .*)*)", text):
            if is_class:
                self.classes[name] = body.split()
            else:
                lines = (_ALTERNATIVE.findall(line)[0] for line in body.splitlines()[1:])
                self.rules[name] = [(float(weight or 1), items, facts) for weight, items, facts in lines]
        entries = (entry.split(":") for entry in self.classes.pop("IRREGULAR", []))
        self.irregular = {(word, len(forms)): forms for word, *forms in entries}

    def generate(self, rng: random.Random, phrases: Phrases, rule: str = "SENTENCE") -> Example:
        while True:
            draft = _Draft(self, phrases, rng)
            draft.expand(rule, "", [], [])
            if len(draft.words) <= min(_USUAL_WORDS / (1 - rng.random()) ** 0.5, MAX_WORDS):
                return draft.finish()


class _Draft:
    """One sentence. Facts and agreement wait for its end, as a subject may follow its verb."""

    def __init__(self, grammar: Grammar, phrases: Phrases, rng: random.Random) -> None:
        self._grammar, self._phrases, self._rng = grammar, phrases, rng
        self.words: list[str] = []
        self._structure = Structure()
        self._facts: list[tuple[list[str], Variables]] = []
        self._forms: dict[int, tuple[str, list[range]]] = {}  # a word's form, and what it agrees with

    def expand(self, choice: str, argument: str, subject: list[range], verb: list[range]) -> list[range]:
        start, rng = len(self.words), self._rng
        if alternatives := self._grammar.rules.get(choice):
            _, items, facts = rng.choices(alternatives, [weight for weight, *_ in alternatives])[0]
            variables: Variables = defaultdict(list, s=subject, t=verb)
            for item in items.replace("$", argument).split():
                self._add(item, variables)
            self._facts += [(fact.split(), variables) for fact in facts.split(",") if fact]
            if variables["x"]:
                return variables["x"]
            if len(self.words) > start and argument == "pl":  # a rule that only chooses a class
                self._forms[len(self.words) - 1] = argument, subject
        elif choice in self._phrases.examples:
            self._splice(rng.choice(self._phrases.examples[choice]), argument, subject)
        else:
            self.words += self._word(choice).split("_")
            if argument:
                self._forms[len(self.words) - 1 if argument == "pl" else start] = argument, subject
        return [range(start, len(self.words))]

    def _word(self, choice: str) -> str:
        if choice.startswith("COINED_"):
            first, second = (self._word(choice.removeprefix("COINED_")).replace("_", "") for _ in range(2))
            return first[:3] + second[-4:]
        if not choice.isupper():
            return choice
        return self._rng.choice(self._grammar.classes.get(choice) or self._phrases.words[choice])

    def _add(self, item: str, variables: Variables) -> None:
        name, choices, arguments, passed, is_optional = _ITEM.findall(item)[0]
        if is_optional and self._rng.random() > _OPTIONAL_SHARE:
            return
        choice, argument = (self._rng.choice(options.split("/")) for options in (choices, arguments))
        subject, verb, *_ = [*(variables[each] for each in (passed or "s").split(",")), []]
        nodes = self.expand(choice, argument, subject, verb)
        if name:
            variables[name] += nodes
            if name in "xyzu":
                self._structure.objects.extend(nodes)

    def _splice(self, example: Example, form: str, subject: list[range]) -> None:
        """Append one of FACTUAL's phrases. One with a form is a verb phrase, whose subject is empty."""
        start = len(self.words)
        self.words += example.words
        if form:
            self._forms[start] = form, subject

        def moved(node: range) -> range:
            return range(node.start + start, node.stop + start)

        phrase = example.structure
        self._structure.objects.extend(map(moved, phrase.objects))
        self._structure.attributes.extend((moved(node), moved(owner)) for node, owner in phrase.attributes)
        for source, (template, verb, marker), target in phrase.relationships:
            predicate = Predicate(template, None if verb is None else verb + start, moved(marker))
            sources = [moved(source)] if source else subject
            self._structure.relationships.extend((s, predicate, moved(target)) for s in sources)

    def _state(self, fact: list[str], variables: Variables) -> Iterable[tuple[range, range]]:
        """Add an attribute or a relationship, and return the pairs of nodes that it joins."""
        if len(fact) == 2:
            pairs = list(product(variables[fact[1]], variables[fact[0]]))
            self._structure.attributes += pairs
            return pairs
        source, names, target, template = [*fact, LITERAL][:4]
        parts = {name in "mn": variables[name][0] for name in names.split("+") if variables[name]}
        template = UNNAMED if template == "?" else template.replace("_", " ")
        predicate = Predicate(
            template, parts[False][0] if False in parts else None, parts.get(True, range(0))
        )
        self._structure.relationships += product(variables[source], [predicate], variables[target])
        return product(variables[source], variables[target])

    def _first_stated(self, start: int) -> Iterable[tuple[range, range]]:
        """The pairs of nodes that are joined by the first attribute or predicate from `start` on."""
        stated = [(node.start, node, owner) for node, owner in self._structure.attributes]
        for subject, (_, verb, marker), target in self._structure.relationships:
            stated.append((marker.start if verb is None else verb, subject, target))
        first = min((place for place, *_ in stated if place >= start), default=None)
        return [(source, target) for place, source, target in stated if place == first]

    def finish(self) -> Example:
        words, structure = self.words, self._structure
        for fact, variables in self._facts:
            if not fact[-1].startswith("!"):
                self._state(fact, variables)
        for fact, variables in [each for each in self._facts if each[0][-1].startswith("!")]:
            negation = variables[fact[-1][1:]][0]
            negator = negation[-1] if words[negation[-1]] == "not" else negation[0]  # "but not", "not a"
            if len(fact) > 2:
                pairs = self._state(fact[:-1], variables)
            else:
                pairs = self._first_stated(variables[fact[0].lstrip("!")][-1].stop)
            structure.negations |= {(source[-1], target[-1]): negator for source, target in pairs}

        structure.objects = sorted(dict.fromkeys(structure.objects), key=min)
        example = Example(words, structure)
        plurals = {place for place, (form, _) in self._forms.items() if form == "pl"}
        verbs = {predicate.verb for _, predicate, _ in structure.relationships}
        for place, (form, subject) in self._forms.items():
            if place in verbs:
                example.lemmas[place] = words[place]
            is_plural = len(subject) > 1 or any(node[-1] in plurals for node in subject)
            words[place] = inflect(words[place], form, is_plural, self._grammar.irregular, self._rng)
        for place, word in enumerate(words[:-1]):
            if word == "a" and words[place + 1][0] in "aeiou":
                words[place] = "an"
        return example


def inflect(word: str, form: str, is_plural: bool, irregular: Irregular, rng: random.Random) -> str:
    """Inflect a word, which may be made up, as the grammar's notation asks."""
    if form in ("fin", "s") and word in _AGREEING:
        singular, plural = _AGREEING[word]
        return plural if is_plural and form == "fin" else rng.choice(singular)
    if form == "base" or (form == "fin" and is_plural):
        return word
    if form == "pl" and (word, 1) in irregular:
        return irregular[word, 1][0]
    if form in ("past", "done") and (word, 2) in irregular:
        return irregular[word, 2][form == "done"]
    if form in ("pl", "s", "fin"):
        if form == "pl" and re.search(r"[^su]s$", word):
            return word
        word = re.sub(r"(?<=[^aeiou])y$", "ie", word)
        return word + ("es" if re.search(r"(?:[sxz]|[sc]h|^[dg]o)$", word) else "s")
    if re.fullmatch(r"(?:un|out)?(?:[^aeiou]|qu)*[aeiou][^aeiouwxy]", word):
        word += word[-1]
    if form == "ing":
        return re.sub(r"(?<=.[^e])e$", "", re.sub(r"ie$", "y", word)) + "ing"
    return re.sub(r"(?<=[^aeiou])y$", "i", word).removesuffix("e") + "ed"
