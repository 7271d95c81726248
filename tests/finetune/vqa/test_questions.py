"""Every layout of questions gives the same records, with ids of the type that the file has."""

import gzip
import json

import pyarrow.parquet
import pytest

from finetune.data import require_labels
from finetune.vqa.answers import soft_targets
from finetune.vqa.joining import (
    annotations_of,
    read_annotated_questions,
    read_annotated_results,
    read_questions,
)
from finetune.vqa.metric import score
from pretrain.common.errors import InputError
from pretrain.corpora.rows import TableOptions
from tests.support import write_json

TEN = ["café"] * 7 + ["2"] * 3
ASKED = [(5, "a.jpg", "What is it?"), (15, "b.jpg", "And that?")]
RECORDS = [{"answer": answer, "answer_confidence": "yes"} for answer in TEN]


def rows(keys, **others):
    return [dict(zip(keys.split(), asked, strict=True)) | others for asked in ASKED]


def read(path, annotations=None, **chosen):
    questions = require_labels(read_annotated_questions(path, annotations, TableOptions(chosen=chosen)))
    return [(each.id, each.image, each.text, each.annotation.answers) for each in questions]


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


LAYOUTS = {
    "list": (rows("question_id Image Question", answer="café"), [5, 15], ["café"]),
    "vizwiz": (rows("unused image question", answers=RECORDS, answerable=1), [1, 2], TEN),
    "albef": (rows("question_id image question", answer=TEN, dataset="vqa"), [5, 15], TEN),
    "textvqa": ({"name": "t", "data": rows("question_id image_id question", answers=TEN)}, [5, 15], TEN),
    "lxmert": (rows("question_id img_id sent", label={"2": 0.9, "café": 1}), [5, 15], ["café", "2"]),
    "gqa": (
        {
            f"0{row['n']}": row
            for row in rows("n imageId question", answer="café", annotations={"answer": {}})
        },
        ["05", "015"],
        ["café"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_its_own_annotation_file(layout, tmp_path):
    content, ids, answers = LAYOUTS[layout]
    path = write_json(tmp_path / "q.json", content)
    expected = [(number, *asked[1:], answers) for number, asked in zip(ids, ASKED, strict=True)]
    assert read(path) == read(path, path) == expected
    assert [question.id for question in read_questions(path)] == ids
    results = write_json(tmp_path / "r.json", [{"question_id": number, "answer": "café"} for number in ids])
    assert score(*read_annotated_results(results, path))["overall"] == 100


def test_json_lines_and_parquet_keep_numbers_and_lists(tmp_path):
    entries = rows("question_id image question", answers=RECORDS)
    (tmp_path / "q.ndjson.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, entries)).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(entries), tmp_path / "q.parquet")
    assert read(tmp_path / "q.ndjson.gz") == read(tmp_path / "q.parquet") == [(*each, TEN) for each in ASKED]


@pytest.mark.parametrize("spelling", [5, "5", 5.0, "5.0"])
def test_an_id_joins_in_any_type_but_not_with_a_leading_zero(spelling, tmp_path):
    truth = written(tmp_path / "a.csv", "question_id,answer\n5,yes\n05,no\n")
    results = [{"question_id": "05", "answer": "no"}, {"question_id": spelling, "answer": "yes"}]
    answers, annotations, _ = read_annotated_results(write_json(tmp_path / "r.json", results), truth)
    assert answers == [answer for each in annotations for answer in each.answers] == ["no", "yes"]


def test_a_table_from_predict_is_scored_by_its_predictions(tmp_path):
    table = written(tmp_path / "a.csv", "question_id,answer,predicted_answer\n1,yes,no\n2,red,red\n")
    assert score(*read_annotated_results(table, table))["overall"] == 50


def test_columns_may_be_chosen_and_several_may_hold_answers(tmp_path):
    path = written(tmp_path / "q.csv", "foto,frage,anna,ben\na.jpg,Was?,rot,blau\n")
    assert read(path, image=["foto"], question=["frage"], answer=["anna", "ben"]) == [
        (1, "a.jpg", "Was?", ["rot", "blau"])
    ]
    written(path, "path,question,answer_1,answer_2\na.jpg,What?,red,blue\n")
    assert read(path)[0][3] == ["red", "blue"]
    written(path, "path,question,answer_1,answer_2,answer\na.jpg,Which?,red,blue,blue\n")
    assert read(path)[0][3] == ["blue"]


def test_half_an_emoji_is_dropped_from_every_text(tmp_path):
    row = {"image": "a", "question": "Why \ud83d", "answer": ["\ud83d", "no"]}
    for path in (write_json(tmp_path / "q.jsonl", row), write_json(tmp_path / "q.json", [row])):
        assert read(path) == [(1, "a", "Why ?", ["?", "no"])]


def test_lxmerts_scores_are_the_targets_and_the_accuracy(tmp_path):
    labels = [{"red": 0.3, "blue": 1}, {}]
    entries = [row | {"label": label} for row, label in zip(rows("n img_id sent"), labels, strict=True)]
    annotations = annotations_of(read_annotated_questions(write_json(tmp_path / "q.json", entries), None))
    targets = soft_targets(annotations, ["blue", "red"])
    assert dict(zip(targets.answers, targets.scores, strict=True)) == pytest.approx({0: 1, 1: 0.3})
    assert targets.coverage == 0.5
    assert score(["Red"] * 2, annotations)["overall"] == 15


ROW = {"image": "a", "question": "Why?", "answer": "no"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"image": "a", "conversations": []}], "no key for the question.*VizWiz, GQA"),
        ({"info": {}, "items": []}, "VizWiz, GQA"),
        ([ROW, {"image": "a", "question": "Why?"}], r"\[1\]: has no answer, though other"),
        ([ROW | {"question_id": 7}, ROW], r"\[1\]: give every question a question_id"),
        ([ROW | {"question_id": 7}, ROW | {"question_id": "7"}], "repeats question_id '7'"),
        ({"train": [ROW], "val": [ROW]}, "has rows under train and val"),
        ([ROW, ROW | {"answer": []}], "the answer is empty"),
        ([ROW | {"answer": [{"text": "no"}]}], "answer must be text"),
        ([{"img_id": "a", "sent": "Why?", "label": {"no": 3}}], "a score from 0 to 1"),
        ([{"image": "a", "question": "Why?", "label": 3}], "no annotations.*answer_column"),
        ("image,question,answer,answer\na,Why?,no,yes", "two columns are named answer"),
        ("image,question,answers\na,Why?,[{'answer': 'no'}]", "holds records as text"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path / "q", content if isinstance(content, str) else json.dumps(content)))


def test_results_without_ids_are_joined_by_their_image_and_question_in_any_order(tmp_path):
    truth = written(tmp_path / "a.csv", "image,question,answer\na,Why?,no\nb,Why?,yes\nb,Who?,me\n")
    results = written(tmp_path / "r.csv", "image,question,answer\nb,Who?,me\nb,Why?,yes\na,Why?,so\n")
    assert score(*read_annotated_results(results, truth))["overall"] == 66.67
    with pytest.raises(InputError, match="its only answers are the predicted ones"):
        read_annotated_results(results, results)
    with pytest.raises(InputError, match=r"lacks 1 .*: a: Why\?"):
        read_annotated_results(written(results, results.read_text().replace("a,Why", "c,Why")), truth)


def test_control_characters_reach_neither_results_nor_errors_raw(vil_finetune, tmp_path):
    truth = write_json(tmp_path / "a.json", [ROW | {"answer_type": "\x1b[2J\noverall 99"}])
    for number, shown in ((1, r"\x1b[2J\noverall 99"), ("\x1b]0;", r"\x1b]0;")):
        results = [{"question_id": each, "answer": "no"} for each in {1, number}]
        done = vil_finetune("score", write_json(tmp_path / "r.json", results), "--annotations", truth)
        assert shown in done.out + done.err and "\x1b" not in done.out + done.err
