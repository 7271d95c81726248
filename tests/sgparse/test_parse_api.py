"""What `parse` and `parse_many` promise for any input."""

import hashlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sgparse import MAX_CHARACTERS, PARSER_VERSION, Graph, parse, parse_many
from sgparse.model.weights import SHIPPED, SHIPPED_FAST

ROOT = Path(__file__).parents[2]

WORDS = "a the two red Small cat dog's MAN table sitting holds on top of in with and is not no one"
WORDS += " - <b> , . \n \u0130 t-shirt &amp; &#39;s &nbsp; or longer hundred \" ' ( | i you other"
unicode_text = st.text(st.characters(exclude_categories=()), max_size=12)
captions = st.lists(st.sampled_from(WORDS.split(" ")) | unicode_text, max_size=25).map(" ".join)
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("caption", [None, 5, float("nan"), b"a cat"])
def test_a_caption_must_be_a_string(caption):
    with pytest.raises(TypeError, match=f"must be a string, not {type(caption).__name__}"):
        parse(caption)


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \t\n",
        "?!",
        "\U0001f600",
        "\ud800",
        ", , ;",
        "http://a.com/cat",
        "<img src='cat'>",
        "\u732b \u043a\u043e\u0442",
    ],
)
def test_text_without_english_words_gives_an_empty_graph(text):
    assert parse(text) == Graph(text)


@pytest.mark.slow
@quick
@given(captions)
@example("cat on dog , " * (MAX_CHARACTERS // 13))
@example("a" * MAX_CHARACTERS)
@example(" 'a" * (MAX_CHARACTERS // 3))
@example("<a " * (MAX_CHARACTERS // 3))
@example("\u732b\u304c\u5bdd\u3066\u3044\u308b \ud800 <b>cat</b> https://example.com/a.jpg")
def test_any_text_gives_a_valid_graph(text):
    graph = parse(text)
    assert graph.text == text
    for node in (*graph.objects, *graph.attributes, *graph.relationships):
        assert node.name and node.name == node.name.strip()
        edges = [edge for span in node.spans for edge in span]
        assert edges == sorted(edges)
        assert all(0 <= start < end <= len(text) for start, end in node.spans)
        assert all(text[start:end] == text[start:end].strip() for start, end in node.spans)
    indices = [a.object for a in graph.attributes]
    indices += [index for r in graph.relationships for index in (r.subject, r.object)]
    assert set(indices) <= set(range(len(graph.objects)))
    assert Graph.from_dict(json.loads(json.dumps(graph.to_dict()))).objects == graph.objects


@pytest.mark.slow
@settings(quick, max_examples=30)
@given(st.lists(captions, max_size=8))
def test_a_graph_does_not_depend_on_its_batch_mates(texts):
    assert list(parse_many(texts)) == [parse(text) for text in texts]


@pytest.mark.parametrize("pattern", ["a cat on mat {}", ""])
def test_parse_many_is_lazy_and_keeps_order_across_batches(pattern):
    endless = map(pattern.format, itertools.count())
    texts = [graph.text for graph in itertools.islice(parse_many(endless, fast=True), 1_200)]
    assert texts == [pattern.format(n) for n in range(1_200)]


def test_too_long_a_text_is_refused():
    with pytest.raises(ValueError, match="10,000 characters"):
        parse(" " * (MAX_CHARACTERS + 1))


def test_parse_many_refuses_a_single_string():
    with pytest.raises(TypeError, match="use parse"):
        list(parse_many("a cat"))


def test_parsing_imports_only_numpy():
    program = """
import sys
before = set(sys.modules)
import sgparse.cli
sgparse.parse("a cat on a mat")
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert {name for name in output.split() if "cython" not in name} == {"numpy", "sgparse"}


def test_the_version_names_the_shipped_weights():
    both = SHIPPED.read_bytes() + SHIPPED_FAST.read_bytes()
    assert PARSER_VERSION.partition("-")[2] == hashlib.sha256(both).hexdigest()[:12]
    assert len(both) < 30_000_000
