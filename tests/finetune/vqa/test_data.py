"""Question files of every layout, as far as the task that the engine would be given."""

import json

import numpy as np
import pytest
import torch

from finetune.vqa.glove import read_glove
from finetune.vqa.joining import annotations_of, read_annotated_questions
from pretrain.corpora.records import Record
from tests.finetune.vqa import small
from tests.finetune.vqa.small import task_of
from tests.support import make_shards, shared, write_json

SMALL = ["--model.width", 4, "--data.min_answer_count", 1]


@pytest.fixture
def updn(tmp_path):
    return lambda *flags: task_of("--recipe", "updn", *SMALL, "--out", tmp_path / "run", *flags)


def table(path, rows):
    path.write_text("image,question,answer\n" + "".join(f"{','.join(map(str, row))}\n" for row in rows))
    return path


def test_real_vqa_v2():
    files = (shared(f"formats/vqa_v2/train2014_60k_{name}.json.gz") for name in ("questions", "annotations"))
    annotations = annotations_of(questions := read_annotated_questions(*files))
    assert len(questions) == 60_000 and {len(entry.answers) for entry in annotations} == {10}
    assert {entry.answer_type for entry in annotations} == {"yes/no", "number", "other"}


def test_vqa_cp_bare_lists_read_like_wrapped_ones(questions, tmp_path):
    bare = []
    for path, key in zip(questions, ("questions", "annotations"), strict=True):
        entries = [entry | {"coco_split": "val2014"} for entry in json.loads(path.read_text())[key]]
        bare.append(write_json(tmp_path / path.name, entries if key == "questions" else entries[::-1]))
    assert read_annotated_questions(*bare) == read_annotated_questions(*questions)


def test_a_table_keeps_its_answers_as_typed_through_training_and_scoring(
    updn, vil_finetune, named_shards, tmp_path
):
    answers, path = ["000", "0", "2.00", "2", "NA"], tmp_path / "mine.csv"
    lines = ["My questions", "Image;Question;Answer", "", *(f"3.jpg;Which?;{answer}" for answer in answers)]
    path.write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    task = updn("--data.shards", named_shards, "--data.questions", path)
    batch = task.batches[np.arange(5)]
    assert [task.module.answers[n] for n in batch.target_cells[1]] == [answers[n] for n in batch.numbers]

    guesses = [
        {"question_id": n, "answer": guess} for n, guess in enumerate(["000", "0", "2", "2.00", "NA"], 1)
    ]
    scores = vil_finetune("score", write_json(tmp_path / "r.json", guesses), "--annotations", path, "--json")
    assert json.loads(scores.out)["overall"] == 60


def test_several_files_and_shard_sets_make_one_run(updn, named_shards, questions, tmp_path):
    more = small.named_shards(tmp_path / "more", [Record("a", "cat.png"), Record("b", "dog.png")])
    mine = table(tmp_path / "mine.csv", [("dog.png", "Who?", "rex")])
    files = ["--data.questions", questions[0], mine, questions[0], "--data.annotations", questions[1]]
    task = updn("--data.shards", named_shards, more, *files)
    assert len(task.batches) == 121 and task.batches.images[60] == 21 and "rex" in task.module.answers


