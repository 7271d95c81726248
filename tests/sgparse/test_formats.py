import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgparse import Attribute, Graph, Object, Relationship
from sgparse.formats import FORMATS, as_dot, as_tree, as_triples

GRAPH = Graph(
    "1,000 red cups on a cup, and tea",
    (Object("cup", ()), Object("cup", ()), Object("tea", ())),
    (Attribute(0, "1,000", ()), Attribute(0, "red", ())),
    (Relationship(0, "on", 1, ()),),
)
AWKWARD = ['say "hi"]; evil [label="', "<b>a</b> &amp; &#65; {x|y}", "\\N \\G \\l ends in \\", "é\x1b[2J\n🐈"]


def all_named(text):
    return Graph(text, (Object(text, ()),), (Attribute(0, text, ()),), (Relationship(0, text, 0, ()),))


def test_triples_are_in_factuals_notation():
    assert as_triples(GRAPH) == "( cup , is , 1000 ) , ( cup , is , red ) , ( cup , on , cup ) , ( tea )"


def test_a_tree_tells_objects_of_one_name_apart():
    assert as_tree(GRAPH).splitlines() == [
        "1,000 red cups on a cup, and tea",
        "├── cup #1: 1,000, red",
        "│   └── on → cup #2",
        "├── cup #2",
        "└── tea",
    ]


@given(st.text(st.characters() | st.sampled_from("\n\r\x1b\x85\u2028\ud800")), st.sampled_from(list(FORMATS)))
def test_no_text_adds_a_line_or_speaks_to_the_terminal(text, name):
    output = FORMATS[name](all_named(text))
    assert len(f"{output}\n".splitlines()) == (3 if name == "tree" else 1)
    assert b"\x1b" not in output.encode()


def test_dot_escapes_what_graphviz_would_read():
    assert as_dot(Graph('"a" \\N &lt;')).startswith(r'digraph { label="\"a\" \\N &amp;lt;";')


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("text", [*AWKWARD, "猫" * 10_000], ids=lambda text: ascii(text[:8]))
def test_graphviz_draws_any_caption_as_text(text):
    drawn = subprocess.run(["dot", "-Tsvg"], input=as_dot(all_named(text)).encode(), capture_output=True)
    assert drawn.returncode == 0, drawn.stderr
    labels = "".join(node.text for node in ElementTree.fromstring(drawn.stdout).findall(".//{*}text"))
    assert labels == 4 * text.replace("\x1b", " ").replace("\n", " ")
