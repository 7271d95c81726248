"""The safe defaults that VQA, grounding and multiple choice share."""

import csv
import json

import pytest
import torch

from finetune import GroundingModel, VcrModel
from finetune.tasks import installed_tasks
from pretrain.common import plugins
from pretrain.common.errors import InputError
from pretrain.common.migrations import rules_of
from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe
from tests.finetune.small import COLOURS, small_model, training_flags, write_csv
from tests.finetune.vqa import small as vqa

FIGURES = {"vqa": "overall", "grounding": "accuracy", "vcr": "q_a"}
FILES = {"vqa": "questions", "grounding": "refs", "vcr": "questions"}
each_task = pytest.mark.parametrize("task", FIGURES)


@pytest.fixture
def table(shards, tmp_path):
    """Rows of image, text and split that every task can read. The right choice always comes first."""

    def table(name, *rows, unlabelled=()):
        def cells(image, text, split):
            labels = ["red", *shards.regions(image).boxes[-1 if "circle" in text else 0]]
            return [
                image,
                text,
                text,
                split,
                "|".join(COLOURS),
                *([""] * 5 if split in unlabelled else labels),
            ]

        header = ["image", "question", "phrase", "split", "choices", "answer", "x1", "y1", "x2", "y2"]
        return write_csv(tmp_path / name, header, *(cells(*row) for row in rows))

    return table


@pytest.fixture
def build(task, shards, text_checkpoint, tmp_path):
    def build(path, *flags, version=2):
        flags = [f"--data.{FILES[task]}", path, *flags, "--out", tmp_path / "run"]
        if task == "vqa":
            (answers := tmp_path / "answers.txt").write_text("\n".join(COLOURS))
            flags += [
                "--recipe",
                "updn",
                "--model.width",
                4,
                "--data.answers",
                answers,
                "--data.shards",
                shards,
            ]
        else:
            flags = training_flags(task, shards, text_checkpoint, *flags)
        spec = plugins.load("task", task, installed_tasks(), None)
        recipe = read_recipe(spec, flags)
        recipe.format_version = version
        with rules_of(version):
            return spec.build_task(recipe, Run(recipe))

    return build


@pytest.fixture
def model(task, tokenizer):
    if task == "vqa":
        return vqa.small_model("ernie-vil", tokenizer)
    return small_model({"grounding": GroundingModel, "vcr": VcrModel}[task], tokenizer)


@pytest.fixture
def run(task, shards, vil_finetune, tmp_path):
    def run(command, model, path, *flags):
        model.save_pretrained(tmp_path / "model")
        return vil_finetune(command, tmp_path / "model", "--shards", shards, f"--{FILES[task]}", path, *flags)

    return run


MIXED = [(0, "a", "train"), (1, "a", "RestVal"), (2, "a", "validation"), (3, "a", "test"), (4, "a", "test")]


@each_task
def test_only_the_training_splits_of_a_file_are_trained_on(task, build, table):
    built = build(table("mixed.csv", *MIXED, unlabelled=["test"]))
    assert built.batches.images.tolist() == [0, 1] and built.validate
    assert len(build(table("mixed.csv", *MIXED), "--data.split", "all").batches) == 5
    with pytest.raises(InputError, match="none is for training"):
        build(table("held.csv", *MIXED[2:]))
    with pytest.raises(InputError, match="has no split dev2"):
        build(table("mixed.csv", *MIXED), "--data.validation_split", "dev2")
    with pytest.raises(InputError, match="line 5"):
        build(table("mixed.csv", *MIXED, unlabelled=["test"]), "--data.split", "test")


@pytest.mark.parametrize("task", ["vqa", "vcr"])
@pytest.mark.parametrize("named_by", ["column", "file"])
def test_splits_in_several_files_are_chosen_among_together(task, named_by, build, table):
    def file(image, split):
        path = table(f"{split if named_by == 'file' else image}.csv", (image, "a", split))
        path.write_text(path.read_text().replace("split", "other" if named_by == "file" else "split"))
        return path

    first, *others = map(file, range(3), ["test", "train", "val"])
    built = build(first, *others)
    assert built.batches.images.tolist() == [1] and built.validate
    assert len(build(first, *others, "--data.split", "all").batches) == 3
    assert len(build(first, *others, version=1).batches) == 3


@each_task
def test_the_folders_of_the_images_name_splits_where_nothing_else_does(task, model, build, run, table):
    path = table("rows.csv", *((image, "a", "") for image in range(3)))
    header, *rows = path.read_text().replace("split", "other").splitlines()
    path.write_text("\n".join([header, *map("/".join, zip(["train", "val", "test"], rows, strict=True))]))
    built = build(path)
    assert built.batches.images.tolist() == [0] and built.validate
    assert json.loads(run("evaluate", model, path, "--split", "test", "--json").out)["images_evaluated"] == 1


@each_task
def test_evaluate_scores_only_a_named_split_and_predict_takes_all(task, model, run, table, tmp_path):
    path = table("mixed.csv", *MIXED)
    run("evaluate", model, path).refused("its splits are restval, test, train, validation", "--split")
    assert json.loads(run("evaluate", model, path, "--split", "test", "--json").out)["images_evaluated"] == 2
    assert json.loads(run("predict", model, path, "--out", tmp_path / "out.csv", "--json").out)["rows"] == 5


