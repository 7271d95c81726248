"""A generator of sentences with known graphs, from a grammar and from FACTUAL's phrases.

A rule is a name with an indented line for each alternative: `weight items | facts`. An item is

    variable:choice/choice.argument(variables)?      of which only one choice is required.

- A choice is a rule, a word class, or words joined by `_`. A final `?` makes the item optional.
- A variable gathers the rule's own `x`, or failing that its words. `x`, `y`, `z` and `u` gather objects.
- The argument replaces `$` in a rule, or inflects a word: pl, s, ing, past, done, base, fin (agreeing).
- The variables in brackets are the rule's `s` and `t`.

A fact is `object attribute`, or `subject verb+marker object template`. Markers are named `m` or `n`.
Without a template the words name the relationship, and `?` leaves the name to FACTUAL.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from sgparse.model.lexicon import LITERAL
from sgparse.model.sentences import MAX_WORDS
from sgparse.model.structure import Predicate, Structure
from sgparse.training.example import UNNAMED, Example
from sgparse.training.inflection import inflect
from sgparse.training.phrases import Phrases

GRAMMAR = [Path(__file__).with_name(name) for name in ("grammar.txt", "words.txt")]

_ITEM = re.compile(r"(?:(\w):)?([^.(?]+)(?:\.([^(?]+))?(?:\((.+)\))?(\?)?")
_ALTERNATIVE = re.compile(r" +(?:([\d.]+) )?([^|]+)(?:\|(.+))?")
_OPTIONAL_SHARE = 0.3
_USUAL_WORDS = 17  # of longer sentences, which cost more and teach no more, ever fewer are kept

Variables = defaultdict[str, list[range]]


class Grammar:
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
        self._structure = Structure([], [], [])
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
        """A phrase with a form is a verb phrase, whose subject is the empty node."""
        start = len(self.words)
        self.words += example.words
        if form:
            self._forms[start] = form, subject

        def moved(node: range) -> range:
            return range(node.start + start, node.stop + start)

        objects, attributes, relationships = example.structure
        self._structure.objects.extend(map(moved, objects))
        self._structure.attributes.extend((moved(node), moved(owner)) for node, owner in attributes)
        for source, (template, verb, marker), target in relationships:
            predicate = Predicate(template, None if verb is None else verb + start, moved(marker))
            sources = [moved(source)] if source else subject
            self._structure.relationships.extend((s, predicate, moved(target)) for s in sources)

    def finish(self) -> Example:
        words, (objects, attributes, relationships) = self.words, self._structure
        for fact, variables in self._facts:
            if len(fact) == 2:
                attributes += product(variables[fact[1]], variables[fact[0]])
                continue
            source, names, target, template = [*fact, LITERAL][:4]
            parts = {name in "mn": variables[name][0] for name in names.split("+") if variables[name]}
            template = UNNAMED if template == "?" else template.replace("_", " ")
            predicate = Predicate(
                template, parts[False][0] if False in parts else None, parts.get(True, range(0))
            )
            relationships += product(variables[source], [predicate], variables[target])

        example = Example(words, Structure(sorted(set(objects), key=min), attributes, relationships))
        plurals = {place for place, (form, _) in self._forms.items() if form == "pl"}
        verbs = {predicate.verb for _, predicate, _ in relationships}
        for place, (form, subject) in self._forms.items():
            if place in verbs:
                example.lemmas[place] = words[place]
            is_plural = len(subject) > 1 or any(node[-1] in plurals for node in subject)
            words[place] = inflect(words[place], form, is_plural, self._grammar.irregular, self._rng)
        for place, word in enumerate(words[:-1]):
            if word == "a" and words[place + 1][0] in "aeiou":
                words[place] = "an"
        return example
