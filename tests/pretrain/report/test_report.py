import html
import json
import re
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from pretrain.corpora.records import Record
from pretrain.engine.run.results import record_evaluation
from pretrain.engine.run.status import write_status
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.report import examples
from pretrain.report.examples import choose_examples
from pretrain.report.runs import Phrase, write_phrases
from tests.pretrain.sharding.inputs import jpeg, write_files
from tests.support import make_shards, run_process

MARKUP = 'a red circle </p><script>document.title = "run"</script><img src=x> & {{ 1 + 1 }}'


@pytest.fixture
def report(vil_pretrain, tmp_path):
    def report(*arguments):
        done = vil_pretrain("report", *arguments, "--out", tmp_path / "report.html")
        assert (done.status, done.out) == (0, f"{tmp_path / 'report.html'}\n"), done.err
        return (tmp_path / "report.html").read_text()

    return report


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", page, flags=re.DOTALL)).split())


def write_run(folder, records, **settings):
    recipe = yaml.safe_dump({"format_version": 1, "train": {}, **settings})
    metrics = "".join(json.dumps({"step": step, **record}) + "\n" for step, record in enumerate(records, 1))
    return write_files(folder, {"config.yaml": recipe, "metrics.jsonl": metrics})


def test_a_finished_run_has_a_curve_for_each_objective_and_examples(report, pretrained, shards):
    page = report(pretrained)
    titles = re.findall(r"<figcaption><b>(.*?)</b>", page)
    assert all(titles.count(name) == 2 for name in ("object", "attribute", "token", "region"))
    assert titles[:2] == ["Total loss", "Matching accuracy"] and page.index("<svg") < page.index("<details")
    assert "Samples per second" in titles and "State finished Steps logged 6" in text_of(page)
    assert page.count('class="guesses') == 8 and shards.graph(0)["text"] in text_of(page)
    assert str(shards.folders[0].parent) not in page


