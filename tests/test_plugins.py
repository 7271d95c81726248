"""examples/plugin, installed outside the checkout and used through the ordinary commands."""

import ast
import csv
import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

from benchmarks.support.jobs import Job
from finetune import VqaModel, extending, tasks
from pretrain import PretrainingModel
from pretrain.cli import main as vil_pretrain_main
from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.shards.reader import Shards
from tests.support import ROOT, losses_of, make_shards, metrics_of, run_process, shared

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/plugin"
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
OBJECTIVE = "--extra_objectives.feature_regression"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    run_process(
        sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source, cwd=folder
    )
    sys.path.append(str(folder / "site"))  # ranks inherit it
    yield str(folder / "site")
    sys.path.remove(str(folder / "site"))


@pytest.fixture
def uninstalled(site, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != site])


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


@pytest.fixture(scope="module")
def data(site, tmp_path_factory):
    """Twelve photographs of one colour each, in shards of the plug-in's extractor, and tables about them."""
    folder = tmp_path_factory.mktemp("colours")
    (folder / "photos").mkdir()
    photos = {f"{colour}-{number}.png": colour for colour in COLOURS for number in range(4)}
    for width, (name, colour) in enumerate(photos.items(), 90):
        Image.new("RGB", (width, 60), COLOURS[colour]).save(folder / "photos" / name)
    tables = {
        "captions": ("image caption", [(name, f"a {colour} square") for name, colour in photos.items()]),
        "questions": ("image question answer", [(name, "what colour ?", photos[name]) for name in photos]),
        "hypotheses": (
            "image hypothesis label",
            [(name, "a red square", "entailment" if "red" in name else "Contradiction") for name in photos],
        ),
    }
    for name, (header, rows) in tables.items():
        write_table(folder / f"{name}.csv", header, rows)
    inputs = [f"--images={folder}/photos", f"--captions={folder}/captions.csv", "--workers=1"]
    extractor = ["--extractor=thumbnails", "--extractor_setting", "cells=2", "size=3"]
    assert vil_pretrain_main(["shard", *inputs, *extractor, f"--out={folder}/shards"]) == 0
    return folder


def train(package, *flags, ranks=1):
    with Job(["train", *flags], ranks, package=package) as job:
        return job.finish().err()


@pytest.fixture(scope="module")
def pretraining(data, recipe):
    shards = ["--data.shards", data / "shards", "--objectives.region_rate", 0.4]
    return ["--recipe", recipe, *shards, f"{OBJECTIVE}.weight", 0.5, f"{OBJECTIVE}.beta", 0.1]


@pytest.fixture(scope="module")
def pretrained_run(data, pretraining):
    train("pretrain", *pretraining, "--out", data / "run")
    return data / "run"


@pytest.fixture(scope="module")
def fine_tuning(data, pretrained_run):
    tables = [f"--data.{key}={data}/hypotheses.csv" for key in ("table", "validation_table")]
    tables.append("--data.allow_overlap=true")
    start = ["--recipe=entailment-tiny", "--init", pretrained_run / "model", "--model.dropout=0"]
    rate = ["--optimizer.learning_rate=0.01", "--optimizer.warmup_steps=1", "--train.batch_size=12"]
    return [*start, "--data.shards", data / "shards", *tables, *rate, "--train.validate_every=10"]


@pytest.fixture(scope="module")
def entailment_run(data, fine_tuning):
    log = train("finetune", *fine_tuning, "--train.steps=30", "--out", data / "entailment")
    assert "took backbone; new: classifier" in log
    return data / "entailment"


@pytest.fixture(scope="module")
def vqa_run(data):
    model = ["--recipe=lmh", "--architecture=product", "--model.width=16", "--model.word_width=8"]
    inputs = ["--data.shards", data / "shards", "--data.questions", data / "questions.csv"]
    length = ["--train.steps=40", "--train.batch_size=12", "--optimizer.learning_rate=0.02"]
    flags = ["--data.min_answer_count=1", "--head_dropout=0", "--train.precision=fp32"]
    train("finetune", *model, *inputs, *length, *flags, "--out", data / "vqa")
    return data / "vqa"


