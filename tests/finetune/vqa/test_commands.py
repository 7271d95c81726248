import json
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file

from finetune.vqa.models import ARCHITECTURES
from pretrain.cli import main
from pretrain.shards.reader import Shards
from tests.finetune.small import write_csv
from tests.finetune.vqa.small import QUESTIONS, small_model
from tests.support import make_shards, metrics_of, run_on_ranks, run_process, write_json

COLOURS = ["red", "green", "blue", "yellow"]
QUESTION = "What colour is the object?"


@pytest.fixture(scope="module")
def flags(pretrained, shards, questions):
    data = ["--data.shards", shards, "--data.questions", questions[0], "--data.annotations", questions[1]]
    return ["--recipe", "ernie-vil-tiny", "--init", pretrained / "model", "--train.batch_size", 8, *data]


@pytest.fixture(scope="module")
def tuned(flags, questions, tmp_path_factory):
    """On two ZeRO-3 ranks, at a rate so small that the backbone must still be the pretrained one."""
    run = tmp_path_factory.mktemp("tuned")
    validation = ["--data.validation_questions", questions[0], "--data.validation_annotations", questions[1]]
    validation += ["--data.allow_overlap", "true"]
    settings = [
        "--train.epochs",
        2,
        "--train.zero_stage",
        3,
        "--optimizer.learning_rate",
        1e-6,
        "--train.precision",
        "fp32",
    ]
    run_on_ranks(2, "launch/finetune.sh", *flags, *validation, *settings, "--out", run)
    return run


@pytest.mark.slow
def test_fine_tuning_starts_from_the_pretrained_backbone(tuned, pretrained):
    before, after = (load_file(run / "model/model.safetensors") for run in (pretrained, tuned))
    names = [name for name in before if name.startswith("backbone.")]
    assert 0 < max((before[name] - after[name]).abs().max() for name in names) < 1e-4
    assert [record["step"] for record in metrics_of(tuned) if "validation_loss" in record] == [8, 15]


def test_predict_writes_what_the_run_validated(vil_finetune, tuned, shards, questions, tmp_path):
    results = []
    for batch_size in (1, 16):
        arguments = ["--shards", shards, "--questions", questions[0], "--out", tmp_path / "results.json"]
        assert vil_finetune("predict", tuned / "model", *arguments, "--batch_size", batch_size).status == 0
        results.append(json.loads((tmp_path / "results.json").read_text()))
    assert results[0] == results[1]
    assert [(entry["question_id"], list(entry)) for entry in results[0]] == [
        (n, ["question_id", "answer"]) for n in range(60)
    ]
    scores = json.loads(
        vil_finetune("score", tmp_path / "results.json", "--annotations", questions[1], "--json").out
    )
    assert scores["overall"] == max(step.get("validation_accuracy", 0) for step in metrics_of(tuned))


