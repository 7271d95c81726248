import itertools
import json

import numpy as np
import pytest

from benchmarks.parse_similarity import tau_c
from sgparse import PARSER_VERSION, similarity
from sgparse.evaluate import main

REFERENCES = ["a brown dog on a sofa", "dogs on a bed"]
ANNOTATIONS = {"annotations": [{"image_id": 1, "caption": caption} for caption in REFERENCES]}


def test_the_f_score_counts_lemmatised_tuples_of_all_references():
    # 3 of the candidate's 4 tuples are among the references' 6.
    assert similarity("a black dog on a bed", REFERENCES) == pytest.approx(2 * 3 / (4 + 6))


def test_synonyms_match_and_an_action_counts_alone():
    assert similarity("a kid on a couch", ["a child on a sofa"]) == 1
    assert similarity("a boy is running", ["a dog is running"]) == pytest.approx(1 / 3)


@pytest.mark.parametrize("soft", [False, True])
def test_the_ends_of_the_scale(soft):
    assert similarity(REFERENCES[0], REFERENCES[:1], soft) == pytest.approx(1)
    assert similarity("", REFERENCES, soft) == similarity("a dog", [""], soft) == 0


def test_only_the_soft_form_knows_a_near_miss():
    assert similarity("a puppy", REFERENCES) == similarity("a train", REFERENCES) == 0
    assert similarity("a puppy", REFERENCES, soft=True) > 2 * similarity("a train", REFERENCES, soft=True)


@pytest.mark.parametrize(
    ("references", "error"), [("a dog", TypeError), ([None], TypeError), ([], ValueError)]
)
def test_bad_references(references, error):
    with pytest.raises(error, match=r"reference|string"):
        similarity("a dog", references)


def run(folder, results, *flags):
    (folder / "results.json").write_text(results if isinstance(results, str) else json.dumps(results))
    (folder / "references.json").write_text(json.dumps(ANNOTATIONS), encoding="utf-8-sig")
    return main([str(folder / "results.json"), str(folder / "references.json"), *flags])


def test_the_command_scores_each_kind(tmp_path, capsys):
    assert run(tmp_path, [{"image_id": "1", "caption": "a black dog on a bed"}], "--per_image") == 0
    image, total = map(json.loads, capsys.readouterr().out.splitlines())
    assert image["image_id"] == "1" and total.pop("soft") == round(image["soft"], 4)
    assert total == {"images": 1, "f_score": 0.6, "objects": 0.8, "attributes": 0, "relationships": 0.6667}


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ("[{", "results.json is not JSON"),
        ([], "results.json has no list of captions"),
        ([{"image_id": 1, "caption": None}], "entry 1: needs an image_id, and a string"),
        ([{"image_id": 1, "caption": "x" * 10_001}], "entry 1: the caption is longer"),
        ([{"image_id": 1, "caption": "a"}] * 2, "2 captions for image 1"),
        ([{"image_id": "\x1b", "caption": "a"}], "references.json has no caption for image \\x1b"),
    ],
)
def test_bad_results_are_explained(tmp_path, capsys, results, message):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, results)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffResults\n\nid;Image ID;Caption\n7;1.0;a black dog on a bed\n;;\n"),
        ("a.tsv", "image\ttext\n1\ta black dog on a bed\n"),
        ("a.jsonl", '{"image_id": 1, "caption": "a black dog on a bed"}\n'),
        (
            "a.json",
            '{"id": 1, "caption": "a black dog on a bed"}\n{"id": 1, "caption": "buy", "is_rejected": true}',
        ),
    ],
)
def test_tables_and_json_lines_score_as_cocos_json(tmp_path, capsys, name, content):
    stock = {"image_id": 1, "caption": "Quality issues are too severe.", "is_precanned": True}
    (tmp_path / "references.json").write_text(json.dumps([*ANNOTATIONS["annotations"], stock]))
    (tmp_path / name).write_text(content)
    assert main([str(tmp_path / name), str(tmp_path / "references.json")]) == 0
    assert json.loads(capsys.readouterr().out)["f_score"] == 0.6


def test_the_command_has_a_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.strip() == PARSER_VERSION


def test_tau_c_equals_a_count_of_all_pairs():
    scores, ratings = np.random.default_rng(0).integers([[9], [4]], size=(2, 50)).tolist()
    pairs = itertools.combinations(zip(scores, ratings, strict=True), 2)
    balance = sum(np.sign(a - b) * np.sign(x - y) for (a, x), (b, y) in pairs)
    assert tau_c(scores, ratings) == pytest.approx(2 * balance * 4 / (50**2 * 3))
