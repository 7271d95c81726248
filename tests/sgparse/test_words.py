import numpy as np
import pytest

from sgparse.model.sentences import MAX_WORDS, split_sentences
from sgparse.model.verbs import guess_lemma
from sgparse.model.vocabulary import UNKNOWN, Vocabulary


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A cat.  Two dogs!", ["a cat", "two dogs"]),
        ("a cat\na dog", ["a cat", "a dog"]),
        ("The MAN\u2019S t-shirt, torn", ["the man 's t-shirt , torn"]),
        ("St. Paul at 10:30 o'clock, 3.5 m", ["st. paul at 10:30 o'clock , 3.5 m"]),
        ('it says "stop." A car waits', ["it says stop", "a car waits"]),
        ("cafe\u0301 \U0001f600 door", ["caf\u00e9 door"]),
        ("see https://example.com/a.b?c=1. A cat", ["see", "a cat"]),
        ('<p class="x">a <b>red</b>&nbsp;bus</p> 1 < 2', ["a red bus", "1 2"]),
        ("snow - capped hills - ", ["snow - capped hills"]),
        ("<h1>Red car</h1>Dog<br/>cat", ["red car", "dog", "cat"]),
        ("salt &amp; pepper, a caf&eacute;&#39;s \ufb01sh", ["salt & pepper , a caf\u00e9 's fish"]),
        (" ... ", []),
    ],
)
def test_splitting(text, expected):
    assert [" ".join(sentence.words) for sentence in split_sentences(text)] == expected


def test_offsets_survive_letters_that_grow_when_lowered():
    (sentence,) = split_sentences("\u0130\u0130 cat")
    assert sentence.offsets == [(0, 2), (3, 6)]


def test_offsets_index_the_entities_as_written():
    (sentence,) = split_sentences("&quot;caf&eacute;&nonsense;door")
    assert sentence.offsets == [(6, 17), (27, 31)]


def test_a_long_sentence_is_cut_at_its_last_comma_and_loses_no_word():
    text = "cat " * 30 + ", " + "dog " * (MAX_WORDS + 5)
    assert [len(sentence.words) for sentence in split_sentences(text)] == [31, MAX_WORDS, 5]


@pytest.mark.parametrize(
    ("form", "lemma"),
    [
        ("isolated", "isolate"),
        ("hopping", "hop"),
        ("hoping", "hope"),
        ("adding", "add"),
        ("spilling", "spill"),
        ("carries", "carry"),
        ("watches", "watch"),
        ("sleeps", "sleep"),
        ("visiting", "visit"),
        ("hovering", "hover"),
        ("changing", "change"),
        ("sprawled", "sprawl"),
        ("ridden", "ride"),
        ("swam", "swim"),
        ("bring", "bring"),
        ("feed", "feed"),
    ],
)
def test_lemmas(form, lemma):
    assert guess_lemma(form, dictionary={"visit", "hop", "hope", "fee", "chang", "change"}) == lemma


def test_an_unseen_word_gets_its_affixes_and_the_sum_of_its_pieces():
    known = {"word": ["cat"], "prefix": ["dog", "cat"], "suffix": ["cat"], "ending": ["sh"]}
    vectors = np.array([[30, 0], [0, 40], [-9, -9]], dtype=np.int8)
    ids, found = Vocabulary(known, ["cat", "##fish", "##f"], vectors).encode(["catfish", "\u732b"])
    assert ids.tolist() == [[UNKNOWN, 2, UNKNOWN, 1], [UNKNOWN] * 4]
    np.testing.assert_allclose(found, [[0.6 * 2**0.5, 0.8 * 2**0.5], [0, 0]], rtol=1e-6)
