import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from finetune import VqaModel
from finetune.batches import VqaBatch, pack_inputs
from finetune.losses import vqa_losses
from pretrain.shards.reader import Shards
from tests.support import make_shards, metrics_of, run_on_ranks, run_process, write_json, write_questions

COLOURS = ["red", "green", "blue", "yellow"]
QUESTION = "What colour is the object?"


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return write_questions(tmp_path_factory.mktemp("questions"), images=20)


@pytest.fixture(scope="module")
def flags(pretrained, shards, questions):
    data = ["--data.shards", shards, "--data.questions", questions[0], "--data.annotations", questions[1]]
    return ["--recipe", "ernie-vil-tiny", "--init", pretrained / "model", "--train.batch_size", 8, *data]


@pytest.fixture(scope="module")
def tuned(flags, questions, tmp_path_factory):
    """On two ZeRO-3 ranks, at a rate so small that the backbone must still be the pretrained one."""
    run = tmp_path_factory.mktemp("tuned")
    validation = ["--data.validation_questions", questions[0], "--data.validation_annotations", questions[1]]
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
    assert scores["overall"] == pytest.approx(
        100 * metrics_of(tuned)[-1]["validation_answer_accuracy"], abs=0.01
    )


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
    vil_finetune(*train, "--data.annotations", lacking).refused("lacking.json: lacks 59")
    vil_finetune(*train, "--data.min_answer_count", 99).refused("min_answer_count")
    vil_finetune("train", *flags, "--out", pretrained).refused("choose another --out")
    assert not (tmp_path / "run").exists() and not (tmp_path / "results.json").exists()


def test_the_loss_is_binary_cross_entropy_summed_over_answers():
    logits = torch.tensor([[0.0, 2.0], [1.0, -1.0]])
    batch = VqaBatch(None, None, torch.tensor([[0, 0], [0, 1]]), torch.tensor([1.0, 0.3]), {})
    loss, correct = vqa_losses(lambda *_: logits, batch)["answer"]
    p = logits.sigmoid().numpy()
    expected = -(np.log(p[0, 0]) + 0.3 * np.log(p[0, 1]) + 0.7 * np.log(1 - p[0, 1]) + np.log(1 - p[1]).sum())
    assert (loss.item(), correct.item()) == pytest.approx((expected, 0.3))


def test_from_photographs_to_an_answer(vil_pretrain, vil_finetune, recipe, tmp_path):
    images, shards, run = (tmp_path / name for name in ("images", "shards", "run"))
    images.mkdir()
    for colour in COLOURS:
        Image.new("RGB", (60, 40), colour).save(images / f"{colour}.png")
    asked = [{"question_id": colour, "image_id": f"{colour}.png", "question": QUESTION} for colour in COLOURS]
    answers = [{"question_id": colour, "answers": [{"answer": colour}]} for colour in COLOURS]
    questions = write_json(tmp_path / "q.json", {"questions": asked})
    annotations = write_json(tmp_path / "a.json", {"annotations": answers})
    (tmp_path / "list.txt").write_text("\n".join(["purple", *COLOURS]))

    assert (
        vil_pretrain(
            "shard", "--images", images, "--extractor", "grid", "--image_size", 64, "--out", shards
        ).status
        == 0
    )
    data = ["--data.shards", shards, "--data.questions", questions, "--data.annotations", annotations]
    settings = [
        "--train.steps",
        150,
        "--head_dropout",
        0,
        "--model.init_scale",
        "fan_in",
        "--optimizer.warmup_steps",
        30,
    ]
    run_process(
        "vil-finetune",
        "train",
        "--recipe",
        recipe,
        *data,
        *settings,
        "--data.answers",
        tmp_path / "list.txt",
        "--out",
        run,
    )

    for extra, expected in [([], 100), (["--shuffle_images"], 0)]:
        vil_finetune(
            "predict",
            run / "model",
            "--shards",
            shards,
            "--questions",
            questions,
            "--out",
            tmp_path / "r.json",
            *extra,
        )
        assert (
            json.loads(
                vil_finetune("score", tmp_path / "r.json", "--annotations", annotations, "--json").out
            )["overall"]
            == expected
        )

    # `ask` must see the photograph exactly as the shards hold it.
    shown = json.loads(vil_finetune("ask", run / "model", images / "blue.png", QUESTION, "--json").out)
    model = VqaModel.from_pretrained(run / "model")
    logits = model(*pack_inputs([QUESTION], [Shards([shards]).regions(0)], model.tokenizer, model.config))
    assert shown[0]["answer"] == "blue"
    assert [entry["probability"] for entry in shown] == pytest.approx(
        sorted(logits[0].softmax(0).tolist())[::-1], abs=1e-3
    )
    vil_finetune("ask", run / "model", questions, QUESTION).refused("q.json: not an image")
