import csv
import itertools
import json

import numpy as np
import pytest
import torch

from sgparse.lexicon import LITERAL
from sgparse.parser import Parser
from sgparse.training import __main__ as command
from sgparse.training.alignment import align
from sgparse.training.captions import fingerprint, read_labels
from sgparse.training.context import SPACY_MODEL, Context, ContextReader
from sgparse.training.factual import Row, facts_of, read_facts, score
from sgparse.training.model import ModelConfig
from sgparse.training.train import TrainConfig, Trainer, hold_out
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
            ("girl", LITERAL, "sitting", "on", "bed"),
        ),
        ("the ear of the cat", "( cat , v:have , ear )", ("cat", "have", None, "of", "ear")),
        ("a dog ear", "( dog , v:have , ear )", ("dog", "have", None, "", "ear")),
        ("he held a cell phone", "( man , v:hold , cellphone )", ("he", LITERAL, "held", "", "cell phone")),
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


def test_compression_keeps_the_direction_of_most_variance():
    vectors = np.array([[0.1, -3, 5], [-0.1, -1, 5], [-0.1, 1, 5], [0.1, 3, 5]])
    assert np.abs(compress(vectors, 1)[:, 0]).tolist() == [127, 42, 42, 127]


def blank_context(sentences):
    """Says nothing, but that "zebra" is a noun."""
    return [
        Context(np.zeros((len(words), 2), np.float16), [i for i, word in enumerate(words) if word == "zebra"])
        for words in sentences
    ]


def near(subject, target):
    label = {"objects": [[0, 0], [2, 2]], "attributes": [], "relationships": [[0, LITERAL, 1, None, 1, 1]]}
    return {"fingerprint": fingerprint([subject, "near", target]), **label}


def write_labels(path, labels):
    path.write_text("".join(json.dumps(label) + "\n" for label in [{"version": 1}, *labels]))
    return path


def test_a_miniature_run_learns_from_all_three_sources(tmp_path):
    pairs = list(itertools.permutations(NOUNS, 2))[1:]
    sentences = [[a, "near", b] for a, b in pairs] + [
        [*row.caption.split(), ",", "zebra"] for row in ROWS[::3]
    ]
    labelled = read_labels(write_labels(tmp_path / "labels", itertools.starmap(near, pairs)), sentences)
    model = ModelConfig(16, 4, 8, 32, 16, 32, dropout=0.0, word_dropout=0.0)
    config = TrainConfig(0, 5, 4, 6, batch_words=64, learning_rate=0.02, held_out_share=0.1, model=model)
    Trainer(ROWS, labelled, sentences, made_up_vectors(8), config).train(blank_context).save(
        tmp_path / "w.npz"
    )

    seen, unseen = hold_out(ROWS, config)
    assert {row.caption for row in seen}.isdisjoint(row.caption for row in unseen)
    texts = [*(row.caption for row in unseen), "cat near dog", "a red hat holds the cup , zebra"]
    graphs = Parser(Weights.load(tmp_path / "w.npz")).parse_many(texts)
    *phrases, like_a_label, like_a_caption = (facts_of(graph.to_dict()) for graph in graphs)
    assert score(unseen, phrases).f1 > 95
    assert ("cat", "near", "dog") in like_a_label
    assert ("zebra",) in like_a_caption


def test_a_label_finds_its_sentence_or_is_left_out(tmp_path):
    path = write_labels(tmp_path / "labels", [near("cat", "dog"), near("cup", "hat")])
    (example,) = read_labels(path, [["cup", "near", "hat"], ["a", "box"]])
    assert relationships(example) == [("cup", LITERAL, None, "near", "hat")]


def test_our_labels_can_be_read():
    assert len(read_labels(command.LABELS, [])) > 100  # those that hold their own text


def test_context_is_the_same_alone_and_in_a_batch(tmp_path):
    pytest.importorskip(SPACY_MODEL)
    from transformers import BertConfig, BertModel, BertTokenizer

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "on", "##s", *NOUNS]
    BertTokenizer({piece: i for i, piece in enumerate(pieces)}).save_pretrained(tmp_path)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(pieces), **shape)).save_pretrained(tmp_path)
    read = ContextReader(str(tmp_path))
    sentences = [["cats", "on", "a", "box"], ["a", "dog"], ["a", "hat", "on", "a", "cup"]]
    together = read(sentences)
    assert [context.noun_heads for context in together] == [[0, 3], [1], [1, 4]]
    for words, context in zip(sentences, together, strict=True):
        assert len(context.features) == len(words)
        np.testing.assert_allclose(context.features[:, :8], read([words])[0].features[:, :8], atol=0.01)


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "load_piece_vectors", lambda _, width: made_up_vectors(width))
    monkeypatch.setattr(command, "ContextReader", lambda _: blank_context)
    threads = torch.get_num_threads()

    def run(*options, table=(("caption", "scene_graph"), *TABLE[:12]), labels=(), coco=None):
        with (tmp_path / command.TRAINING_FILE).open("w", newline="") as file:
            csv.writer(file).writerows(table)
        (tmp_path / "cc.tsv").write_text("".join(f"a yak near a {noun}\thttp://a.com\n" for noun in NOUNS))
        annotations = [{"caption": f"A yak near a {noun}."} for noun in NOUNS]
        (tmp_path / "coco.json").write_text(json.dumps(coco or {"annotations": annotations}))
        write_labels(tmp_path / "labels", labels)
        command.main(
            [
                *[
                    "--factual",
                    ".",
                    "--captions",
                    "cc.tsv",
                    "--labels",
                    "labels",
                    "--out",
                    "w.npz",
                    "--epochs",
                    "1",
                ],
                *options,
            ]
        )
        return tmp_path / "w.npz"

    yield run
    torch.set_num_threads(threads)


def test_the_seed_decides_the_weights(run_command):
    first, again, other = (run_command(f"--seed={seed}").read_bytes() for seed in (1, 1, 2))
    assert first == again != other


def test_excluded_captions_leave_no_trace(run_command):
    assert "yak" in Weights.load(run_command()).vocabulary.known["word"]
    assert "yak" not in Weights.load(run_command("--exclude", "coco.json")).vocabulary.known["word"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"table": [("caption", "graph"), *TABLE]}, "no column named scene_graph"),
        ({"table": [("caption", "scene_graph")]}, "no caption to train on"),
        ({"labels": [near("cat", "dog") | {"text": "cat near"}]}, "labels, line 2: not a label"),
        ({"coco": {"images": []}}, "coco.json is neither COCO's captions"),
    ],
)
def test_unusable_input_is_explained(run_command, capsys, inputs, message):
    with pytest.raises(SystemExit, match="2"):
        run_command("--exclude", "coco.json", **inputs)
    assert message in capsys.readouterr().err
