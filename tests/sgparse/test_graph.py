import json

from sgparse import Attribute, Graph, Object, Relationship

GRAPH = Graph(
    "red dog ear",
    (Object("dog", ((4, 7),)), Object("ear", ((8, 11),))),
    (Attribute(1, "red", ((0, 3),)),),
    (Relationship(0, "have", 1, ()),),
)
STORED = {
    "text": "red dog ear",
    "objects": [{"name": "dog", "spans": [[4, 7]]}, {"name": "ear", "spans": [[8, 11]]}],
    "attributes": [{"object": 1, "name": "red", "spans": [[0, 3]]}],
    "relationships": [{"subject": 0, "name": "have", "object": 1, "spans": []}],
}


def test_to_dict_gives_the_stored_form():
    assert GRAPH.to_dict() == STORED


def test_from_dict_gives_an_equal_and_hashable_graph():
    assert {Graph.from_dict(json.loads(json.dumps(STORED)))} == {GRAPH}


def test_triples():
    assert GRAPH.triples() == [("ear", "is", "red"), ("dog", "have", "ear")]


def test_to_networkx():
    graph = GRAPH.to_networkx()
    assert dict(graph.nodes(data="attributes")) == {0: [], 1: ["red"]}
    assert [(graph.nodes[a]["name"], name, b) for a, b, name in graph.edges(data="name")] == [
        ("dog", "have", 1)
    ]