def test_the_extractor_writes_shards_with_its_settings(data, vil_pretrain, tmp_path):
    shards = Shards([data / "shards"])
    assert (shards.extractor.name, shards.extractor.settings) == ("thumbnails", {"cells": 2, "size": 3})
    regions = shards.regions([record.id for record in shards.records()].index("red-0"))
    assert regions.boxes.tolist() == [[0, 0, 45, 30], [45, 0, 90, 30], [0, 30, 45, 60], [45, 30, 90, 60]]
    red = np.repeat([(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225], 9)
    assert regions.features == pytest.approx(np.tile(red, (4, 1)), abs=0.01)
    shard = ["shard", "--images", data / "photos", "--extractor=thumbnails", "--workers=1"]
    vil_pretrain(*shard, "--out", tmp_path / "a", "--extractor_setting", "cells=few").refused(
        "cells", "integer"
    )
    vil_pretrain(*shard, "--out", tmp_path / "b", "--extractor_setting", "rows=2").refused(
        "it has cells, size"
    )


def test_the_objective_is_weighed_logged_and_stored(pretrained_run):
    steps = [step for step in metrics_of(pretrained_run) if "feature_regression_loss" in step]
    assert len(steps) >= 4
    for step in steps:
        total = sum(value for key, value in step.items() if key.endswith("_loss"))
        assert step["loss"] == pytest.approx(total - 0.5 * step["feature_regression_loss"], rel=1e-5)
    model = PretrainingModel.from_pretrained(pretrained_run / "model")
    assert model.objective("feature_regression").settings.beta == 0.1
    assert 0 < model.match(Image.new("RGB", (80, 80), "red"), "a red square") < 1


def test_the_objectives_run_resumes_on_another_layout(pretraining, pretrained_run, tmp_path):
    train("pretrain", *pretraining, "--out", tmp_path, "--train.steps=2", "--train.micro_batch_size=3")
    train("pretrain", *pretraining, "--out", tmp_path, "--train.zero_stage=3", "--train.workers=1", ranks=2)
    assert losses_of(tmp_path) == pytest.approx(losses_of(pretrained_run), abs=2e-4)
    name = "feature_regression_objective.decoder.weight"
    ours, theirs = (load_file(run / "model/model.safetensors")[name] for run in (tmp_path, pretrained_run))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_an_objective_cannot_be_changed_dropped_or_added_on_a_resume(
    vil_pretrain, pretraining, pretrained_run, recipe, shards, copied_run
):
    resume = ["train", "--out", pretrained_run]
    vil_pretrain(*resume, *pretraining[:-1], 0.2).refused("feature_regression.beta = 0.1, not 0.2")
    vil_pretrain(*resume, *pretraining[:-4]).refused("feature_regression", "not None")
    plain = ["train", "--recipe", recipe, "--data.shards", shards, "--out", copied_run]
    vil_pretrain(*plain, f"{OBJECTIVE}.weight=1").refused("feature_regression.weight = None, not 1")
    vil_pretrain(*plain, f"{OBJECTIVE}.beta=1").refused("feature_regression.weight is required")


def test_init_starts_an_objectives_head_anew_where_the_earlier_model_lacks_it(
    site, vil_pretrain, recipe, shards, pretrained, tmp_path
):
    flags = ["--recipe", recipe, "--data.shards", shards, "--init", pretrained / "model", "--out", tmp_path]
    done = vil_pretrain("train", *flags, f"{OBJECTIVE}.weight=1", "--dry-run")
    assert re.search("took backbone, matching_decoder, .*; new: feature_regression_objective\n", done.err)


def test_the_task_learns_and_has_every_command(data, entailment_run, vil_finetune, tmp_path):
    assert yaml.safe_load((entailment_run / "config.yaml").read_text())["task"] == "entailment"
    model, inputs = (
        entailment_run / "model",
        ["--shards", data / "shards", "--table", data / "hypotheses.csv"],
    )
    # The hypothesis is always the same, so only the image can tell.
    figures = json.loads(vil_finetune("evaluate", model, *inputs, "--json").out)
    assert (figures["accuracy"], figures["accuracy_chance"], figures["images_seen_in_training"]) == (
        1,
        pytest.approx(1 / 3),
        12,
    )
    assert vil_finetune("evaluate", *inputs, model).out.split()[:2] == ["accuracy", "1.0"]
    assert vil_finetune("predict", model, *inputs, "--out", tmp_path / "labels.csv").status == 0
    assert (tmp_path / "labels.csv").read_text() == (data / "hypotheses.csv").read_text().replace(
        "Contr", "contr"
    )
    shares = json.loads(vil_finetune("ask", model, data / "photos/red-0.png", "a red square", "--json").out)
    assert max(shares, key=shares.get) == "entailment"
    vil_finetune("faithfulness", model, *inputs).refused("entailment", "no `faithfulness`", "evaluate")
    with pytest.raises(InputError, match="entailment model"):
        VqaModel.from_pretrained(model)


def test_the_tasks_run_resumes_on_another_layout(fine_tuning, entailment_run, tmp_path):
    shutil.copytree(entailment_run / "checkpoints", tmp_path / "run/checkpoints")
    shutil.copy(entailment_run / "config.yaml", tmp_path / "run")
    one = shutil.copytree(tmp_path / "run", tmp_path / "one")
    train("finetune", *fine_tuning, "--train.steps=32", "--out", one)
    train(
        "finetune",
        *fine_tuning,
        "--train.steps=32",
        "--out",
        tmp_path / "run",
        "--train.zero_stage=2",
        ranks=2,
    )
    assert [step["step"] for step in metrics_of(one)] == [31, 32]
    assert losses_of(tmp_path / "run") == pytest.approx(losses_of(one), rel=1e-3)


def test_the_task_reads_e_snli_ve(site, vil_finetune, text_checkpoint, recipe, tmp_path):
    table = shared("tasks/choices/esnlive_dev.csv")
    with table.open(newline="", encoding="utf-8") as file:
        names = sorted({row["Flickr30kID"].removesuffix(".jpg") for row in csv.DictReader(file)})
    shards = make_shards(tmp_path / "shards", [[]] * len(names), records=list(map(Record, names)))
    flags = ["--task=entailment", "--data.shards", shards, "--data.table", table, "--out", tmp_path / "run"]
    done = vil_finetune("train", "--recipe", recipe, *flags, "--model.max_tokens=36", "--dry-run")
    assert done.status == 0, done.err
    plan = yaml.safe_load(done.out)
    assert plan["run"]["samples_per_epoch"] == 1581


def test_the_vqa_model_learns_and_answers_through_the_extractor(data, vqa_run, vil_finetune):
    asked = ["--shards", data / "shards", "--questions", data / "questions.csv", "--json"]
    assert json.loads(vil_finetune("evaluate", vqa_run / "model", *asked).out)["overall"] == 100
    done = vil_finetune("ask", vqa_run / "model", data / "photos/blue-0.png", "what colour ?", "--json")
    assert json.loads(done.out)[0]["answer"] == "blue"


def test_the_example_of_the_first_release_works_unchanged(data, pretrained_run, tmp_path):
    archive = ["git", "archive", "--output", tmp_path / "old.tar", "54cc2fc:examples/plugin"]
    if not shutil.which("git") or run_process(*archive, check=False).status:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(tmp_path / "old.tar", tmp_path / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    run_process(
        sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", tmp_path / "source"
    )

    def finetune(*arguments):
        return run_process("vil-finetune", *arguments, PYTHONPATH=f"{tmp_path / 'site'}:{ROOT}").out

    table, shards = data / "hypotheses.csv", data / "shards"
    flags = [
        "--recipe=entailment-tiny",
        "--init",
        pretrained_run / "model",
        "--train.steps=2",
        "--data.shards",
        shards,
    ]
    finetune(
        "train", *flags, "--data.table", table, "--data.validation_table", table, "--out", tmp_path / "run"
    )
    figures = json.loads(
        finetune("evaluate", tmp_path / "run/model", "--shards", shards, "--table", table, "--json")
    )
    assert figures == {"accuracy": pytest.approx(metrics_of(tmp_path / "run")[-1]["validation_accuracy"])}


def test_the_report_shows_the_plug_ins_losses(pretrained_run, entailment_run, vil_pretrain, tmp_path):
    done = vil_pretrain(
        "report", pretrained_run, entailment_run, "--examples=1", "--out", tmp_path / "r.html"
    )
    assert done.status == 0, done.err
    charts = " ".join(
        re.findall(r"<figcaption.*?</figcaption>", (tmp_path / "r.html").read_text(), re.DOTALL)
    )
    assert re.search("feature.regression", charts, re.IGNORECASE) and "entailment" in charts.lower()


def test_what_names_a_missing_plug_in_says_so(
    data, pretrained_run, entailment_run, vqa_run, uninstalled, vil_pretrain, vil_finetune, tmp_path
):
    missing, shards = "nor from an installed plug-in", ["--shards", data / "shards"]
    vil_finetune("evaluate", entailment_run / "model", *shards).refused("task 'entailment'", missing)
    vil_finetune("train", "--recipe", entailment_run / "config.yaml").refused("task 'entailment'", missing)
    vil_finetune("ask", vqa_run / "model", "a.png", "Why?").refused("VQA model 'product'", missing)
    vil_pretrain("evaluate", pretrained_run / "model", *shards).refused("'feature_regression'", missing)
    like = ["--like", vqa_run / "model", "--images", data / "photos", "--out", tmp_path]
    vil_pretrain("shard", *like).refused("extractor 'thumbnails'", missing)


def test_the_example_uses_the_public_names_and_the_manual_lists_them():
    public = {*extending.__all__, *tasks.__all__}
    used = set()
    for node in (node for path in EXAMPLE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("finetune", "pretrain", "sgparse")):
            assert node.module in ("finetune", "finetune.tasks")
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "vil":
            used.add(node.attr)
    assert used <= {"extending", *public}
    listed = (ROOT / "docs/extending.md").read_text().partition("## Public names")[2]
    assert public <= set(re.findall(r"`(\w+)", listed))
