"""English verb inflection, run backwards."""

import re
from collections.abc import Container

# Each lemma and its forms. FACTUAL names lying "lay".
_IRREGULAR_FORMS = """
    agree:agreed be:is:are:was:were:been:being bear:borne beat:beaten become:became begin:began:begun
    bend:bent bind:bound bite:bit:bitten bleed:bled blow:blew:blown break:broke:broken bring:brought
    build:built buy:bought catch:caught choose:chose:chosen cling:clung come:came creep:crept deal:dealt
    die:died:dying dig:dug do:does:did:done:doing draw:drew:drawn drink:drank:drunk drive:drove:driven
    eat:ate:eaten fall:fell:fallen feed:fed feel:felt fight:fought find:found flee:fled fling:flung
    fly:flew:flown focus:focuses forget:forgot:forgotten free:freed freeze:froze:frozen get:got:gotten
    give:gave:given go:goes:went:gone:going grow:grew:grown hang:hung have:has:had hear:heard
    hide:hid:hidden hold:held keep:kept kneel:knelt know:knew:known lay:laid:lying:lies:lie:lain lead:led
    leap:leapt leave:left lend:lent light:lit lose:lost make:made meet:met overtake:overtook:overtaken
    pay:paid ride:rode:ridden ring:rang:rung rise:rose:risen run:ran say:said see:saw:seen seek:sought
    sell:sold send:sent sew:sewn shake:shook:shaken shine:shone shoot:shot show:shown sing:sang:sung
    sink:sank:sunk sit:sat:seated ski:skied sleep:slept slide:slid sling:slung speak:spoke:spoken
    speed:sped spin:spun stand:stood steal:stole:stolen stick:stuck sting:stung strew:strewn strike:struck
    string:strung sweep:swept swim:swam:swum swing:swung take:took:taken teach:taught tear:tore:torn
    tell:told think:thought throw:threw:thrown tie:tying:tied:ties untie:untied:unties:untying
    wake:woke:woken wear:wore:worn weave:wove:woven weep:wept win:won write:wrote:written
"""
_IRREGULAR = {
    form: lemma for lemma, *forms in (verb.split(":") for verb in _IRREGULAR_FORMS.split()) for form in forms
}

# Endings that English spells with a silent e: hop(e), danc(e), isolat(e), chang(e).
_LOST_AN_E = re.compile(
    r"(?:[^aeiou][aeiou][^aeiouwxy]|[cuv]|[^z]z|[^s]s|[^n]g|[^aeioulrw]l|[iu]at|(?:cha|ra|[eu])ng|ath|[bptw]ast)$"
)
# But seldom after an unstressed syllable: hover, fasten, gallop.
_UNSTRESSED = re.compile(r"[aeiouy][^aeiouy]+(?:e[lnrt]|o[mnpt])$")


def possible_lemmas(word: str) -> list[str]:
    """Every verb that `word` could be a form of, likeliest first."""
    if word in _IRREGULAR:
        return [_IRREGULAR[word], word]
    if match := re.fullmatch(r"(.{2,})i(?:es|ed)", word):
        return [match[1] + "y", word[:-1], match[1] + "i", word]
    if match := re.fullmatch(r"(.*[aeiouy].*)(?:ing|(?<!e)ed)", word):
        stem = match[1]
        if re.search(r"([^aeiou])\1$", stem):
            is_own = stem[-1] in "flsz" or len(stem) == 3  # spill, add
            return [stem, stem[:-1], word] if is_own else [stem[:-1], stem, word]
        has_e = _LOST_AN_E.search(stem) and not _UNSTRESSED.search(stem)
        return [stem + "e", stem, word] if has_e else [stem, stem + "e", word]
    if re.search(r"(?:ss|sh|ch|x|zz)es$", word):
        return [word[:-2], word[:-1], word]
    if re.search(r".[^s]s$", word):
        return [word[:-1], word]
    return [word]


def guess_lemma(word: str, dictionary: Container[str]) -> str:
    """The likeliest lemma that is in the dictionary, or failing that the likeliest."""
    lemmas = possible_lemmas(word)
    return next((lemma for lemma in lemmas if lemma != word and lemma in dictionary), lemmas[0])