def test_bad_input(vil_finetune, tuned, pretrained, flags, shards, questions, tmp_path):
    def predict(model=tuned / "model", data=shards, asked=questions[0], out=tmp_path / "results.json"):
        return vil_finetune("predict", model, "--shards", data, "--questions", asked, "--out", out)

    other = make_shards(tmp_path / "other", [[]] * 20, identity="other")
    (tmp_path / "cut.json").write_text('{"questions": [')
    predict(model=pretrained / "model").refused("no trained answer head")
    predict(model=tuned).refused(f"did you mean {tuned / 'model'}")
    predict(data=other).refused("'random'", "'other'")
    predict(data=make_shards(tmp_path / "few", [[]] * 17)).refused("3 of its images", "17, 18, 19")
    predict(asked=tmp_path / "cut.json").refused("cut.json", "line 1")
    predict(out=questions[1]).refused("not a results file")
    truth = write_json(tmp_path / "truth.json", [{"question_id": 1, "image_id": 1, "answer": "red"}])
    predict(out=truth).refused("not a results file")
    vil_finetune("ask", tuned / "model", "photo.jpg", "Why?").refused("cannot be computed here")

    lacking = write_json(
        tmp_path / "lacking.json", {"annotations": [{"question_id": 0, "answers": [{"answer": 2}]}]}
    )
    train = ["train", *flags, "--out", tmp_path / "run"]
    vil_finetune(*(lacking if flag == questions[1] else flag for flag in train)).refused(
        "lacking.json: lacks 59"
    )
    vil_finetune(*train, "--data.min_answer_count", 99).refused("min_answer_count")
    vil_finetune("train", *flags, "--out", pretrained).refused("choose another --out")
    assert not (tmp_path / "run").exists() and not (tmp_path / "results.json").exists()


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Four plain colours as shards, and a table that asks for each."""
    folder = tmp_path_factory.mktemp("photographs")
    (folder / "images").mkdir()
    for colour in COLOURS:
        Image.new("RGB", (120, 80), colour).save(folder / "images" / f"{colour}.png")
    rows = [f"{colour}.png,{QUESTION},{colour}" for colour in COLOURS]
    (folder / "questions.csv").write_text("\n".join(["image,question,answer", *rows]))
    extractor = ["--extractor", "grid", "--image_size", "64"]
    assert main(["shard", f"--images={folder / 'images'}", *extractor, f"--out={folder / 'shards'}"]) == 0
    return folder


@pytest.mark.slow
def test_from_photographs_to_an_answer(vil_finetune, recipe, photographs, tmp_path):
    shards, table, run = photographs / "shards", photographs / "questions.csv", tmp_path / "run"
    (tmp_path / "list.txt").write_text("\n".join(["purple", *COLOURS]))
    data = ["--data.shards", shards, "--data.questions", table, "--data.answers", tmp_path / "list.txt"]
    model = ["--head_dropout", 0, "--model.init_scale", "fan_in"]
    steps = ["--train.steps", 150, "--optimizer.warmup_steps", 30]
    run_process("vil-finetune", "train", "--recipe", recipe, *data, *model, *steps, "--out", run)

    predict = ["predict", run / "model", "--shards", shards, "--questions", table]
    for control, expected in [([], 100), (["--shuffle_images"], 0)]:
        vil_finetune(*predict, "--out", tmp_path / "r.json", *control)
        scores = vil_finetune("score", tmp_path / "r.json", "--annotations", table, "--json")
        assert json.loads(scores.out)["overall"] == expected
    shown = vil_finetune("ask", run / "model", photographs / "images/blue.png", QUESTION)
    assert shown.out.split()[1] == "blue"
    vil_finetune("ask", run / "model", table, QUESTION).refused("questions.csv: not an image")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ask_sees_the_photograph_as_the_shards_hold_it(
    vil_finetune, architecture, tokenizer, photographs, tmp_path
):
    shards, photograph = Shards([photographs / "shards"]), photographs / "images/blue.png"
    model = small_model(architecture, tokenizer, extractor=shards.extractor)
    model.save_pretrained(tmp_path)
    [regions] = shards.regions_of([[record.id for record in shards.records()].index("blue")])
    output = model(*model.packer.pack([QUESTION], [regions]))

    ask = ["ask", tmp_path, photograph, QUESTION]
    shown = json.loads(vil_finetune(*ask, "--json").out)
    expected = output.logits[0].softmax(0).topk(5).values.tolist()
    assert [entry["probability"] for entry in shown] == pytest.approx(expected, abs=1e-3)

    drawn = vil_finetune(*ask, "--picture", tmp_path / "seen.png")
    if output.attention is None:
        drawn.refused("does not attend")
        return
    picture = Image.open(tmp_path / "seen.png")
    left, _, _, bottom = regions.boxes[output.attention[0].argmax()]
    assert picture.size == (120, 80) and picture.getpixel((int(left), int(bottom) - 2)) == (255, 0, 0)
    vil_finetune(*ask, "--picture", photograph).refused("would replace an input")


def test_evalais_file_is_whole_or_not_written(vil_finetune, photographs, tmp_path):
    shards = Shards([photographs / "shards"])
    small_model("updn", extractor=shards.extractor).save_pretrained(tmp_path / "model")
    (table := tmp_path / "q.csv").write_text("image,question\nred.png,Why?\ngone.png,Why?\n")
    predict = ["predict", tmp_path / "model", "--questions", table, "--out", tmp_path / "r.json"]
    for source in ("shards", "images"):
        vil_finetune(*predict, f"--{source}", photographs / source).refused("missing", "gone.png")
    images = shutil.copytree(photographs / "images", tmp_path / "images")
    (images / "gone.png").write_text("no image")
    vil_finetune(*predict, "--images", images).refused("gone.png")
    assert not (tmp_path / "r.json").exists()


@pytest.mark.parametrize("out", ["r.csv", "r.tsv", "r.json"])
@pytest.mark.parametrize("split", ["val", "all"])
def test_score_takes_what_predict_writes_and_agrees_with_evaluate(vil_finetune, shards, tmp_path, out, split):
    model = small_model("updn")
    model.answers = ["=red", "-2", "a, b", '"so"', "007", "+"]
    model.answer_decoder.bias.data.zero_()
    model.save_pretrained(tmp_path / "model")
    asked = [
        (n, f"{text}{'=' * (n % 2)}"[::-1] if n % 5 == 0 else text) for n in range(20) for text in QUESTIONS
    ]
    best = [next(iter(model.answer(shards.regions(image), text))) for image, text in asked]
    rows = [(*pair, "no" if n % 4 else best[n], "val" if n < 30 else "test") for n, pair in enumerate(asked)]
    table = write_csv(tmp_path / "q.csv", ["image", "question", "answer", "split"], *rows)

    run, chosen = [tmp_path / "model", "--shards", shards, "--questions", table], ["--split", split, "--json"]
    evaluated = json.loads(vil_finetune("evaluate", *run, *chosen).out)
    assert evaluated["overall"] == {"val": 26.67, "all": 25}[split]
    for flags in ([], chosen):
        assert vil_finetune("predict", *run, *flags, "--out", tmp_path / out).status == 0
        scored = json.loads(vil_finetune("score", tmp_path / out, "--annotations", table, *chosen).out)
        assert scored.items() <= evaluated.items()


def test_a_model_whose_image_token_shows_all_regions_has_no_faithfulness(
    vil_finetune, tokenizer, photographs, tmp_path
):
    extractor = Shards([photographs / "shards"]).extractor
    small_model("ernie-vil", tokenizer, extractor=extractor, image_token="pooled").save_pretrained(tmp_path)
    asked = ["--shards", photographs / "shards", "--questions", photographs / "questions.csv"]
    vil_finetune("faithfulness", tmp_path, *asked).refused("pooled whole image")


def test_faithfulness_with_every_region_kept_is_the_accuracy(vil_finetune, shards, tmp_path):
    (model := small_model("updn")).save_pretrained(tmp_path / "model")
    best = [next(iter(model.answer(shards.regions(image), QUESTION))) for image in range(4)]
    rows = [(image, QUESTION, best[image] if image else "unlisted") for image in range(4)]
    table = write_csv(tmp_path / "q.csv", ["image", "question", "answer"], *rows)
    asked = ["faithfulness", tmp_path / "model", "--shards", shards, "--questions", table, "--keep", 100]
    kept = {"top_100": 75, "bottom_100": 75}
    assert json.loads(vil_finetune(*asked, "--json").out) == {"all": 75, "attention": kept, "gradcam": kept}
    assert vil_finetune(*asked).out.splitlines()[2].split() == ["gradcam", *["75.00"] * 3]
