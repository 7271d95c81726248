"""The graphs that the shipped weights give."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from sgparse import parse, parse_many
from sgparse.score import facts_of, read_rows, score

SHARED = Path(__file__).parents[3] / "shared"


def facts(graph):
    names = [node.name for node in graph.objects]
    attributes = {(names[a.object], a.name) for a in graph.attributes}
    return attributes | {(names[r.subject], r.name, names[r.object]) for r in graph.relationships}


def covered(graph, nodes):
    return [[graph.text[start:end] for start, end in node.spans] for node in nodes]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a black cat sleeps on the sofa", {("cat", "black"), ("cat", "sleep on", "sofa")}),
        ("Two men riding a horse.", {("men", "2"), ("men", "ride", "horse")}),
        ("The bus is red.", {("bus", "red")}),
        ("the ear of the cat", {("cat", "have", "ear")}),
        ("a plate beneath a pizza", {("plate", "under", "pizza")}),
        ("a man inspecting a xylophone", {("man", "inspect", "xylophone")}),
        ("a red circle and a blue square", {("circle", "red"), ("square", "blue")}),
        ("A cup on a desk. A dog under a bed.", {("cup", "on", "desk"), ("dog", "under", "bed")}),
        ("a cup and a fork on a tray", {("cup", "on", "tray"), ("fork", "on", "tray")}),
        ("A WHITE GOAT UNDER A TREE", {("goat", "white"), ("goat", "under", "tree")}),
        ("a wagon pulled by a mule", {("mule", "pull", "wagon")}),
        ("a girl who is holding a doll", {("girl", "hold", "doll")}),
        ("the farmer's tractor", {("farmer", "have", "tractor")}),
        ("a shelf with a clock on it", {("clock", "on", "shelf")}),
        ("two goats next to each other", {("goats", "2"), ("goats", "next to", "goats")}),
        ("a cat on the north side of a barn", {("cat", "on north side of", "barn")}),
        ("very tall bathroom mirror", {("mirror", "tall"), ("mirror", "in", "bathroom")}),
        ("a woman not wearing a coat", {("woman", "not wear", "coat")}),
        ("The pool is surrounded by palm trees.", {("palm trees", "surround", "pool")}),
        ("the room has no chairs", {("room", "not have", "chairs")}),
        ("neither the dog nor the cat is on the bed", {("dog", "not on", "bed"), ("cat", "not on", "bed")}),
        ("a man without a hat", {("man", "without", "hat")}),
        ("The towel isn't dry.", {("towel", "not dry")}),
        ("a <b>red</b> bus \U0001f68c www.example.com/bus", {("bus", "red")}),
        ("<p>The bus is red.</p><p>Cars on a road</p>", {("bus", "red"), ("cars", "on", "road")}),
        ("a man doesn&#39;t have a hat", {("man", "not have", "hat")}),
        ("a red \u6c7d\u8f66 car", {("car", "red")}),
        ("two cartons on a stoop", {("cartons", "2"), ("cartons", "on", "stoop")}),
        ("two hundred people", {("people", "two hundred")}),
        ("twenty two sheep", {("sheep", "twenty two")}),
        ("a fenced yard", {("yard", "fenced")}),
        ("a cat laying on the front of a car", {("cat", "lay on front of", "car")}),
        ("a room with no windows or doors", {("room", "not with", "windows"), ("room", "not with", "doors")}),
        ("the bus is not red or blue", {("bus", "not red"), ("bus", "not blue")}),
        ("the bus is neither red nor blue", {("bus", "not red"), ("bus", "not blue")}),
        ("a man is no longer wearing a hat", {("man", "not wear", "hat")}),
        ("a man isnt currently wearing a hat", {("man", "not wear", "hat")}),
        (
            "a dog chases a ball and a cat watches a bird",
            {("dog", "chase", "ball"), ("cat", "watch", "bird")},
        ),
        ("a dog left of a teddy bear", {("dog", "at the left of", "teddy bear")}),
        ("a dog right of a teddy bear", {("dog", "on the right side of", "teddy bear")}),
        ("a dog on the left and a cat on the right", {("dog", "on the left"), ("cat", "on the right")}),
        ("a woman hikes while a man talks", {("woman", "hikes"), ("man", "talks")}),
        ("The image shows a woman standing on a pier.", {("woman", "stand on", "pier")}),
        ("a chef adding salt to a pot", {("chef", "add", "salt"), ("salt", "to", "pot")}),
        ("a girl whose dog is black", {("girl", "have", "dog"), ("dog", "black")}),
        ("a man peels and cuts a pear", {("man", "peel", "pear"), ("man", "cut", "pear")}),
        ("two goats standing together", {("goats", "2"), ("goats", "standing")}),
        (
            "a child in a green coat on a sofa",
            {("coat", "green"), ("child", "wear", "coat"), ("child", "on", "sofa")},
        ),
        ("a red bus behind a blue one", {("bus", "red"), ("bus", "blue"), ("bus", "behind", "bus")}),
        (
            "Three ducks are in a pond. They are swimming in the water.",
            {("ducks", "3"), ("ducks", "in", "pond"), ("ducks", "swim in", "water")},
        ),
    ],
)
def test_facts(text, expected):
    assert facts(parse(text)) == expected


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Not a single goat is on the hill.", "goat|not on|hill"),
        ("a shelf with everything except a clock", "shelf|not with|clock"),
        ("a boy holds a fork instead of a spoon", "boy|hold|fork; boy|not hold|spoon"),
        ("a lawn free of weeds", "lawn|without|weeds"),
        ("an empty road, no people", "road|empty"),
        ('a poster that says "Feed the Birds"', "poster|say|feed the birds"),
        ("an etching of a bridge", "bridge"),
        ("a blurry photo of a cat on a bed", "cat|on|bed"),
        ("two hats, one red and the other blue", "hats|2; hat|red; hat|blue"),
        ("five cars, three white and two black", "cars|5; cars|3; cars|white; cars|2; cars|black"),
        ("I am holding a kite. I am wearing a hat.", "person|hold|kite; person|wear|hat"),
        ("She is reading a book and you are holding a cup.", "woman|read|book; person|hold|cup"),
        ("Men's Green Wool Scarf - Size L - Free Shipping", "scarf|green; scarf|wool"),
        ("a boat on a lake, concept art, 8k, soft lighting --ar 3:2", "boat|on|lake"),
        ("masterpiece, 1girl, blue hair, holding a sword", "girl|have|hair; hair|blue; girl|hold|sword"),
        ("A cat sits on a wall, evoking a sense of calm. The mood is serene.", "cat|sit on|wall"),
        ("A dog is on a bed. Its long tail is brown.", "dog|on|bed; dog|have|tail; tail|long; tail|brown"),
    ],
)
def test_the_conventions_for_text_from_the_web(text, expected, fast):
    graph = parse(text, fast=fast)
    wanted = {tuple(fact.split("|")) for fact in expected.split("; ")}
    assert facts(graph) == {fact for fact in wanted if len(fact) > 1}
    assert {node.name for node in graph.objects} == {name for fact in wanted for name in fact[::2]}


def test_a_quotation_and_a_negation_keep_their_spans():
    graph = parse("The sign doesn't say \u201cKeep  Out!\u201d")
    assert covered(graph, graph.objects) == [["sign"], ["Keep  Out"]]
    assert covered(graph, graph.relationships) == [["doesn't", "say"]]
    assert graph.triples() == [("sign", "not say", "keep out")]


@pytest.mark.parametrize(
    "text",
    [
        "a young woman rides a horse and an old woman rides a bike",
        "a tall boy kicks a ball and a short boy kicks a can",
        "a small dog chases a cat and a big dog chases a bird",
        "a young woman rides a horse and an old woman drives a car",
    ],
)
def test_each_clause_keeps_its_subject_and_object(text):
    graph = parse(text)
    assert [(r.subject, r.object) for r in graph.relationships] == [(0, 1), (2, 3)]
    assert [a.object for a in graph.attributes] == [0, 2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "a woman hikes while a man talks about saving money",
            {("woman", "hikes"), ("man", "talk about", "money")},
        ),
        (
            "a man swims while a woman talks about raising money",
            {("man", "swims"), ("woman", "talk about", "money")},
        ),
    ],
)
def test_a_while_clause_is_not_related_to_the_main_one(text, expected):
    assert facts(parse(text)) == expected


@pytest.mark.parametrize(
    ("text", "attributes", "links"),
    [
        (
            "Bearded older man in green sweater and khaki shorts wearing leather sandals ,"
            " lying on a striped folding cot , a small book on his chest .",
            "bearded man, older man, green sweater, khaki shorts, leather sandals, striped cot, folding cot,"
            " small book",
            "man sweater, man shorts, man sandals, man cot, book chest",
        ),
        (
            "Young woman in white blouse and blue skirt wearing canvas shoes ,"
            " sitting on a red plastic stool , a paper bag on her knees .",
            "young woman, white blouse, blue skirt, canvas shoes, red stool, plastic stool, paper bag",
            "woman blouse, woman skirt, woman shoes, woman stool, bag knees",
        ),
        (
            "A garden hose spraying water from it with a faint green shine to it.",
            "faint shine, green shine",
            "hose water, hose shine",
        ),
    ],
)
def test_a_long_description_keeps_each_attribute_on_its_noun(text, attributes, links):
    graph = parse(text)
    names = [node.name.split() for node in graph.objects]
    # "Paper bag" may be one name, or a name and an attribute.
    compounds = {" ".join(words) for words in names if len(words) > 1} - {"garden hose"}
    found = {f"{a.name} {names[a.object][-1]}" for a in graph.attributes}
    assert found | compounds == set(attributes.split(", "))
    pairs = [f"{names[r.subject][-1]} {names[r.object][-1]}" for r in graph.relationships]
    assert sorted(pairs) == sorted(links.split(", "))


@pytest.mark.parametrize("marker", ["to the left of", "to the right of", "above", "below"])
def test_spans_cover_the_words_as_written(marker):
    graph = parse(f"  A small RED circle {marker} a large blue Square.")
    assert covered(graph, graph.objects) == [["circle"], ["Square"]]
    assert covered(graph, graph.attributes) == [["small"], ["RED"], ["large"], ["blue"]]
    assert covered(graph, graph.relationships) == [[marker]]
    assert [attribute.object for attribute in graph.attributes] == [0, 0, 1, 1]
    assert (graph.relationships[0].subject, graph.relationships[0].object) == (0, 1)


def test_the_example_of_the_ernie_vil_paper():
    graph = parse(
        "A woman in blue dress is putting her little white cat on top of a brown car in front of her house."
    )
    assert [node.name for node in graph.objects] == ["woman", "dress", "cat", "car", "house"]
    assert [(a.object, a.name) for a in graph.attributes] == [
        (1, "blue"),
        (2, "little"),
        (2, "white"),
        (3, "brown"),
    ]
    assert covered(graph, graph.relationships) == [["in"], ["putting"], ["on top of"], ["in front of"]]
    assert [(r.subject, r.object) for r in graph.relationships] == [(0, 1), (0, 2), (2, 3), (3, 4)]


def test_one_noun_can_name_two_things():
    graph = parse("a red and a blue car on a road")
    assert covered(graph, graph.objects) == [["car"], ["car"], ["road"]]
    assert [(a.object, a.name) for a in graph.attributes] == [(0, "red"), (1, "blue")]
    assert [(r.subject, r.object) for r in graph.relationships] == [(0, 2), (1, 2)]
    assert len(parse("a red and blue car").objects) == 1
    assert len(parse("two red and three blue cars").objects) == 2


@pytest.mark.parametrize(
    ("text", "mentions"),
    [
        (
            "Three ducks are in a pond. They are swimming in the water.",
            [["ducks", "They"], ["pond"], ["water"]],
        ),
        ("A pool is in a garden. A boy swims in the pool.", [["pool", "pool"], ["garden"], ["boy"]]),
        ("A girl holds a kite. It is red. She is happy.", [["girl", "She"], ["kite", "It"]]),
        ("A man and a woman sit on a bench. They are old.", [["man", "They"], ["woman", "They"], ["bench"]]),
        ("A dog is on a bed. Its collar is blue.", [["dog", "Its"], ["bed"], ["collar"]]),
        ("A red car is on a road. The blue car is dirty.", [["car"], ["road"], ["car"]]),
        ("A cat is on a mat. A cat is on a bed.", [["cat"], ["mat"], ["cat"], ["bed"]]),
    ],
)
def test_a_later_mention_joins_its_object(text, mentions):
    graph = parse(text)
    assert covered(graph, graph.objects) == mentions


def test_the_fast_parser():
    assert facts(parse("a black cat sleeps on the sofa", fast=True)) == {
        ("cat", "black"),
        ("cat", "sleep on", "sofa"),
    }


def test_a_relationship_with_a_gap_has_two_spans():
    graph = parse("a man sitting quietly on a bench")
    assert covered(graph, graph.relationships) == [["sitting", "on"]]


def test_an_implied_relationship_has_no_span():
    graph = parse("a bird on a tree branch")
    assert [r.spans for r in graph.relationships if r.name == "have"] == [()]


def test_a_noun_without_links_is_kept():
    assert [node.name for node in parse("A giraffe.").objects] == ["giraffe"]


@pytest.mark.slow
def test_f1_on_factual_dev(tmp_path):
    gold, scorer = SHARED / "data/factual/dev.csv", SHARED / "tools/score_graphs.py"
    if not (gold.exists() and scorer.exists()):
        pytest.skip("needs FACTUAL's dev split and the scorer in ../shared")
    with gold.open(newline="", encoding="utf-8") as file:
        graphs = list(parse_many(row["caption"] for row in csv.DictReader(file)))
    predictions = tmp_path / "graphs.jsonl"
    predictions.write_text("".join(json.dumps(graph.to_dict()) + "\n" for graph in graphs))
    result = json.loads(subprocess.check_output([sys.executable, scorer, gold, predictions]))
    assert result["f1"] >= 90.3  # 90.5, less room for another processor's rounding
    # Training and sgparse.score report the same measure.
    ours = score(read_rows(gold), [facts_of(graph.to_dict()) for graph in graphs])._asdict()
    assert ours == pytest.approx({name: result[name] for name in ours}, abs=0.01)