def test_held_out_images_teach_nothing(updn, named_shards, tmp_path):
    mine = table(tmp_path / "q.csv", [(n // 2, f"word{n // 2}?", f"answer{n // 2}") for n in range(40)])
    flags = ["--data.shards", named_shards, "--data.questions", mine, "--data.hold_out", 0.25]
    task, other_seed = updn(*flags, "--lmh.enabled", "true"), updn(*flags, "--train.seed", 1)
    trained = set(task.batches.images)
    assert (len(trained), len(task.batches)) == (15, 30) and task.validate
    assert set(task.module.answers) == {f"answer{image}" for image in trained}
    assert set(task.module.tokenizer.vocabulary) == {"[UNK]", *(f"word{image}" for image in trained)}
    assert task.batches.priors.of_type.tolist() == [pytest.approx([1 / 15] * 15)]
    assert set(other_seed.batches.images) == trained


def test_visual_genome_joins_by_coco_id_outside_evaluation_images(updn, tmp_path):
    real = json.loads(shared("formats/visual_genome/question_answers.json").read_text())
    questions = write_json(tmp_path / "question_answers.json", real)
    coco_ids = {1: 2, 2: 3, 3: 4, 4: 999, 5: None}  # its own ids collide with COCO's
    write_json(
        tmp_path / "image_data.json", [{"image_id": n, "coco_id": coco} for n, coco in coco_ids.items()]
    )
    shards = small.named_shards(tmp_path / "shards", [Record(str(n), coco_id=n) for n in range(6)])
    mine = table(
        tmp_path / "q.csv", [(0, "Colour?", "green"), (0, "How many?", "2"), (4, "Colour?", "white")]
    )
    flags = ["--data.shards", shards, "--data.questions", mine, "--data.visual_genome", questions]

    def fitting(image, *answers):
        return sum(pair["answer"].lower().strip(".") in answers for pair in real[image - 1]["qas"])

    assert set(updn(*flags).batches.images) == {0, 4}  # the others may be what the user will test on
    task = updn(*(flags := [*flags, "--data.allow_overlap", "true"]))
    added = [fitting(image, "green", "two", "2", "white") for image in (1, 2, 3)]
    assert min(added) > 0 and np.bincount(task.batches.images[3:]).tolist() == [0, 0, *added]
    assert task.batches.targets.coverage == 1 and len(task.module.answers) == 3

    (tmp_path / "test.txt").write_text("COCO_val2014_000000000004.jpg\n")
    validation = ["--data.validation_questions", table(tmp_path / "v.csv", [(3, "Why?", "no")])]
    task = updn(*flags, *validation, "--data.exclude", tmp_path / "test.txt")
    assert task.batches.images.tolist() == [0, 0, *[2] * fitting(1, "green", "two", "2")]


def test_glove_gives_the_vectors_and_their_width(updn, data_flags, glove):
    model = updn(*data_flags, "--data.glove", glove).module
    rows = model.words(torch.from_numpy(model.tokenizer.encode(["Colour the"], 14).ids))
    assert rows.tolist() == [[0, 1, 0, 0, 0, 0], [0] * 6]
    assert updn(*data_flags).module.words.weight[1:].std(1).min() > 0.3


def test_bad_input(vil_finetune, data_flags, named_shards, questions, glove, pretrained, tmp_path):
    def train(recipe, *flags):
        return vil_finetune("train", "--recipe", recipe, "--out", tmp_path / "run", *flags)

    def asking(path, *flags):
        return train("updn", "--data.shards", named_shards, "--data.questions", path, *flags)

    asking(questions[0]).refused("questions.json", "no annotations")
    asking(questions[0], "--data.annotations", *questions).refused("2 annotation files do not fit 1")
    asking(table(tmp_path / "q.csv", [(n, "Why?", "no") for n in range(18, 30)])).refused(
        "10 of its", "20, 21"
    )
    asking(table(tmp_path / "q.csv", [(1, "Why?", "no"), (2, "Why?", "")])).refused(
        "line 3: the answer is empty"
    )
    asking(write_json(tmp_path / "vg.json", [{"qas": []}])).refused("--data.visual_genome")
    (tmp_path / "deep.json").write_text("[" * 100_000)
    asking(tmp_path / "deep.json").refused("deep.json")

    train("updn-attreg", *data_flags).refused("--data.glove")
    unnamed = ["--data.shards", make_shards(tmp_path / "unnamed", [[]] * 20)]
    train("lmh-attreg", *unnamed, *data_flags[2:], "--data.glove", glove).refused("unnamed", "no class names")
    train("question-only", *data_flags, "--data.glove", glove, "--attreg.enabled", "true").refused("has none")
    train("butd", *data_flags, "--init", pretrained / "model").refused("ernie-vil, not butd")
    train("butd", *data_flags, "--model.layers", 2).refused("unknown key --model.layers")
    train("butd", *data_flags, "--architecture", "ban").refused(
        "'ban' is neither built in nor from an installed plug-in"
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("ids", "cause"), [(range(58), "lacks 2"), ([*range(60), 7], "repeats question_id 7")]
)
def test_results_must_answer_each_question_once(vil_finetune, questions, tmp_path, ids, cause):
    results = write_json(tmp_path / "results.json", [{"question_id": n, "answer": "red"} for n in ids])
    vil_finetune("score", results, "--annotations", questions[1]).refused("results.json", cause)


def test_a_second_copy_of_a_validation_image_does_not_let_visual_genome_in(updn, tmp_path):
    coco = small.named_shards(tmp_path / "coco", [Record(str(n), coco_id=n) for n in (1, 2)])
    genome = small.named_shards(tmp_path / "vg", [Record(f"vg{n}", coco_id=3 - n) for n in (1, 2)])
    pairs = [{"qas": [{"qa_id": n, "image_id": n, "question": f"vg{n}", "answer": "No."}]} for n in (1, 2)]
    write_json(tmp_path / "question_answers.json", pairs)
    write_json(tmp_path / "image_data.json", [{"id": n, "coco_id": 3 - n} for n in (1, 2)])
    flags = [
        "--data.questions",
        table(tmp_path / "q.csv", [(1, "Why?", "no"), (1, "So?", "yes")]),
        "--data.visual_genome",
        tmp_path,
    ]
    flags += ["--data.validation_questions", table(tmp_path / "v.csv", [(2, "Why?", "no")])]
    for sets in [(coco, genome), (genome, coco)]:
        assert updn("--data.shards", *sets, *flags).batches.texts == ["Why?", "So?", "vg2"]


def test_visual_genome_adds_only_questions_about_training_images(updn, tmp_path):
    pairs = [{"qa_id": n, "image_id": 10 + n, "question": "Is it?", "answer": "No."} for n in range(3)]
    genome = write_json(tmp_path / "question_answers.json", [{"qas": pairs}])
    write_json(tmp_path / "image_data.json", [{"image_id": 10 + n, "coco_id": n} for n in range(3)])
    shards = small.named_shards(tmp_path / "shards", [Record(str(n), coco_id=n) for n in range(3)])
    mine = table(tmp_path / "q.csv", [(1, "So?", "yes"), (1, "Why?", "no")])
    task = updn("--data.shards", shards, "--data.questions", mine, "--data.visual_genome", genome)
    assert task.batches.images.tolist() == [1, 1, 1]


def test_a_table_of_questions_excludes_its_images(updn, data_flags, tmp_path):
    task = updn(
        *data_flags, "--data.exclude", table(tmp_path / "test.csv", [(3, "How many?", 2), (5, "Why?", "no")])
    )
    assert set(range(20)) - set(task.batches.images) == {3, 5}


def test_half_an_emoji_is_no_obstacle_but_another_files_annotations_are(tmp_path):
    asked = write_json(tmp_path / "q.json", [{"question_id": 0, "image_id": 7, "question": "Why \ud83d"}])
    annotation = {"question_id": 0, "image_id": "7.jpg", "answers": ["no"]}
    [question] = read_annotated_questions(asked, write_json(tmp_path / "a.json", [annotation]))
    assert question.text == "Why ?"
    with pytest.raises(ValueError, match="about image 8"):
        read_annotated_questions(asked, write_json(tmp_path / "a.json", [annotation | {"image_id": 8}]))


@pytest.fixture
def warnings(vil_finetune, named_shards, tmp_path):
    def warnings(rows, *flags):
        data = ["--data.shards", named_shards, "--data.questions", table(tmp_path / "q.csv", rows)]
        done = vil_finetune(
            "train", "--recipe", "updn", *SMALL, *data, *flags, "--out", tmp_path / "run", "--dry-run"
        )
        assert done.status == 0, done.err
        return "\n".join(line for line in done.err.splitlines() if line.startswith("warning"))

    return warnings


def test_what_limits_an_honest_figure_is_warned_of(warnings, tmp_path):
    rows = [(1, "Why so very long?", "two"), (2, "Who?", "no")]
    assert warnings(rows, "--data.validation_questions", table(tmp_path / "v.csv", [(3, "Who?", "no")])) == ""
    told = warnings(
        rows,
        *("--data.validation_questions", table(tmp_path / "v.csv", [(2, "Why?", "no"), (3, "Who?", "no")])),
        *("--data.answers", write_json(tmp_path / "list.json", ["2", "No"])),
        *("--model.max_tokens", 3),
    )
    assert "1 of the 2 validation images are also seen in training" in told
    assert "exact match: 'two' as '2'\n" in told
    assert "50% of the training texts are cut at model.max_tokens = 3" in told


def test_a_run_that_cannot_work_is_refused(updn, named_shards, glove, tmp_path):
    def build(rows, *flags):
        return updn(
            "--data.shards", named_shards, "--data.questions", table(tmp_path / "q.csv", rows), *flags
        )

    foreign = [(1, "Welche Farbe?", "rot"), (2, "Wie viele?", "zwei")]
    with pytest.raises(ValueError, match="has only 0 of the"):
        build(foreign, "--data.glove", glove)
    with pytest.raises(ValueError, match="only the answer 'rot', so there is nothing to choose among"):
        build(foreign[:1])
    build([(1, "Why?", "rot"), (2, "Who?", "zwei")]).module.save_pretrained(tmp_path / "english")
    with pytest.raises(ValueError, match=r"lacks 100\.0% of the words"):
        build(foreign, "--init", tmp_path / "english")


def test_a_list_keeps_one_spelling_but_a_stored_model_keeps_its_list(updn, named_shards, tmp_path):
    listed = write_json(tmp_path / "list.json", ["Yes", "no", "yes."])
    data = ["--data.shards", named_shards, "--data.questions", table(tmp_path / "q.csv", [(1, "So?", "YES")])]
    model = updn(*data, "--data.answers", listed).module
    assert model.answers == ["Yes", "no"]
    model.answers = ["Yes", "yes"]
    model.save_pretrained(tmp_path / "old")
    task = task_of(
        "--recipe",
        "updn",
        *data,
        "--init",
        tmp_path / "old",
        "--out",
        tmp_path / "next",
        "--data.min_answer_count",
        "null",
    )
    assert task.module.answers == ["Yes", "yes"] and task.batches.targets.answers.tolist() == [0, 1]


@pytest.mark.parametrize(
    "text", ["2 2 \ncat 1 2 \ndog 3 4 \n", "\ufeffcat\t1\t2\r\n\r\ncat food 5 6\r\ndog  3 4"]
)
def test_glove_as_other_programs_write_it(text, tmp_path):
    (path := tmp_path / "vectors.txt").write_text(text, encoding="utf-8")
    assert {word: list(row) for word, row in read_glove(path, {"cat", "dog"}).items()} == {
        "cat": [1, 2],
        "dog": [3, 4],
    }
    path.write_text("cat 1 2\ndog 3 4 5\n")
    with pytest.raises(ValueError, match="line 2: has 3 numbers"):
        read_glove(path, {"dog"})
