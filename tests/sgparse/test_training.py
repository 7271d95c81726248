import csv
import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.parse_accuracy import read_labels as benchmark_labels
from sgparse.model.lexicon import LITERAL
from sgparse.model.network import MAX_NODE_WORDS
from sgparse.model.sentences import Structure, split_sentences
from sgparse.model.weights import SHIPPED_FAST, Weights
from sgparse.parser import Parser
from sgparse.score import Row, facts_of, read_facts, score
from sgparse.training import __main__ as command
from sgparse.training.alignment import align
from sgparse.training.batches import collate
from sgparse.training.conventions import conform
from sgparse.training.encoder import EncoderModel, compress
from sgparse.training.examples import fingerprint, read_labels
from sgparse.training.generator import Grammar, Phrases, collect_phrases
from sgparse.training.model import ModelConfig
from sgparse.training.train import TrainConfig, Trainer, hold_out, teach

NOUNS = ["cat", "dog", "box", "cup", "hat"]
PREDICATES = {"sitting on": "v:sit on", "beneath": "under", "holds": "v:hold"}
TABLE = [
    (f"a {colour} {a} {words} the {b}", f"( {a} , is , {colour} ) , ( {a} , {name} , {b} )")
    for a, b in itertools.permutations(NOUNS, 2)
    for colour in ["red", "blue"]
    for words, name in PREDICATES.items()
]
ROWS = [Row(caption, read_facts(graph)) for caption, graph in TABLE]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("bert")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "on", "##s", *NOUNS]
    BertTokenizer({piece: i for i, piece in enumerate(pieces)}).save_pretrained(folder)
    shape = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 16}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(pieces), **shape)).save_pretrained(folder)
    return str(folder)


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


def near(subject, target):
    label = {"objects": [[0, 0], [2, 2]], "attributes": [], "relationships": [[0, LITERAL, 1, None, 1, 1]]}
    return {"fingerprint": fingerprint([subject, "near", target]), **label}


def write_labels(path, labels):
    path.write_text("".join(json.dumps(label) + "\n" for label in [{"version": 1}, *labels]))
    return path


@pytest.mark.slow
def test_a_miniature_run_learns_and_teaches_a_student_without_an_encoder(tmp_path, bert):
    pairs = list(itertools.permutations(NOUNS, 2))[1:]
    sentences = [[a, "near", b] for a, b in pairs]
    labelled = read_labels(write_labels(tmp_path / "labels", itertools.starmap(near, pairs)), sentences)
    model = ModelConfig(16, 4, 8, 32, 16, 32, dropout=0.0, word_dropout=0.0)
    settings = {"batch_words": 64, "learning_rate": 0.01, "warmup_steps": 3, "held_out_share": 0.1}
    config = TrainConfig(epochs=20, encoder=bert, encoder_hidden=8, generated=0, model=model, **settings)
    *_, teacher = Trainer(ROWS, labelled, [], config).train()
    taught = list(teach(teacher, sentences))
    *_, student = Trainer(ROWS, [], taught, replace(config, encoder_layers=0)).train()

    assert len(teacher.parameters["encoder.layers.0.up.bias"]) == 8
    assert not any(name.startswith("encoder") for name in student.parameters)
    seen, unseen = hold_out(ROWS, config)
    assert {row.caption for row in seen}.isdisjoint(row.caption for row in unseen)
    for weights in (teacher, student):
        weights.save(tmp_path / "w.npz")
        graphs = Parser(Weights.load(tmp_path / "w.npz")).parse_many(
            [*(r.caption for r in unseen), "cat near dog"]
        )
        *phrases, like_a_label = (facts_of(graph.to_dict()) for graph in graphs)
        assert score(unseen, phrases).f1 > 95
        assert ("cat", "near", "dog") in like_a_label


