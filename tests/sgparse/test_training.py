import csv
import itertools

import numpy as np
import pytest
import torch

from sgparse.parser import Parser
from sgparse.training import __main__ as command
from sgparse.training.alignment import align
from sgparse.training.factual import Row, read_facts, score
from sgparse.training.joining import conjoin, graft
from sgparse.training.model import ModelConfig
from sgparse.training.train import TrainConfig, hold_out, train
from sgparse.training.vectors import PieceVectors, compress
from sgparse.weights import Weights

NOUNS = ["cat", "dog", "box", "cup", "hat"]
PREDICATES = {"sitting on": "v:sit on", "beneath": "under", "holds": "v:hold"}
TABLE = [
    (f"a {colour} {a} {words} the {b}", f"( {a} , is , {colour} ) , ( {a} , {name} , {b} )")
    for a, b in itertools.permutations(NOUNS, 2)
    for colour in ["red", "blue"]
    for words, name in PREDICATES.items()
]
ROWS = [Row(caption, read_facts(graph)) for caption, graph in TABLE]


def made_up_vectors(width):
    return PieceVectors(NOUNS, np.random.default_rng(0).integers(-99, 99, (len(NOUNS), width), dtype=np.int8))


def aligned(caption, graph):
    return align(Row(caption, read_facts(graph)))


def relationships(example):
    return [
        (
            example.phrase(s),
            template,
            None if verb is None else example.words[verb],
            example.phrase(marker),
            example.phrase(o),
        )
        for s, (template, verb, marker), o in example.structure.relationships
    ]


@pytest.mark.parametrize(
    ("caption", "graph", "expected"),
    [
        (
            "Girl sitting on a bed.",
            "( girl , v:sit on , bed )",
            ("girl", "{verb} on", "sitting", "on", "bed"),
        ),
        ("the ear of the cat", "( cat , v:have , ear )", ("cat", "have", None, "of", "ear")),
        ("a dog ear", "( dog , v:have , ear )", ("dog", "have", None, "", "ear")),
        ("he held a cell phone", "( man , v:hold , cellphone )", ("he", "{verb}", "held", "", "cell phone")),
        (
            "a cup to the left of a jar",
            "( cup , at the left of , jar )",
            ("cup", "{verb} at the left of", None, "to the left of", "jar"),
        ),
    ],
)
def test_alignment_finds_the_words_of_a_relationship(caption, graph, expected):
    assert relationships(aligned(caption, graph)) == [expected]


def test_alignment_tells_two_mentions_of_a_noun_apart():
    graph = "( cow , is , black ) , ( cow:1 , is , brown ) , ( cow , v:follow , cow:1 )"
    structure = aligned("black cow following brown cow", graph).structure
    assert [(node[0], owner[0]) for node, owner in structure.attributes] == [(0, 1), (3, 4)]
    assert [(s[0], o[0]) for s, _, o in structure.relationships] == [(1, 4)]


def test_a_caption_that_lacks_one_of_its_objects_is_left_out():
    assert aligned("a man in blue", "( man , v:wear , clothes )") is None


def test_joined_captions_keep_their_graphs():
    first = aligned("man on a horse", "( man , on , horse )")
    second = aligned(
        "a brown horse standing in a green field",
        "( horse , is , brown ) , ( field , is , green ) , ( horse , v:stand in , field )",
    )
    grafted = graft(first, first.structure.objects[-1], second)
    assert " ".join(grafted.words) == "man on a horse standing in a green field"
    assert [tuple(map(grafted.phrase, pair)) for pair in grafted.structure.attributes] == [("green", "field")]
    assert len(grafted.structure.objects) == 3
    for joined in (grafted, conjoin(first, [",", "and"], second)):
        assert relationships(joined) == relationships(first) + relationships(second)


def test_compression_keeps_the_direction_of_most_variance():
    vectors = np.array([[0.1, -3, 5], [-0.1, -1, 5], [-0.1, 1, 5], [0.1, 3, 5]])
    assert np.abs(compress(vectors, 1)[:, 0]).tolist() == [127, 42, 42, 127]


def test_a_miniature_run_learns_captions_that_it_never_saw(tmp_path):
    model = ModelConfig(16, 4, 8, 32, 16, 32, dropout=0.0, word_dropout=0.0)
    config = TrainConfig(epochs=12, batch_words=64, learning_rate=0.02, held_out_share=0.1, model=model)
    train(ROWS, made_up_vectors(8), config).save(tmp_path / "weights.npz")
    seen, unseen = hold_out(ROWS, config)
    assert {row.caption for row in seen}.isdisjoint(row.caption for row in unseen)
    graphs = Parser(Weights.load(tmp_path / "weights.npz")).parse_many(row.caption for row in unseen)
    assert score(unseen, graphs).f1 > 95


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "load_piece_vectors", lambda _, width: made_up_vectors(width))
    threads = torch.get_num_threads()

    def run(table, *options):
        with (tmp_path / command.TRAINING_FILE).open("w", newline="") as file:
            csv.writer(file).writerows(table)
        command.main(["--factual", str(tmp_path), "--out", str(tmp_path / "w.npz"), "--epochs=1", *options])
        return (tmp_path / "w.npz").read_bytes()

    yield run
    torch.set_num_threads(threads)


def test_the_seed_decides_the_weights(run_command):
    table = [("caption", "scene_graph"), *TABLE[:30]]
    assert run_command(table, "--seed=1") == run_command(table, "--seed=1") != run_command(table, "--seed=2")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([("caption", "graph"), *TABLE], "no column named scene_graph"),
        ([("caption", "scene_graph")], "no caption to train on"),
    ],
)
def test_an_unusable_table_is_explained(run_command, capsys, table, message):
    with pytest.raises(SystemExit, match="2"):
        run_command(table)
    assert message in capsys.readouterr().err
