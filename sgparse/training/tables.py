"""Counts the vocabulary and the lexicon from aligned examples."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from sgparse.lexicon import LITERAL, VERB, Lexicon, wording
from sgparse.training.alignment import DIGITS
from sgparse.training.example import UNNAMED, Example
from sgparse.vocabulary import FEATURES

MIN_COUNT = 3
# Words are given another name only if annotators chose it this often, and for this share of a marker's uses.
MIN_PARAPHRASE_COUNT = 4
MIN_PARAPHRASE_SHARE = 0.05
# A word is a noun if it ends an object in this share of its uses.
MIN_NOUN_SHARE = 0.7
# Annotators' usual names for these change the meaning: a cat on the front of a car is not in front of it.
KEPT_AS_WRITTEN = frozenset({"on front of", "sliced"})


def count_features(sentences: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    words = [word for sentence in sentences for word in sentence]
    counts = {name: Counter(word[part] for word in words) for name, part in FEATURES.items()}
    return {name: sorted(v for v, n in values.items() if n >= MIN_COUNT) for name, values in counts.items()}


def count_nouns(examples: Sequence[Example]) -> set[str]:
    uses = Counter(word for example in examples for word in example.words)
    heads = Counter(example.words[node[-1]] for example in examples for node in example.structure.objects)
    return {word for word, count in heads.items() if count >= MIN_NOUN_SHARE * uses[word]}


def count_lexicon(examples: Sequence[Example]) -> Lexicon:
    uses = _tally(
        (wording(example.phrase(predicate.marker).split()), predicate.template)
        for example in examples
        for _, predicate, _ in example.structure.relationships
        if predicate.marker and predicate.template != UNNAMED
    )
    marker_names = {}
    for marker, counts in uses.items():
        usual, count = counts.most_common(1)[0]
        if usual != LITERAL and usual.startswith(f"{VERB} ") and count >= MIN_PARAPHRASE_COUNT:
            marker_names[marker] = usual.removeprefix(f"{VERB} ")
            counts[LITERAL] += counts.pop(usual)
    supported = _supported_templates(uses)
    templates = sorted(set().union(*supported.values()))
    lemmas = _tally((e.words[verb], lemma) for e in examples for verb, lemma in e.lemmas.items())
    return Lexicon(
        templates=templates,
        markers={marker: sorted(map(templates.index, found)) for marker, found in sorted(supported.items())},
        marker_names={old: new for old, new in marker_names.items() if old not in KEPT_AS_WRITTEN},
        lemmas={verb: counts.most_common(1)[0][0] for verb, counts in lemmas.items()},
        object_names=_renamings((e.phrase(n), name) for e in examples for n, name in e.object_names.items()),
        attribute_names=DIGITS
        | _renamings((e.phrase(n), name) for e in examples for n, name in e.attribute_names.items()),
    )


def _supported_templates(uses: dict[str, Counter[str]]) -> dict[str, set[str]]:
    # With no marker there is a bare verb, or the possession that "dog ear" implies.
    supported = {"": {LITERAL, "have"}}
    for marker, counts in uses.items():
        often = max(MIN_PARAPHRASE_COUNT, MIN_PARAPHRASE_SHARE * counts.total())
        found = {template for template, count in counts.items() if count >= often}
        if found or counts[LITERAL]:
            supported[marker] = found | (set() if marker == "'s" else {LITERAL})
    return supported


def _renamings(namings: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The phrases that annotators usually call something else."""
    usual = {
        phrase: counts.most_common(1)[0]
        for phrase, counts in _tally(namings).items()
        if phrase not in KEPT_AS_WRITTEN
    }
    return {old: new for old, (new, count) in usual.items() if new != old and count >= MIN_PARAPHRASE_COUNT}


def _tally(pairs: Iterable[tuple[str, str]]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for key, value in pairs:
        counts[key][value] += 1
    return counts
