import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.vqa.answers import frequent_answers, soft_targets
from finetune.vqa.metric import Annotation, accuracy, normalise
from pretrain.common.errors import InputError
from pretrain.corpora.lists import read_answers
from tests.support import shared, write_json


def annotation(*answers):
    return Annotation(list(answers))


@pytest.fixture
def score(vil_finetune, tmp_path):
    def run(results, annotations):
        results = [{"question_id": number, "answer": answer} for number, answer in results]
        annotations = [
            {
                "question_id": number,
                "answer_type": kind,
                "answers": [{"answer": answer} for answer in answers],
            }
            for number, (kind, answers) in enumerate(annotations)
        ]
        truth = write_json(tmp_path / "annotations.json", {"annotations": annotations})
        return vil_finetune(
            "score", write_json(tmp_path / "results.json", results), "--annotations", truth, "--json"
        )

    return run


def test_score_agrees_with_the_official_evaluator_on_every_case(score):
    cases = [
        json.loads(line) for line in shared("vqa_metric/vqa_accuracy_cases.jsonl").read_text().splitlines()
    ]
    # An answer type for each case makes the command report them one by one.
    outcome = score(
        enumerate(case["prediction"] for case in cases),
        [(f"{number:03}", case["answers"]) for number, case in enumerate(cases)],
    )
    scores = list(json.loads(outcome.out)["per_answer_type"].values())
    assert len(cases) == 300
    assert scores == pytest.approx([100 * case["accuracy"] for case in cases], abs=1e-4)


def test_the_contractions_are_the_official_ones():
    for line in shared("vqa_metric/contractions.tsv").read_text().splitlines():
        word, replacement = line.split("\t")
        assert normalise(word) == (replacement if word.islower() else word.lower())


@given(st.lists(st.sampled_from(["cat", "dog", "cow"]), min_size=2, max_size=10))
def test_accuracy_is_the_mean_over_leaving_each_person_out(answers):
    plain = [min(1, (answers[:n] + answers[n + 1 :]).count("cat") / 3) for n in range(len(answers))]
    assert accuracy("cat", annotation(*answers)) == pytest.approx(sum(plain) / len(plain))


def test_a_single_answer_is_scored_by_exact_match_and_score_says_so(score):
    outcome = score(
        [(1, "2"), (0, "red"), (2, "two")],
        [("other", ["red"]), ("number", ["two"]), ("number", ["2"] * 2 + ["3"] * 8)],
    )
    scores = json.loads(outcome.out)
    assert (scores["overall"], scores["per_answer_type"]) == (53.33, {"number": 30.0, "other": 100.0})
    assert scores["scored_by_exact_match"] == 2
    assert (scores["per_answer_type_chance"]["other"], scores["overall_chance"]) == (100, 53.33)


def test_results_must_answer_each_question_once(score):
    annotations = [("other", ["a"]), ("other", ["b"])]
    score([(0, "a")], annotations).refused("results.json: lacks 1 of the questions")
    score([(0, "a"), (1, "b"), (2, "c")], annotations).refused("annotations.json: lacks 1")
    score([(0, "a"), (1, "b"), (1, "c")], annotations).refused("repeats question_id 1")


def test_soft_targets():
    annotations = [
        annotation(*["two"] * 4, *["3"] * 3, "4", "4", "many"),
        annotation("two"),
        annotation("cow"),
    ]
    targets = soft_targets(annotations, ["4", "3", "2", "many"])
    assert (targets.starts.tolist(), targets.answers.tolist()) == ([0, 4, 5, 5], [2, 1, 0, 3, 2])
    assert targets.scores.tolist() == pytest.approx([1, 0.9, 0.6, 0.3, 1])
    assert targets.coverage == pytest.approx(2 / 3)


@given(st.lists(st.sampled_from(["t-shirt", "t shirt", "Two", "two", "2", "top"]), min_size=1, max_size=10))
def test_each_listed_answer_is_trained_toward_what_it_would_score(answers):
    listed = ["t-shirt", "t shirt", "Two", "two", "2", "top"]
    targets = soft_targets([annotation(*answers)], listed)
    scores = dict(zip(targets.answers.tolist(), targets.scores.tolist(), strict=True))
    assert [scores.get(number, 0) for number in range(6)] == pytest.approx(
        [accuracy(entry, annotation(*answers)) for entry in listed]
    )


def test_a_built_list_keeps_answers_in_the_form_that_scores():
    annotations = [
        annotation("two"),
        annotation("two"),
        annotation("The Cat", "cat"),
        annotation("cat"),
        annotation("x"),
    ]
    assert frequent_answers(annotations, min_count=2) == ["cat", "two"]


def test_the_standard_list_keeps_its_empty_answer():
    answers = read_answers(shared("vqa_metric/answers_3129.txt"))
    assert (len(answers), answers[125], answers[-1]) == (3129, "", "freightliner")


def test_an_answer_list_as_people_save_it(tmp_path):
    path = tmp_path / "answers.txt"
    path.write_bytes(b"\xef\xbb\xbf000\r\n\r\n2.00 \r\n\r\nNA\r\n\r\n")
    assert read_answers(path) == ["000", "2.00", "NA"]
    path.write_text("yes\nno\nyes\n")
    with pytest.raises(InputError, match="'yes' 2 times"):
        read_answers(path)


def test_a_no_break_space_is_a_space_in_an_answer():
    assert accuracy("red car", annotation("red\xa0car")) == 1


SPELLINGS = ["café", "Café", "CAFÉ.", " café ", "cafe\u0301"]


@given(st.sampled_from(SPELLINGS), st.sampled_from(SPELLINGS))
def test_spellings_are_one_answer_in_training_and_in_the_exact_match(listed, given):
    assert accuracy(listed, annotation(given)) == 1 and accuracy("cafe", annotation(given)) == 0
    for truth in (annotation(given), annotation(*[given] * 10)):
        targets = soft_targets([truth], ["cafe", listed])
        assert (targets.answers.tolist(), targets.scores.tolist()) == ([1], [1])


def test_spellings_count_together_and_show_as_the_commonest():
    given = ["Yes", "Yes", "yes.", "YES", "No", "no", "NO.", "2.0", "2"]
    assert frequent_answers(list(map(annotation, given)), min_count=3) == ["Yes", "no"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ans2label.json", '{"2": 1, "yes": 0}'),
        ("label2ans.json", '{"1": "2", "0": "yes"}'),
        ("ans2label.pkl", pickle.dumps({"2": 1, "yes": 0}, protocol=0).decode()),
        ("list.json", '["yes", 2]'),
        ("counts.csv", "Count;Answer\n9;yes\n3;2\n"),
        ("plain.csv", "yes\n2\n"),
    ],
)
def test_an_answer_list_in_other_layouts(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert read_answers(tmp_path / name) == ["yes", "2"]
