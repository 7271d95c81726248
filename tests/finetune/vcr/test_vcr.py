import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import VcrModel
from finetune.data import require_labels
from finetune.vcr.data import MAX_REGIONS, join_regions
from finetune.vcr.files import NAMES, read_questions
from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.corpora.rows import TableOptions
from tests.finetune.small import small_model, task_of, training_flags, vcr_record, write_csv, write_jsonl
from tests.support import make_shards, random_regions, shared

SENTENCES = st.lists(st.sampled_from(["a", "red", "star"]), max_size=9).map(" ".join)


def read(path, labelled=True):
    return require_labels(read_questions(path, TableOptions(), labelled=labelled))


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    model = small_model(VcrModel, tokenizer)
    model.sees_objects = False
    model.save_pretrained(folder := tmp_path_factory.mktemp("vcr"))
    return folder


@given(
    st.lists(st.tuples(st.lists(SENTENCES, min_size=1, max_size=2), SENTENCES), min_size=1),
    st.integers(3, 20),
)
def test_pairs_are_cut_from_their_longer_side(tokenizer, pairs, limit):
    known, ids, segments = tokenizer.vocabulary, [], []
    for context, last in pairs:
        first, second = " [SEP] ".join(context).split(), last.split()
        while len(first) + len(second) + 3 > limit:
            (first if len(first) > len(second) else second).pop()
        ids.append([known[token] for token in ["[CLS]", *first, "[SEP]", *second, "[SEP]"]])
        segments += [0] * (len(first) + 2) + [1] * (len(second) + 1)
    tokens = tokenizer.encode_pairs(pairs, limit)
    assert [part.tolist() for part in np.split(tokens.ids, tokens.lengths.cumsum()[:-1])] == ids
    assert tokens.segments.tolist() == segments


def test_people_get_distinct_names_and_things_their_class(tmp_path):
    first, second = read(write_jsonl(tmp_path / "val.jsonl", map(vcr_record, (0, 1))))
    one, _, other = first.rationales[0].split()[:3]
    assert {one, other} <= set(NAMES) and one != other
    assert (first.text, second.text) == (f"what colour is {one} ?", "what colour is star ?")


def test_nothing_that_reveals_the_label_is_read(tmp_path):
    record = json.loads(shared("tasks/vcr/val.jsonl").read_text())
    [real] = read(write_jsonl(tmp_path / "val.jsonl", [record]))
    assert (real.answer, real.rationale, real.answers[2].split()[3:]) == (2, 3, ["is", "a", "visitor", "."])
    revealing = ("_orig", "_sources", "_match_iter", "_label")
    bare = {key: value for key, value in record.items() if not key.endswith(revealing)}
    assert read(write_jsonl(tmp_path / "val.jsonl", [bare]), False) == [
        replace(real, answer=None, rationale=None)
    ]


def test_the_real_records_go_through_to_the_leaderboards_csv(model, vil_finetune, tmp_path):
    for name in ("val", "train", "gd_vcr_val"):
        questions = read(path := shared(f"tasks/vcr/{name}.jsonl"))
        records = [Record(image.removesuffix(".jpg"), image) for image in {each.image for each in questions}]
        shards = make_shards(tmp_path / name, [[]] * len(records), records=records)
        done = vil_finetune(
            "predict", model, "--shards", shards, "--questions", path, "--out", tmp_path / "out.csv"
        )
        header, *rows = rows_of(tmp_path / "out.csv")
        assert [row[0] for row in rows] == [each.id for each in questions] and done.status == 0
        np.testing.assert_allclose(
            np.array([row[1:] for row in rows], float).reshape(-1, 4).sum(1), 1, atol=1e-6
        )
    assert (len(header), header[:2], header[11]) == (
        21,
        ["annot_id", "answer_0"],
        "rationale_conditioned_on_a1_2",
    )


def test_a_okvqa_is_read():
    questions = read(shared("tasks/choices/aokvqa_v1p0_val.json"))
    first = questions[0]
    assert (len(questions), first.image, first.answers[first.answer]) == (273, "461751", "cigarette")
    assert not first.rationales


