"""English inflection, for the generator. `sgparse.model.verbs` runs it backwards."""

import random
import re
from collections.abc import Mapping, Sequence

# The singular forms, of which one is drawn, and the plural.
_AGREEING = {
    "be": (["is"], "are"),
    "was": (["was"], "were"),
    "have": (["has"], "have"),
    "it": (["it"], "them"),
    "he": (["he", "she"], "they"),
    "him": (["him", "her"], "them"),
}

# A noun has one irregular form and a verb two, which tells them apart.
Irregular = Mapping[tuple[str, int], Sequence[str]]


def inflect(word: str, form: str, is_plural: bool, irregular: Irregular, rng: random.Random) -> str:
    if form == "fin" and word in _AGREEING:
        singular, plural = _AGREEING[word]
        return plural if is_plural else rng.choice(singular)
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
