import numpy as np
import pytest

from sgparse.model.sentences import MAX_WORDS, quotations, split_sentences
from sgparse.model.vocabulary import UNKNOWN, Vocabulary
from sgparse.model.weights import SHIPPED_FAST, Weights


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A cat.  Two dogs!", ["a cat", "two dogs"]),
        ("a cat\na dog", ["a cat", "a dog"]),
        ("The MAN\u2019S t-shirt, torn", ["the man 's t-shirt , torn"]),
        ("St. Paul at 10:30 o'clock, 3.5 m", ["st. paul at 10:30 o'clock , 3.5 m"]),
        ('it says "stop." A car waits', ['it says quote"', "a car waits"]),
        ('a "Go!" sign, a "Go!" The end', ['a quote" sign , a quote"', "the end"]),
        (' "A cat. A dog." ', ["a cat", "a dog"]),
        ("the dogs' bowls", ["the dogs 's bowls"]),
        ("((best quality)), (red hair:1.2) --ar 2:3 --no cars", ["best quality , red hair ,"]),
        ("Stool, $19.99, 100% oak | Shop.com \u2013 new", ["stool , oak | - new"]),
        ("<PERSON> at a #beach, #sun #fun", ["person at a beach ,"]),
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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a sign: "Big Sale!" and \u201cJoe\u2019s\u201d', ["Big Sale", "Joe\u2019s"]),
        ("a jar of 'Mum's Jam' by `` hot tea '' here", ["Mum's Jam", "hot tea"]),
        ("a &quot;Stop&quot; sign", ["Stop"]),
        ('"Yes" or "No"', ["Yes", "No"]),
        ('a 12" by 16" frame, or 12 " by 16 " frame', []),
        ("rock 'n' roll, the man 's '70s car and the kids' toys", []),
        ('a "sign that never ends', []),
    ],
)
def test_quotations(text, expected):
    assert [text[start:end] for start, end in sorted(quotations(text))] == expected


def test_offsets_survive_letters_that_grow_when_lowered():
    (sentence,) = split_sentences("\u0130\u0130 cat")
    assert sentence.offsets == [(0, 2), (3, 6)]


def test_offsets_index_the_entities_as_written():
    (sentence,) = split_sentences("&quot;caf&eacute;&nonsense;door")
    assert sentence.offsets == [(6, 17), (27, 31)]


def test_a_long_sentence_is_cut_at_its_last_comma_and_loses_no_word():
    text = "cat " * 30 + ", " + "dog " * (MAX_WORDS + 5)
    assert [len(sentence.words) for sentence in split_sentences(text)] == [31, MAX_WORDS, 5]


@pytest.fixture(scope="module")
def lexicon():
    return Weights.load(SHIPPED_FAST).lexicon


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
        ("singed", "singe"),
        ("picnicking", "picnic"),
        ("dyeing", "dye"),
        ("lying", "lay"),  # as FACTUAL has it
        ("vlogging", "vlog"),  # in no dictionary
    ],
)
def test_lemmas(lexicon, form, lemma):
    assert lexicon.lemma(form) == lemma


def test_an_unseen_word_gets_its_affixes_and_the_sum_of_its_pieces():
    known = {"word": ["cat"], "prefix": ["dog", "cat"], "suffix": ["cat"], "ending": ["sh"]}
    vectors = np.array([[30, 0], [0, 40], [-9, -9]], dtype=np.int8)
    ids, found = Vocabulary(known, ["cat", "##fish", "##f"], vectors).encode(["catfish", "\u732b"])
    assert ids.tolist() == [[UNKNOWN, 2, UNKNOWN, 1], [UNKNOWN] * 4]
    np.testing.assert_allclose(found, [[0.6 * 2**0.5, 0.8 * 2**0.5], [0, 0]], rtol=1e-6)