@each_task
def test_an_evaluated_example_is_not_trained_on_but_its_image_may_be(task, build, table):
    rows = [(0, "a star", "train"), (0, "a circle", "train"), (1, "a star", "train"), (2, "a star", "train")]
    path = table("train.csv", *rows, (2, "A  star.", "test"))
    validation = [f"--data.validation_{FILES[task]}", table("val.csv", (0, "A star?", "val"))]
    assert [(int(each.image), each.text) for each in build(path, *validation).batches.items] == [
        (0, "a circle"),
        (1, "a star"),
    ]
    assert len(build(path, *validation, "--data.allow_overlap", "true").batches) == 4
    with pytest.raises(InputError, match="no example is left to train on"):
        build(same := table("same.csv", *rows), validation[0], same)


@each_task
def test_a_file_to_validate_on_is_not_dropped_for_a_hold_out(task, build, table):
    validation = [f"--data.validation_{FILES[task]}", table("val.csv", MIXED[2])]
    with pytest.raises(InputError, match=r"val\.csv: .* or data\.hold_out, not both"):
        build(table("train.csv", *MIXED[:2]), *validation, "--data.hold_out", 0.5)


@pytest.mark.parametrize("task", ["grounding"])
def test_reading_the_candidates_is_not_taken_for_a_hang(task, build, table, monkeypatch):
    monkeypatch.setattr("finetune.batches._READ_TOGETHER", 1)
    monkeypatch.setattr("finetune.batches.note_progress", lambda: signs.append(True))
    signs = []
    build(table("mixed.csv", *MIXED))
    assert len(signs) == 3


@pytest.mark.parametrize("task", ["grounding"])
def test_a_box_that_is_evaluated_on_is_not_trained_on_under_another_phrase(task, build, table):
    rows = [(0, "a star", "train"), (0, "a circle", "train"), (0, "the red one", "val")]
    assert build(table("mixed.csv", *rows)).batches.texts == ["a circle"]


@each_task
def test_a_split_column_goes_by_other_names_too_but_not_in_an_older_run(task, build, table):
    path = table("mixed.csv", (0, "a", "train"), (1, "a", "testA"))
    path.write_text(path.read_text().replace("split", "subset"))
    assert [len(build(path, version=version).batches) for version in (2, 1)] == [1, 2]


@pytest.mark.parametrize(("task", "images"), [("vqa", [0, 1, 2, 3, 4]), ("grounding", [0])])
def test_a_run_of_the_first_release_keeps_its_examples(task, images, build, table):
    path = table("mixed.csv", *MIXED)
    validation = [f"--data.validation_{FILES[task]}", table("val.csv", MIXED[0])]
    assert build(path, *validation, version=1).batches.images.tolist() == images
    assert not build(path, version=1).validate


@each_task
def test_evaluate_gives_chance_an_interval_and_the_images_seen(task, build, run, table):
    model = build(table("train.csv", *((image, "a", "train") for image in range(3)))).module
    path = table(
        "test.csv", *((image, "a star " * 30 * (image == 9) + "a", "test") for image in range(1, 11))
    )
    done = run("evaluate", model, path, "--json")
    figures, name = json.loads(done.out), FIGURES[task]
    low, high = figures[f"{name}_interval"]
    assert 0 <= low <= figures[name] <= high <= 100 and high - low > 25
    assert figures[f"{name}_chance"] == {"vqa": 100, "vcr": 25}.get(task, pytest.approx(30, abs=20))
    assert (figures["images_evaluated"], figures["images_seen_in_training"]) == (10, 2)
    assert figures["cut_texts"] == (4 if task == "vcr" else 1) and " cut at " in done.err
    assert "95% interval" in run("evaluate", model, path).out


@each_task
def test_a_tie_is_never_a_hit(task, model, run, table, build):
    for weight in model.parameters():
        weight.data.zero_()
    path = table("test.csv", *((image, "a", "test") for image in range(5)))
    assert json.loads(run("evaluate", model, path, "--json").out)[FIGURES[task]] == 0

    built = build(path)
    for name, weight in built.module.named_parameters():
        if "scorer" in name or name == "answer_decoder.bias" or name == "answer_decoder.gain":
            weight.data.zero_()
    terms = built.losses(built.module, built.batches[torch.arange(5).numpy()])
    assert [term.correct for term in terms.values()] == [0]


@each_task
def test_results_are_in_fp32_unless_bf16_is_asked_for(task, model, run, table, tmp_path):
    def written(*flags):
        run("predict", model, table("test.csv", (3, "a star", "test")), "--out", tmp_path / "out.csv", *flags)
        return list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))

    assert written() == written("--precision", "fp32") != written("--precision", "bf16")


@each_task
def test_a_single_text_that_is_cut_is_told_of(task, model, shards, monkeypatch):
    monkeypatch.setattr("pretrain.model.stored.log.warning", (heard := []).append)
    method, *further = {"vqa": ["answer"], "grounding": ["locate"], "vcr": ["choose", ["a", "the"]]}[task]
    for text, warnings in [("a star", 0), ("a star " * 30, 1)]:
        getattr(model, method)(shards.regions(0), text, *further)
        assert len(heard) == warnings
