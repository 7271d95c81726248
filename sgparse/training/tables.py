"""Counts the vocabulary and the lexicon from aligned examples."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from lemminflect import Lemmatizer, getAllLemmas

from sgparse.model.lexicon import LITERAL, VERB, Lexicon, wording
from sgparse.model.vocabulary import FEATURES
from sgparse.training.alignment import DIGITS
from sgparse.training.examples import UNNAMED, Example

MIN_COUNT = 3
# Words are given another name only if annotators chose it this often, and for this share of a marker's uses.
MIN_PARAPHRASE_COUNT = 4
MIN_PARAPHRASE_SHARE = 0.05
# Whatever its share, a name that is chosen this often is no slip.
AMPLE_COUNT = 30
# Annotators' usual names for these change the meaning: a cat on the front of a car is not in front of it.
KEPT_AS_WRITTEN = frozenset({"on front of", "sliced"})
WITHOUT = dict.fromkeys(
    ["free of", "free from", "devoid of", "empty of", "clear of", "bare of", "sans"], "without"
)
# How prompts count people.
TAGS = {f"{n}{noun}{'s' * (n > 1)}": noun + "s" * (n > 1) for n in range(1, 7) for noun in ("girl", "boy")}
# FACTUAL's two names, for every way to say left and right.
SIDES = {
    phrase.format(side): name
    for side, name in [("left", "at the left of"), ("right", "on the right side of")]
    for phrase in ["{}", "{} of", "to {} of", "on {} of", "at {} of", "on {} side of"]
}


def count_features(sentences: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    words = [word for sentence in sentences for word in sentence]
    counts = {name: Counter(word[part] for word in words) for name, part in FEATURES.items()}
    return {name: sorted(v for v, n in values.items() if n >= MIN_COUNT) for name, values in counts.items()}


def count_lexicon(phrases: Sequence[Example], others: Sequence[Example]) -> Lexicon:
    """Count the lexicon. FACTUAL's `phrases` decide the names, and the `others` add to its tables."""
    uses = _marker_uses(phrases)
    marker_names = {}
    for marker, counts in uses.items():
        usual, count = counts.most_common(1)[0]
        if usual != LITERAL and usual.startswith(f"{VERB} ") and count >= MIN_PARAPHRASE_COUNT:
            marker_names[marker] = usual.removeprefix(f"{VERB} ")
            counts[LITERAL] += counts.pop(usual)
    # With no marker there is a bare verb, or what a compound implies: "dog ear", "kitchen table".
    supported: dict[str, set[str]] = defaultdict(
        set, {"": {LITERAL, "have", "wear", f"{VERB} in", f"{VERB} on"}}
    )
    for marker, counts in [*uses.items(), *_marker_uses(others).items()]:
        often = min(max(MIN_PARAPHRASE_COUNT, MIN_PARAPHRASE_SHARE * counts.total()), AMPLE_COUNT)
        found = {template for template, count in counts.items() if count >= often and template != UNNAMED}
        if found or counts[LITERAL]:
            supported[marker] |= found | (set() if marker in ("'s", "whose") else {LITERAL})
    templates = sorted(set().union(*supported.values()))
    dictionary = _dictionary()
    real = {form: lemma for form, lemma in _lemmas(others).items() if dictionary.get(form, form) == lemma}
    return Lexicon(
        templates=templates,
        markers={marker: sorted(map(templates.index, found)) for marker, found in sorted(supported.items())},
        marker_names={old: new for old, new in marker_names.items() if old not in KEPT_AS_WRITTEN}
        | SIDES
        | WITHOUT
        | {"on top": "on top of"},
        negations=sorted({e.words[word] for e in others for word in e.structure.negations.values()}),
        lemmas=real | _lemmas(phrases),
        dictionary=dictionary,
        object_names=TAGS
        | _renamings((e.phrase(n), name) for e in phrases for n, name in e.object_names.items()),
        attribute_names=DIGITS
        | _renamings((e.phrase(n), name) for e in phrases for n, name in e.attribute_names.items()),
    )


def _marker_uses(examples: Sequence[Example]) -> dict[str, Counter[str]]:
    return _tally(
        (wording(example.phrase(predicate.marker).split()), predicate.template)
        for example in examples
        for _, predicate, _ in example.structure.relationships
        if predicate.marker
    )


def _lemmas(examples: Sequence[Example]) -> dict[str, str]:
    lemmas = _tally((e.words[verb], lemma) for e in examples for verb, lemma in e.lemmas.items())
    return {verb: counts.most_common(1)[0][0] for verb, counts in lemmas.items()}


def _dictionary() -> dict[str, str]:
    """The lemma of every verb form that LemmInflect lists, but for base forms that have no ending to lose."""
    entries = Lemmatizer()._getLemmaDict()  # it has no public way to list its words
    forms = {
        form: found[0] for form in entries if form.islower() and (found := getAllLemmas(form).get("VERB"))
    }
    return {
        form: "lay" if lemma == "lie" else lemma  # as FACTUAL has it
        for form, lemma in sorted(forms.items())
        if form != lemma or form.endswith(("s", "ed", "ing"))
    }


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