def test_pruning_drops_the_units_that_change_nothing():
    torch.manual_seed(0)
    encoder = EncoderModel(pieces=3, width=32, hidden=6, layers=1, outputs=4)
    encoder.pieces.random_(-99, 99)
    encoder.piece_scales.fill_(0.01)
    encoder.layers[0].up.weight.data[::2] = 0  # these units are constant
    sentence = [[0], [1, 2], [2]]
    before = encoder(sentence, 1)
    encoder.prune([sentence], hidden=3)
    assert encoder.layers[0].down.weight.shape == (32, 3)
    torch.testing.assert_close(encoder(sentence, 1), before)


BORROWED = [
    ("a tall man holding a cup", "( man , is , tall ) , ( man , v:hold , cup )"),
    ("the tall man is holding a cup", "( man , is , tall ) , ( man , v:hold , cup )"),
]


def test_a_rule_gives_its_words_agreement_and_facts(tmp_path):
    (path := tmp_path / "grammar.txt").write_text(
        "SENTENCE\n  x:BOTH v:chase.fin(x) a a:old y:mouse | x v y, y a\n"
        "BOTH\n  x:cat and x:mouse.pl\nIRREGULAR = mouse:mice\n"
    )
    example = Grammar([path]).generate(random.Random(0), Phrases({}, {}))
    assert " ".join(example.words) == "cat and mice chase an old mouse"
    assert relationships(example) == [(name, LITERAL, "chase", "", "mouse") for name in ("cat", "mice")]
    assert example.structure.attributes == [(range(5, 6), range(6, 7))]


def test_every_generated_fact_joins_objects_of_its_sentence():
    grammar, rng = Grammar(), random.Random(0)
    phrases = collect_phrases([aligned(*row) for row in BORROWED])
    for _ in range(3000):
        example = grammar.generate(rng, phrases)
        objects, attributes, links, negations = vars(example.structure).values()
        assert all(word == word.lower() for word in example.words), example.words
        assert all(0 < len(node) <= MAX_NODE_WORDS for node in [*objects, *(node for node, _ in attributes)])
        assert {owner for _, owner in attributes} | {end for s, _, o in links for end in (s, o)} <= set(
            objects
        )
        assert set(negations) <= {(a[-1], b[-1]) for a, b in example.structure.facts()}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("x:cat v:has y:ears d:but_not z:tail | x v y, x v z !d", {("cat", "tail"): "not"}),
        ("x:cat is d:never WHERE(x) and a:wet | !d, x a", {("cat", "mat"): "never"}),
        ("d:no a:red x:cat WHERE(x) | x a, x !d", {("cat", "mat"): "no"}),
    ],
)
def test_a_rule_negates_only_the_fact_that_it_names(tmp_path, rule, expected):
    (path := tmp_path / "grammar.txt").write_text(f"SENTENCE\n  {rule}\nWHERE\n  m:on y:mat | s m y\n")
    example = Grammar([path]).generate(random.Random(0), Phrases({}, {}))
    words, negations = example.words, example.structure.negations
    assert {(words[a], words[b]): words[word] for (a, b), word in negations.items()} == expected


def test_a_medium_that_is_somewhere_stays():
    graph = "( photo , of , dog ) , ( photo , on , wall )"
    assert len(conform(aligned("a photo of a dog on a wall", graph)).structure.relationships) == 2


def test_a_bare_position_becomes_an_attribute_and_the_medium_vanishes():
    graph = "( photo , is , old ) , ( photo , of , dog ) , ( dog , on , left )"
    example = conform(aligned("an old photo of dog on the left", graph))
    assert example.structure == Structure([range(4, 5)], [(range(5, 8), range(4, 5))], [])


def test_a_link_that_no_word_states_is_dropped():
    example = conform(aligned("cows standing together", "( cows , v:stand next to , cows:1 )"))
    assert example.structure == Structure([range(1)], [(range(1, 2), range(1))], [])


@pytest.mark.parametrize("words_before", range(8))
def test_a_shared_verb_describes_its_nouns_in_a_fixed_order(words_before):
    caption = "very " * words_before + "cow and goat standing together"
    example = conform(aligned(caption, "( cow , v:stand next to , goat )"))
    assert [example.phrase(owner) for _, owner in example.structure.attributes] == ["cow", "goat"]


