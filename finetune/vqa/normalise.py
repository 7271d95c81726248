"""When two answers are the same: the official evaluator's normalisation with its oddities, and `answer_key`.

The former's rules and word tables are those of the VQA evaluation tools by Aishwarya Agrawal
(GT-Vision-Lab/VQA at a013f00, BSD-2-Clause).
"""

import re
import unicodedata
from functools import lru_cache

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBER_WITH_COMMA = re.compile(r"\d,\d")
_PERIOD = re.compile(r"\.(?!\d)")
_MOST_PERIODS = 32  # the evaluator passes a flag where a count belongs

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_ARTICLES = frozenset({"a", "an", "the"})

# The evaluator restores each of these where one apostrophe is missing. Its entries for "I" have a
# capital, so they can never match, and are left out.
_RESTORED = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't
    he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't
    must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've
    somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd
    something'd've something'll that's there'd there'd've there're there's they'd they'd've they'll they're
    they've 'twas wasn't we'd've we've weren't what'll what're what's what've when's where'd where's where've
    who'd who'd've who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll
    y'all'd've you'd you'd've you'll you're you've
"""
_CONTRACTIONS = {
    word[:place] + word[place + 1 :]: word
    for word in _RESTORED.split()
    for place, character in enumerate(word)
    if character == "'"
} | {"somebody'd": "somebodyd"}  # the wrong way round there too


def trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def answer_key(answer: str) -> str:
    """Equal for one answer's spellings: in any letter case or Unicode form, with a final full stop or not."""
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFD", " ".join(answer.split())).casefold())
    return text.removesuffix(".").rstrip() or text


@lru_cache(maxsize=2**16)
def normalise(answer: str) -> str:
    has_number_with_comma = _NUMBER_WITH_COMMA.search(answer)
    text = answer
    for mark in _PUNCTUATION:
        deleted = has_number_with_comma or f"{mark} " in answer or f" {mark}" in answer
        text = text.replace(mark, "" if deleted else " ")
    words = (_NUMBERS.get(word, word) for word in _PERIOD.sub("", text, _MOST_PERIODS).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in _ARTICLES)