def test_runs_that_are_under_way_show_what_they_have(report, pretrained, copied_run, tmp_path):
    shutil.rmtree(copied_run / "model")
    write_status(copied_run, "running", 6)
    with (copied_run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "loss": 1')
    fresh = write_files(tmp_path / "fresh", {"config.yaml": (pretrained / "config.yaml").read_text()})
    page = report(copied_run, fresh, "--examples", 2)
    assert "State running, or killed unknown Steps logged 6 0" in text_of(page)
    assert (
        page.count('class="guesses run-0') == 2 and "no guesses of fresh: it has saved no checkpoint" in page
    )
    assert "No step has been logged" in report(fresh, "--examples", 0)


@pytest.mark.parametrize(
    ("place", "cause"), [("/gone", "no such folder"), ("http://127.0.0.1:9/x", "remote")]
)
def test_curves_do_not_need_the_run_s_shards(report, copied_run, place, cause):
    settings = yaml.safe_load((copied_run / "config.yaml").read_text())
    settings["data"]["shards"] = [place]
    (copied_run / "config.yaml").write_text(yaml.safe_dump(settings))
    page = report(copied_run)
    assert "<polyline" in page and cause in page and "<article" not in page


def test_other_kinds_of_run_side_by_side(report, tmp_path):
    scored = [{"loss": 2, "answer_accuracy": 0.25}, {"loss": 1, "validation_accuracy": 43.7}]
    first = write_run(tmp_path / "a/vqa", scored, architecture="butd", head_dropout=0.5)
    second = write_run(tmp_path / "b/vqa", scored[:1], architecture="mcan", head_dropout=0.5)
    detector = write_run(tmp_path / "detector", [{"box_loss": 1, "validation_map": 0.125}])
    text = text_of(report(first, second, detector))
    assert "Latest validation accuracy 43.7% \N{EN DASH}" in text and "Latest validation mAP 12.5%" in text
    assert "differ a/vqa b/vqa architecture butd mcan Settings in common head_dropout 0.5" in text


def test_a_long_run_gives_no_larger_a_page(report, tmp_path):
    short, long = (
        report(write_run(tmp_path / str(steps), ({"loss": 1 + n % 7} for n in range(steps))))
        for steps in (6400, 51200)
    )
    assert len(long) < 1.05 * len(short) and "51,200" in long


def test_guesses_are_those_of_a_training_batch(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_DRAWS", 1)
    shards = make_shards(tmp_path, [["a small red circle to the left of a large blue star"]])
    model = PretrainingModel.from_pretrained(pretrained / "model")
    objectives = ObjectivesConfig(token_rate=0.5, region_rate=0.9)
    batch = PretrainingBatches(shards, model.tokenizer, model.config, objectives, seed=0)[np.arange(1)]
    predictions, spelling = model(batch.text, batch.regions), model.tokenizer.spelling

    shown = examples.guess(model, objectives, *choose_examples(shards, None, 1))
    assert "".join(text for text, _ in shown.seen).split() == list(map(spelling, batch.text.token_ids[1:-1]))
    assert [target.truth for target in shown.tokens] == list(map(spelling, batch.token_labels))
    assert [target.truth for target in shown.regions.values()] == [
        f"#{n}" for n in batch.region_classes[:, 0]
    ]
    for targets, logits in [
        (shown.tokens, predictions.tokens),
        (shown.regions.values(), predictions.regions),
    ]:
        shares = [list(target.guesses.values()) for target in targets]
        assert shares and np.allclose(shares, logits.softmax(1).topk(3).values.detach(), atol=1e-6)


def test_bad_input(vil_pretrain, pretrained, tmp_path):
    def refused(*arguments, out=tmp_path / "report.html", cause):
        vil_pretrain("report", *arguments, "--out", out).refused(cause)

    write_files(tmp_path, {"notes.html": "mine", "photos/x.jpg": jpeg(), "other/config.yaml": "a: 1"})
    refused(pretrained / "model", cause=f"did you mean {pretrained}?")
    refused(tmp_path / "other", cause="not the recipe of a run")
    refused(write_run(tmp_path / "later", [], format_version=99), cause="upgrade")
    refused(pretrained, out=tmp_path / "notes.html", cause="is not a report")
    refused(
        pretrained, "--shards", make_shards(tmp_path / "s", [["a"]], identity="b"), cause="shards that fit"
    )
    refused(pretrained, "--images", tmp_path / "photos", cause="holds none of the captioned photographs")
    refused(pretrained, "--examples", 201, cause="from 0 to 200")
    assert (tmp_path / "notes.html").read_text() == "mine" and not (tmp_path / "report.html").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")
def test_in_a_browser(report, copied_run, tmp_path):
    shards = make_shards(tmp_path / "shards", [[MARKUP]], records=[Record("<b>", "<b>.jpg")])
    write_files(tmp_path / "photos", {"<b>.jpg": jpeg((640, 480), "lime")})
    report(copied_run.rename(tmp_path / "<i>run"), "--shards", shards, "--images", tmp_path / "photos")
    shown = run_process(
        *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--enable-logging=stderr", "--window-size=1300,3200"),
        *("--dump-dom", f"--screenshot={tmp_path / 'page.png'}", (tmp_path / "report.html").as_uri()),
    )
    assert "CONSOLE" not in shown.err  # where a malformed path or a blocked request would be reported
    assert MARKUP in text_of(shown.out) and "<i>run" in text_of(shown.out) and "<b>.jpg" in text_of(shown.out)
    assert "<script" not in shown.out and "<i>" not in shown.out and shown.out.count("<img") == 1

    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB")).astype(int)
    is_photograph = np.abs(pixels - (0, 255, 0)).max(2) < 8
    is_curve = np.abs(pixels[250:430] - (0x2A, 0x6F, 0xDB)).max(2) < 30  # in the first screen
    assert 0.8 * 400 * 300 < is_photograph.sum() < 400 * 300 and is_curve.sum() > 300


def test_runs_that_differ_only_in_their_seed_get_a_mean_and_a_range(report, tmp_path):
    def run(name, seed, accuracy, steps=1, **settings):
        records = [{"loss": 1, "validation_accuracy": accuracy, "validation_r1": seed}] * steps
        return write_run(tmp_path / name, records, task="grounding", train={"seed": seed}, **settings)

    seeds = [run("a", 1, 70.0), run("b", 2, 71.0), run("c", 6, 75.0)]
    page = report(*seeds, run("other", 3, 10.0, head_dropout=0.5), run("ahead", 4, 20.0, steps=2))
    text = text_of(page)
    assert text.count("Mean (range)") == 1 and "Mean (range) of 3 seeds: a, b, c" in text
    assert "accuracy 70.0% 71.0% 75.0% 10.0% 20.0% 72.0% (70.0% to 75.0%)" in text
    assert "r1 1 2 6 3 4 3 (1 to 6)" in text and "<summary>Other validation figures" in page
    assert "Mean (range)" not in report(seeds[0], run("again", 1, 72.0))


def test_it_opens_with_the_latest_recall_beside_the_encoder_s(report, tmp_path):
    def record(recall):
        figures = {"image_retrieval_r1": recall, "encoder_image_retrieval_r1": 0.8, "matching_accuracy": 0.9}
        figures["image_retrieval_r1_chance"] = 0.005
        return {"loss": 1} | {f"validation_{name}": value for name, value in figures.items()}

    page = report(
        write_run(tmp_path / "run", [record(0.7), record(0.85)], task="pretraining"), "--examples", 0
    )
    opening = text_of(page[: page.index("<svg")])
    assert "right image for a caption 85.0% the encoder alone 80.0% chance 0.5%" in opening
    assert "another image's 90.0% chance 50.0% From the latest validation" in opening
    assert page.count('<g class="run-0 baseline">') == 1 and "<details open" not in page


def test_reranked_recall_has_its_baseline_and_says_that_images_were_seen(report, tmp_path):
    run = write_run(tmp_path / "run", [{"loss": 1}], task="pretraining")
    (run / "model").mkdir()
    (run / "model/model.safetensors").touch()
    recalls = {"image_retrieval": {"r1": 0.6}, "vectors_image_retrieval": {"r1": 0.5}}
    record_evaluation(run / "model", {"rerank": 4}, recalls | {"images_seen_at_least": 3})
    text = text_of(report(run, "--examples", 0))
    assert "60.0% by the vectors alone 50.0%" in text and "on images that it was trained on" in text


def test_totals_are_compared_only_under_equal_weights(report, tmp_path):
    def run(name, token, **settings):
        records = [{"loss": 2, "token_loss": 1, "validation_loss": 3}]
        return write_run(tmp_path / name, records, objectives={"weights": {"token": token}}, **settings)

    alike = [run("a", 1), run("b", 1.0, optimizer={"weight_decay": 0.1}, data={"weights": [1, 2]})]
    assert "Latest loss 2 2 Latest validation loss 3 3" in text_of(report(*alike, "--examples", 0))
    page = report(*alike, run("c", 4), "--examples", 0)
    assert re.findall(r"<figcaption><b>(.*?)</b>", page) == ["Total loss of a, b", "Total loss of c", "token"]
    assert "Latest loss" not in page and "validation loss" not in page and "totals are not compared" in page


def test_the_totals_of_two_forms_of_a_loss_are_not_compared(report, tmp_path):
    runs = [
        write_run(tmp_path / loss, [{"loss": 2}], task="vcr", loss=loss) for loss in ("sigmoid", "softmax")
    ]
    assert "totals are not compared" in report(*runs)


@pytest.mark.parametrize(
    ("task", "figure"), [("vqa", "accuracy"), ("grounding", "accuracy"), ("vcr", "q_ar")]
)
def test_an_accuracy_below_one_percent_is_charted_as_that(report, tmp_path, task, figure):
    page = report(write_run(tmp_path / "run", [{"loss": 1, f"validation_{figure}": 0.5}], task=task))
    assert '<span class="run-0 validation">0.5%' in page[: page.index("<details")] and "50.0%" not in page


def test_evaluations_are_shown_while_the_weights_are_the_same(report, vil_pretrain, copied_run, shards):
    shutil.rmtree(copied_run / "evaluations", ignore_errors=True)
    done = vil_pretrain(
        "evaluate", copied_run / "model", "--shards", shards, "--retrieval_images", 3, "--json"
    )
    figures, text = json.loads(done.out), text_of(report(copied_run, "--examples", 0))
    assert re.search(r"Evaluation with --shards shards\d+#\w{6} --retrieval_images 3", text)
    assert f"image_retrieval.r1 {figures['image_retrieval']['r1']:g} " in text
    assert f"a caption, among 3 {figures['image_retrieval']['r1']:.1%} chance " in text
    assert f"of a caption {figures['cloze_overall']['top1']:.1%} with shuffled images" in text
    shutil.copy(copied_run / "checkpoints/step-00000003/model.safetensors", copied_run / "model")
    assert "Evaluation with" not in report(copied_run, "--examples", 0)


def test_a_task_s_phrases_are_drawn_with_both_boxes(report, tmp_path):
    run = write_run(tmp_path / "run", [{"loss": 1}], task="grounding")
    boxes = (0, 10, 25, 20), (10, 0, 50, 40)
    write_phrases(run, [Phrase(name, (50, 40), MARKUP, *boxes) for name in ("a.jpg", "a.jpg", "gone.jpg")])
    page = report(run, "--images", write_files(tmp_path / "photos", {"a.jpg": jpeg()}))
    assert page.count('"box true" style="left:0.0%;top:25.0%;width:50.0%;height:25.0%"') == 2
    assert page.count('"box chosen" style="left:20.0%;top:0.0%;width:80.0%;height:100.0%"') == 2
    assert page.count("data:image/jpeg") == 1 and MARKUP in text_of(page) and "<script" not in page