@pytest.mark.parametrize(
    "table",
    [
        "image,question,choices,answer\na,Q,2|1|0,0\nb,Q,no|yes,No\n",
        'image,question,choices,answer\na,Q,"[2, 1, 0]",0.0\nb,Q,no|yes,No.\n',
        'image,question,choices,answer\na,Q,"[""2"", ""1"", ""0""]",2\nb,Q,"[\'no\', \'yes\']",0\n',
        "image,question,choice_3,choice_2,choice_1,answer\na,Q,0,1,2,C\nb,Q,,yes,no,a\n",
        "image,question,choice,choice,choice,answer\na,Q,2,1,0,C\nb,Q,no,yes,,a\n",
        "image;question;choice_1;choice_2;choice_3;answer\na;Q;2;1;0;C\nb;Q;no;yes;;a\n",
        '[{"image": "a", "question": "Q", "choices": [2, 1, 0], "label": 2},'
        ' {"image": "b", "question": "Q", "choices": ["no", "yes"], "label": 0}]',
    ],
)
def test_a_tables_answer_is_a_text_a_number_or_a_letter(table, tmp_path):
    (tmp_path / "table").write_text(table)
    found = [(each.answers, each.answer) for each in read(tmp_path / "table")]
    assert found == [(["2", "1", "0"], 2), (["no", "yes"], 0)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("choice_1,choice_2,choice_3,answer\na,Q,cat,,dog,B", "line 2: needs from 2 to 26 choices"),
        ("choices,answer\na,Q,3|1|0|2,3\na,Q,2|3|1,1\na,Q,0|1|3,2", "line 4: the answer '2' is none"),
        ("choice_1,choice_3,choice_4,answer\na,Q,cat,dog,cow,C", "line 2: .* have no gap"),
        ("choice_2,choice_3,answer\na,Q,cat,dog,B", "line 2: .* must start at 0 or at 1"),
        ("choice_1,choice_2,choice_3,answer\na,Q,cat,dog,cow,1\na,Q,cat,dog,cow,2", "may count from 1"),
        ("choices,answer\na,Q,x|x,x", "line 2: its choices are all the same"),
    ],
)
def test_a_table_that_would_train_on_the_wrong_thing_is_refused(table, message, tmp_path):
    (tmp_path / "table.csv").write_text(f"image,question,{table}")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "table.csv")


def test_a_split_that_is_not_used_may_have_any_label(tmp_path):
    rows = [["a", "Q", "x|y", 1, "train"], ["b", "Q", "x|y", -1, "test"]]  # as on the Hugging Face hub
    path = write_csv(tmp_path / "q.csv", ["image", "question", "choices", "label", "split"], *rows)
    trained, tested = read_questions(path, TableOptions(), labelled=True)
    assert (trained.answer, trained.label_error) == (1, "") and "the label -1 is past" in tested.label_error


def test_a_label_stays_with_its_column(tmp_path):
    row = {
        "image": "a",
        "question": "Q",
        "choice_0": "[1, 2]",
        "choice_1": "3",
        "choice_2": "4",
        "answer": "B",
    }
    [question] = read(write_jsonl(tmp_path / "q.jsonl", [row]))
    assert (question.answers, question.answer) == (["[1, 2]", "3", "4"], 1)
    for absent in ("choice_0", "choice_1"):
        with pytest.raises(InputError, match="line 2: has the choices"):
            read(write_jsonl(tmp_path / "q.jsonl", [row, {key: row[key] for key in row if key != absent}]))


def test_tagged_objects_need_their_boxes_and_a_model_is_held_to_them(
    model, shards, text_checkpoint, vil_finetune, tmp_path
):
    path = write_jsonl(tmp_path / "val.jsonl", [vcr_record(0)])
    flags = [shards, text_checkpoint, "--data.questions", path, "--out", tmp_path / "run"]
    vil_finetune("train", *training_flags("vcr", *flags)).refused(
        "line 1: tags objects", "--data.object_shards"
    )
    task_of("vcr", *flags, "--data.object_shards", shards).module.save_pretrained(tmp_path / "model")

    asked, objects = ["--shards", shards, "--questions", path], ["--object_shards", shards]
    vil_finetune("evaluate", tmp_path / "model", *asked).refused("was trained with the boxes")
    vil_finetune("evaluate", model, *asked, *objects).refused("was trained without the boxes")
    for accepted in (objects, ["--allow_unsuitable_regions"]):
        assert vil_finetune("evaluate", tmp_path / "model", *asked, *accepted).status == 0


def test_an_untrained_head_scores_no_rationale(shards, text_checkpoint, vil_finetune, tmp_path):
    table = write_csv(tmp_path / "own.csv", ["image", "question", "choices", "answer"], [1, "Q", "x|y", "x"])
    explained = write_jsonl(tmp_path / "val.jsonl", [vcr_record(0)])
    flags = ["--data.questions", table, "--data.validation_questions", explained, "--out", tmp_path / "run"]
    task = task_of("vcr", shards, text_checkpoint, *flags)
    task.module.save_pretrained(tmp_path / "model")
    done = vil_finetune(
        "evaluate", tmp_path / "model", "--shards", shards, "--questions", explained, "--json"
    )
    assert task.maximised == "q_a" and json.loads(done.out).keys() & {"q_a", "qa_r", "q_ar"} == {"q_a"}
    assert "the rationales are left out" in done.err
    assert set(task.module.choose(shards.regions(0), "Q", iter("xy"))) == {"x", "y"}
    with pytest.raises(InputError, match="without rationales"):
        task.module.choose(shards.regions(0), "Q", ["x", "y"], answer="x")


