"""English verb inflection, run backwards."""

import re
from collections.abc import Container

_IRREGULAR_FORMS = {
    "be": "is are was were been being",
    "bend": "bent",
    "bite": "bit bitten",
    "blow": "blew blown",
    "break": "broke broken",
    "bring": "brought",
    "build": "built",
    "catch": "caught",
    "dig": "dug",
    "do": "does did done doing",
    "draw": "drew drawn",
    "drive": "drove driven",
    "eat": "ate eaten",
    "fall": "fell fallen",
    "feed": "fed",
    "find": "found",
    "fly": "flew flown",
    "give": "gave given",
    "go": "goes went gone going",
    "grow": "grew grown",
    "hang": "hung",
    "have": "has had",
    "hide": "hid hidden",
    "hold": "held",
    "keep": "kept",
    "lay": "laid lying lies lie",
    "lead": "led",
    "leave": "left",
    "light": "lit",
    "make": "made",
    "ride": "rode ridden",
    "run": "ran",
    "see": "saw seen",
    "sell": "sold",
    "sew": "sewn",
    "show": "shown",
    "sit": "sat seated",
    "sleep": "slept",
    "stand": "stood",
    "stick": "stuck",
    "strew": "strewn",
    "string": "strung",
    "swing": "swung",
    "take": "took taken",
    "throw": "threw thrown",
    "tie": "tying",
    "wear": "wore worn",
    "write": "wrote written",
}
_IRREGULAR = {form: lemma for lemma, forms in _IRREGULAR_FORMS.items() for form in forms.split()}

# Endings that English spells with a silent e: hop(e), danc(e), isolat(e).
_LOST_AN_E = re.compile(r"(?:[^aeiou][aeiou][^aeiouwxy]|[cuvz]|[^s]s|[^n]g|[^aeioulr]l)$")


def possible_lemmas(word: str) -> list[str]:
    """Every verb that `word` could be a form of, likeliest first."""
    if word in _IRREGULAR:
        return [_IRREGULAR[word], word]
    if match := re.fullmatch(r"(.{2,})i(?:es|ed)", word):
        return [match[1] + "y", word[:-1], match[1] + "i", word]
    if match := re.fullmatch(r"(.*[aeiouy].*)(?:ing|(?<!e)ed)", word):
        stem = match[1]
        if re.search(r"([^aeiou])\1$", stem):
            return [stem, stem[:-1], word] if stem[-1] in "flsz" else [stem[:-1], stem, word]
        return [stem + "e", stem, word] if _LOST_AN_E.search(stem) else [stem, stem + "e", word]
    if re.search(r"(?:ss|sh|ch|x)es$", word):
        return [word[:-2], word[:-1], word]
    if re.search(r".[^s]s$", word):
        return [word[:-1], word]
    return [word]


def guess_lemma(word: str, dictionary: Container[str]) -> str:
    """The likeliest lemma that is in the dictionary, or failing that the likeliest."""
    lemmas = possible_lemmas(word)
    return next((lemma for lemma in lemmas if lemma != word and lemma in dictionary), lemmas[0])
