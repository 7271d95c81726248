"""Bare labels and rare numbers, which the network alone would drop."""

import pytest

from sgparse import parse, parse_many
from sgparse.formats import as_triples

pytestmark = pytest.mark.parametrize("fast", [False, True])

LABELS = "cats, apple, girls, dogs, goldfish, xylophone, axolotl, light, pizza, sheep, skis, sunset"
NO_LABELS = """wow, ok, the, of, red, big, beautiful, running, quickly, thanks, untitled, masterpiece,
    8k, 1, 7, 2019, stock photo, high quality, free shipping, click here, soft lighting, size 8, no image"""
DIGITS = [*map(str, range(2, 32)), "50", "99", "100", "250", "1000", "1,000"]
WORDS = ["thirteen", "nineteen", "thirty", "forty", "ninety", "twenty-one"]


def test_a_bare_noun_is_an_object(fast):
    for graph in parse_many(LABELS.split(", "), fast=fast):
        assert [(node.name, node.spans) for node in graph.objects] == [(graph.text, ((0, len(graph.text)),))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CATS!", "( cats )"),
        ("Cats. Dogs.", "( cats ) , ( dogs )"),
        ("cats, 8k", "( cats )"),
        ("apple - stock photo", "( apple )"),
        ("a photo of apple", "( apple )"),
        ("red apple", "( apple , is , red )"),
    ],
)
def test_a_label_may_have_more_words(text, expected, fast):
    assert as_triples(parse(text, fast=fast)) == expected


def test_a_short_text_that_names_nothing_stays_empty(fast):
    graphs = parse_many(map(str.strip, NO_LABELS.split(",")), fast=fast)
    assert [graph.text for graph in graphs if graph.objects] == []


@pytest.mark.parametrize(
    ("pattern", "noun"),
    [
        ("{} people standing in a field", "people"),
        ("{} sheep", "sheep"),
        ("a table with {} cups on it", "cups"),
        ("there are {} birds in the sky", "birds"),
        ("a man holding {} balloons", "balloons"),
        ("{} big black and white cows", "cows"),
    ],
)
def test_every_number_counts_its_noun(pattern, noun, fast):
    numbers = DIGITS + WORDS
    for number, graph in zip(numbers, parse_many(map(pattern.format, numbers), fast=fast), strict=True):
        start = pattern.index("{")
        found = [(graph.objects[a.object].name, a.name, a.spans) for a in graph.attributes]
        assert (noun, number, ((start, start + len(number)),)) in found


def test_one_and_the_members_of_a_group_are_counted_in_digits(fast):
    assert parse("1 dog and 7 cats", fast=fast).triples() == [("dog", "is", "1"), ("cats", "is", "7")]
    assert parse("5 cups, 3 blue and 2 white", fast=fast).triples() == (
        parse("five cups, three blue and two white", fast=fast).triples()
    )


@pytest.mark.parametrize(
    "text",
    [
        "size 8 shoes",
        "route 66 signs on a wall",
        "2019 calendars",
        "Cotton Socks, 12 Pack",
        "a woman, 34, holds flowers",
    ],
)
def test_a_size_a_name_or_a_year_is_no_count(text, fast):
    assert [a.name for a in parse(text, fast=fast).attributes if a.name.isdigit()] == []
