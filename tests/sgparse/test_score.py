import json

import pytest

from benchmarks.parse_accuracy import compare
from sgparse import Attribute, Graph, Object, Relationship
from sgparse.score import main

GOLD = 'caption,scene_graph\nx,"( cat , v:sit on , mat ) , ( cat , is , red )"\ny,( dog )\n'
CAT = {
    "objects": [{"name": "Cat"}, {"name": "mat"}],
    "relationships": [{"subject": 0, "name": "sit on", "object": 1}],
}


@pytest.fixture
def run(tmp_path, capsys):
    def run(predicted):
        (tmp_path / "gold.csv").write_text(GOLD, encoding="utf-8-sig")
        (tmp_path / "predicted").write_text(predicted, encoding="utf-8-sig")
        main([str(tmp_path / "gold.csv"), str(tmp_path / "predicted")])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("first", [json.dumps(CAT), "( cat , sit on , mat )"])
def test_json_and_triples_score_alike(run, first):
    expected = {"captions": 2, "f1": 92.86, "set_match": 50, "precision": 100, "recall": 87.5}
    assert run(f"{first}\r\n(dog)\r\n\r\n") == expected


@pytest.mark.parametrize(
    ("predicted", "message"),
    [
        ("( cat )", "has 2 graphs"),
        ("( cat )\na dog", "line 2: not a graph"),
        (json.dumps(CAT | {"objects": []}), "line 1: not a graph"),
    ],
)
def test_unusable_predictions_are_explained(run, capsys, predicted, message):
    with pytest.raises(SystemExit, match="2"):
        run(predicted)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("first", "second", "found"), [(0, 1, 1), (1, 0, 0)])
def test_the_benchmark_finds_a_fact_only_between_the_right_objects(first, second, found):
    label = {
        "objects": [[4, 7], [11, 19]],
        "attributes": [{"object": 0, "span": [0, 3]}],
        "relationships": [{"subjects": [0], "object": 1, "spans": [[8, 10]]}],
    }
    graph = Graph(
        "red cat on yoga mat",
        (Object("cat", ((4, 7),)), Object("mat", ((16, 19),))),
        (Attribute(first, "red", ((0, 3),)), Attribute(1, "yoga", ((11, 15),))),
        (Relationship(first, "on", second, ((8, 10),)),),
    )
    counts = compare(label, graph)
    for kind in ("attributes", "relationships"):
        assert [counts[f"{kind} {what}"] for what in ("labelled", "found", "wrong")] == [1, found, 1 - found]


SIGN = {"objects": [[0, 4], [14, 22]], "attributes": []}


@pytest.mark.parametrize(
    ("words", "name", "wholly_right", "false"),
    [
        ((14, 22), "not say", 1, 0),
        ((14, 22), "say", 0, 1),
        ((18, 22), "not say", 0, 1),
        ((14, 22), None, 0, 0),
    ],
)
def test_the_benchmark_tells_a_false_graph_from_one_that_says_less(words, name, wholly_right, false):
    label = SIGN | {"relationships": [{"subjects": [0], "object": 1, "spans": [[9, 12]], "negated": True}]}
    links = (Relationship(0, name, 1, ((9, 12),)),) if name else ()
    graph = Graph('sign not say "big sale"', (Object("sign", ((0, 4),)), Object("sale", (words,))), (), links)
    counts = compare(label, graph)
    assert (counts["wholly_right"], counts["false"]) == (wholly_right, false)