def test_a_participle_is_an_attribute_and_a_pronoun_is_followed():
    graph = "( floor , v:have , tile ) , ( floor , with , rug )"
    example = conform(aligned("tiled floor with a rug on it", graph))
    assert example.structure.attributes == [(range(1), range(1, 2))]
    assert relationships(example) == [("rug", LITERAL, None, "on", "floor")]


def test_a_label_finds_its_sentence_or_is_left_out(tmp_path):
    path = write_labels(tmp_path / "labels", [near("cat", "dog"), near("cup", "hat")])
    (example,) = read_labels(path, [["cup", "near", "hat"], ["a", "box"]])
    assert relationships(example) == [("cup", LITERAL, None, "near", "hat")]


def test_a_label_teaches_which_word_negates_which_fact(tmp_path):
    label = {
        "text": "no cat near red dog",
        "objects": [[1, 1], [4, 4]],
        "attributes": [[1, 3, 3]],
        "relationships": [[0, LITERAL, 1, None, 2, 2]],
        "negations": [[1, 4, 0]],
    }
    weights = Weights.load(SHIPPED_FAST)
    examples = read_labels(write_labels(tmp_path / "labels", [label]), [])
    batch = collate(examples, weights.vocabulary, weights.lexicon)
    assert batch.facts_N3.tolist() == [[0, 3, 4], [0, 1, 4]]
    assert batch.negations_N.tolist() == [5, 0]  # nowhere, and "no"


def test_no_benchmark_text_is_among_our_labels():
    texts = [label["text"] for label in benchmark_labels("test") if "text" in label]
    kept_back = {tuple(sentence.words) for text in texts for sentence in split_sentences(text)}
    assert kept_back and kept_back.isdisjoint(tuple(e.words) for e in read_labels(command.LABELS, []))


def test_our_labels_can_be_read():
    assert len(read_labels(command.LABELS, [])) > 100  # those that hold their own text


@pytest.fixture
def run_command(tmp_path, monkeypatch, bert):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()

    def run(*options, table=(("caption", "scene_graph"), *TABLE[:12]), labels=(), coco=None):
        with (tmp_path / command.TRAINING_FILE).open("w", newline="") as file:
            csv.writer(file).writerows(table)
        (tmp_path / "cc.tsv").write_text("".join(f"a yak near a {noun}\thttp://a.com\n" for noun in NOUNS))
        annotations = [{"caption": f"A yak near a {noun}."} for noun in NOUNS]
        (tmp_path / "coco.json").write_text(json.dumps(coco or {"annotations": annotations}))
        write_labels(tmp_path / "labels", labels)
        fixed = "--factual . --captions cc.tsv --labels labels --out w.npz --epochs 1 --generated 0"
        command.main([*fixed.split(), "--encoder", bert, *options])
        return tmp_path / "w.npz"

    yield run
    torch.set_num_threads(threads)


def test_the_seed_decides_the_weights(run_command):
    first, again, other = (run_command(f"--seed={seed}").read_bytes() for seed in (1, 1, 2))
    assert first == again != other


def test_excluded_captions_leave_no_trace(run_command):
    taught = ["--teacher", str(SHIPPED_FAST)]
    assert "yak" in Weights.load(run_command(*taught)).vocabulary.known["word"]
    assert "yak" not in Weights.load(run_command(*taught, "--exclude", "coco.json")).vocabulary.known["word"]


def test_a_run_resumes_from_its_own_weights(run_command):
    first = Weights.load(run_command("--seed=1")).parameters
    resumed = Weights.load(run_command("--init=w.npz", "--epochs=2", "--epochs_done=1")).parameters
    for name in ("lstm.weight_hh_l0", "object_tags.weight"):
        np.testing.assert_allclose(resumed[name], first[name], atol=1e-3)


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