def test_bad_records_are_named_before_training(shards, text_checkpoint, vil_finetune, tmp_path):
    def train(path):
        flags = training_flags("vcr", shards, text_checkpoint, "--data.questions", path)
        return vil_finetune("train", *flags, "--out", tmp_path / "run")

    for changes, cause in [
        ({"question": ["is", [0, 3]]}, "the tag 3 is past its 3 objects"),
        ({"answer_choices": [["a"], [[-1]]]}, "the tag -1"),
        ({"answer_label": 4}, "the label 4 is past its 4 choices"),
        ({"rationale_label": -1}, "the label -1"),
        ({"rationale_label": None}, "has no label"),
        ({"answer_choices": [["a"]]}, "needs from 2 to 26 choices"),
        ({"answer_choices": ["a", "b"]}, "its question is a list of words"),
        ({"img_fn": "gone.jpg"}, "image gone.jpg is not in"),
    ]:
        path = write_jsonl(tmp_path / "train.jsonl", [vcr_record(0), vcr_record(1, **changes)])
        train(path).refused(f"train.jsonl: line 2: {cause}")
    rows = [["image", "question", "choices", "answer"], [1, "Q", "x|y", "x"], [1, "Q", "x|y", "maybe"]]
    train(write_csv(tmp_path / "own.csv", *rows)).refused("own.csv: line 3: the answer 'maybe' is none")
    assert not (tmp_path / "run").exists()


def test_given_boxes_follow_the_detections_and_outlast_them(shards, text_checkpoint, tmp_path):
    rng = np.random.default_rng(0)
    detected, given = random_regions(rng, count=98), random_regions(rng, count=3)
    both = join_regions(detected, replace(given, image_size=given.image_size // 2, boxes=given.boxes / 2))
    assert (both.features == [*detected.features[: MAX_REGIONS - 3], *given.features]).all()
    np.testing.assert_allclose(both.boxes[-3:], given.boxes)

    objects = make_shards(tmp_path / "objects", [[]] * 2, records=[Record("9"), Record("4")], seed=1)
    flags = [
        "--data.questions",
        write_jsonl(tmp_path / "train.jsonl", [vcr_record(4)]),
        "--out",
        tmp_path / "run",
    ]
    task = task_of("vcr", shards, text_checkpoint, *flags, "--data.object_shards", objects)
    features = task.batches[np.arange(1)].pairs.regions.features[1:].numpy()
    assert (features == [*shards.regions(4).features, *objects.regions(1).features]).all()

    flags += ["--data.object_shards", objects, "--data.cache", tmp_path / "cache"]
    assert task_of("vcr", shards, text_checkpoint, *flags).batches.objects.cache


def test_the_scores_and_the_csv_agree_with_one_question_at_a_time(model, shards, vil_finetune, tmp_path):
    records = [vcr_record(number) for number in range(40)]
    records[1]["answer_choices"].pop()
    records[2].pop("rationale_choices")
    questions, chooser = (
        read(path := write_jsonl(tmp_path / "val.jsonl", records)),
        VcrModel.from_pretrained(model),
    )
    run = [model, "--shards", shards, "--questions", path]
    assert vil_finetune("predict", *run, "--out", tmp_path / "out.csv").status == 0

    hits = []
    for each, row in zip(questions, rows_of(tmp_path / "out.csv")[1:], strict=True):
        image = shards.regions(int(each.image))
        groups = [(each.answers, chooser.choose(image, each.text, each.answers))]
        for answer in each.answers if each.rationales else ():
            groups.append((each.rationales, chooser.choose(image, each.text, each.rationales, answer=answer)))
        expected = [shares[choice] for choices, shares in groups for choice in choices]
        assert [float(cell) for cell in row[1:] if cell] == pytest.approx(expected, abs=1e-5)
        best = [choices.index(next(iter(shares))) for choices, shares in groups]
        hits.append((best[0] == each.answer, each.rationales and best[1 + each.answer] == each.rationale))

    explained = np.array(hits[:2] + hits[3:])
    expected = [np.mean([answer for answer, _ in hits]), explained[:, 1].mean(), explained.all(1).mean(), 0.4]
    scores = json.loads(vil_finetune("evaluate", *run, "--json").out)
    assert [scores[f"{name}_chance"] for name in ("q_a", "qa_r", "q_ar")] == [25.21, 25, 6.3]
    assert [scores[name] for name in ("q_a", "qa_r", "q_ar", "questions")] == pytest.approx(
        100 * np.array(expected), abs=0.01
    )

    vil_finetune("predict", *run, "--out", tmp_path / "shuffled.csv", "--shuffle_images")
    seen, shuffled = (rows_of(tmp_path / name)[1:] for name in ("out.csv", "shuffled.csv"))
    assert all(one[0] == other[0] and one != other for one, other in zip(seen, shuffled, strict=True))
