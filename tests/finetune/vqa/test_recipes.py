"""Every shipped recipe, scaled down, on real DeepSpeed ranks."""

import importlib.util
import json
import re
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file

from finetune import VqaModel
from finetune.vqa.spec import VQA
from pretrain.common.commandline import Parser
from pretrain.corpora.records import Record
from pretrain.recipes.reader import read_request, shipped_recipes
from pretrain.shards.reader import Shards
from tests.finetune.vqa import small
from tests.finetune.vqa.small import MCAN_FORMS, SIZES, model_flags, small_model, train_all
from tests.support import losses_of, metrics_of, run_on_ranks

pytestmark = pytest.mark.slow

UNREAD = ["--data.shards=s", "--data.questions=q", "--out=unused"]
RECIPES = {
    name: read_request(
        VQA, ["--recipe", name, *UNREAD, "--data.glove=g"], Parser("train")
    ).recipe.architecture
    for name in shipped_recipes("finetune.vqa.recipes")
}
HAS_SPACY = importlib.util.find_spec("en_core_web_sm")
LAST = "checkpoints/step-00000005"
EXACT = ["--model.dropout", 0, "--head_dropout", 0]
STOPPING = ["--data.hold_out", 0.3, "--train.validate_every", 2, "--train.keep_checkpoints", 1]


@pytest.fixture(scope="module")
def flags_of(data_flags, glove, pretrained):
    """The 60 questions make an epoch of 3 steps, which no rank count here divides evenly."""

    def flags(recipe, out, *more):
        architecture = RECIPES[recipe]
        model = model_flags(SIZES[architecture])
        if architecture == "ernie-vil":
            model = ["--init", pretrained / "model"]
        data = [*data_flags, "--data.glove", glove, "--data.min_answer_count", 1]
        train = ["--train.batch_size", 23, "--train.steps", 5, "--train.precision", "fp32"]
        return ["--recipe", recipe, *model, *data, *train, "--out", out, *more]

    return flags


@pytest.fixture(scope="module")
def runs(flags_of, data_flags, questions, glove, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("recipes"), []
    for recipe, stage in zip(RECIPES, cycle([1, 2, 3])):
        stage = ["--train.zero_stage", stage]
        cases += [flags_of(recipe, folder / recipe, *stage)]
        cases += [flags_of(recipe, folder / f"{recipe}-resumed", *stage, "--train.steps", n) for n in (2, 5)]
    for number, form in enumerate(MCAN_FORMS):
        cases += [flags_of("mcan-small", folder / f"form-{number}", *model_flags(form))]
    for stage in (2, 3):
        cases += [flags_of("lmh-attreg", folder / f"attreg-{stage}", *EXACT, "--train.zero_stage", stage)]
    for recipe, init in [
        ("lmh-attreg", "mcan-small"),
        ("updn-attreg", "ernie-vil-tiny"),
        ("updn-attreg", "updn"),
    ]:
        tuning = ["--init", folder / init / "model", "--data.glove", glove, "--optimizer.learning_rate", 1e-6]
        cases += [
            ["--recipe", recipe, *data_flags, *tuning, "--train.steps", 1, "--out", folder / f"from-{init}"]
        ]
    if HAS_SPACY:
        cases += [flags_of("updn-attreg", folder / "nouns", "--attreg.noun_tagger", "en_core_web_sm")]
    cases += [
        flags_of("mcan-small", folder / "schedule", *EXACT, "--train.steps", 34, "--train.zero_stage", 2)
    ]
    cases += [
        flags_of("butd", folder / "stopped", *STOPPING, "--train.steps", steps) for steps in (4, 200, 300)
    ]
    cases += [flags_of("updn", folder / "bf16", "--train.precision", "bf16", "--lmh.enabled", "true")]
    cases += [flags_of("updn", folder / "damaged", *_damaged_validation(folder), "--train.zero_stage", 3)]
    (folder / "excluded.txt").write_text("0\n1\n2\n3\n")
    branching = ["--branch_from", folder / "butd" / LAST, "--data.exclude", folder / "excluded.txt"]
    cases += [flags_of("butd", folder / "branch", *branching, "--train.steps", steps) for steps in (6, 7)]
    branching = ["--branch_from", folder / "mcan-small" / LAST, "--train.batch_size", 4, "--train.steps", 9]
    cases += [flags_of("mcan-small", folder / "resized", *branching)]
    train_all(2, cases, folder)
    return folder


def _damaged_validation(folder):
    """Two validation questions, of which the second rank's has a damaged image."""
    shards = small.named_shards(folder / "more", [Record("whole"), Record("broken")])
    [regions] = Shards([shards]).regions_of([1])
    [tar] = shards.glob("*.tar")
    tar.write_bytes(tar.read_bytes().replace(regions.features.tobytes(), bytes(regions.features.nbytes)))
    (folder / "val.csv").write_text("image,question,answer\nwhole,Why?,no\nbroken,Why?,no\n")
    return ["--data.shards", shards, "--data.validation_questions", folder / "val.csv"]


@pytest.fixture(scope="module")
def lone_runs(flags_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lone")
    accumulating = ["--train.steps", 34, "--train.micro_batch_size", 5]
    cases = [
        flags_of("mcan-small", folder / "schedule", *EXACT, *accumulating),
        flags_of("lmh-attreg", folder / "attreg", *EXACT),
    ]
    train_all(1, cases, folder)
    return folder


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_resumes_exports_and_predicts(
    runs, name, vil_finetune, named_shards, questions, tmp_path
):
    whole, resumed = runs / name, runs / f"{name}-resumed"
    assert losses_of(resumed) == losses_of(whole) and len(set(losses_of(whole))) == 5
    models = [VqaModel.from_pretrained(run / "model") for run in (whole, resumed)]
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)
    assert models[0].architecture == RECIPES[name]
    asked = ["--shards", named_shards, "--questions", questions[0], "--out", tmp_path / "results.json"]
    assert vil_finetune("predict", resumed / "model", *asked).status == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert [entry["question_id"] for entry in results] == list(range(60))


def test_the_six_forms_of_mcan_are_recipe_settings(runs):
    curves = [tuple(losses_of(runs / f"form-{number}")) for number in range(6)]
    # Without question layers there is nothing to arrange.
    assert curves[0] == curves[1] and len(set(curves)) == 5


def test_the_schedule_and_the_curve_are_the_same_for_any_ranks_and_accumulation(runs, lone_runs):
    two, one = (metrics_of(folder / "schedule") for folder in (runs, lone_runs))
    assert [step["learning_rate"] for step in two] == [step["learning_rate"] for step in one]
    rates = {(1 + (step["step"] - 1) * 23 // 60, step["learning_rate"]) for step in two}
    shares = [0.25, 0.5, 0.75, *[1] * 7, 0.2, 0.2, 0.04]
    assert [rate for _, rate in sorted(rates)] == pytest.approx([1e-4 * share for share in shares])
    assert losses_of(runs / "schedule") == pytest.approx(losses_of(lone_runs / "schedule"), abs=1e-4)


@pytest.mark.parametrize("stage", [2, 3])
def test_attreg_is_averaged_over_the_curated_questions_of_all_ranks(runs, lone_runs, stage):
    two, one = metrics_of(runs / f"attreg-{stage}"), metrics_of(lone_runs / "attreg")
    for key in ("attreg_loss", "answer_loss", "gradient_norm", "ignored_key_objects"):
        assert [step[key] for step in two] == pytest.approx([step[key] for step in one], rel=1e-4)


def test_ignored_key_objects_are_counted_per_epoch_across_a_resume(runs):
    steps = metrics_of(runs / "updn-attreg-resumed")
    first_epoch = sum(step["ignored_key_objects"] for step in steps[:3])
    assert [step.get("epoch_ignored_key_objects") for step in steps] == [None, None, first_epoch, None, None]
    assert min(step["ignored_key_objects"] for step in steps) > 0


@pytest.mark.skipif(not HAS_SPACY, reason="needs spaCy and its en_core_web_sm, which .ci/run installs")
def test_attreg_trains_on_spacys_nouns(runs):
    assert all(step["ignored_key_objects"] and step["attreg_loss"] for step in metrics_of(runs / "nouns"))


@pytest.mark.parametrize("init", ["mcan-small", "ernie-vil-tiny", "updn"])
def test_attreg_keeps_the_model_that_it_starts_from(runs, init):
    before, after = (VqaModel.from_pretrained(runs / name / "model") for name in (init, f"from-{init}"))
    assert (type(after), after.config, after.answers) == (type(before), before.config, before.answers)
    assert after.answer_dropout.p == before.answer_dropout.p
    assert (
        0
        < max((after.get_parameter(name) - old).abs().max() for name, old in before.named_parameters())
        < 1e-5
    )
    assert metrics_of(runs / f"from-{init}")[0]["attreg_loss"] > 0


def test_early_stopping_exports_the_best_model_and_stays_stopped(runs):
    steps = metrics_of(runs / "stopped")
    scores = {step["step"]: step["validation_accuracy"] for step in steps if "validation_accuracy" in step}
    best = max(scores, key=scores.get)
    assert steps[-1]["step"] == best + 3 * 2 < 200
    kept = sorted((runs / "stopped/checkpoints").glob("step-*"))
    assert [int(path.name[5:]) for path in kept] == [best, best + 6]
    exported, of_best, of_last = (load_file(p / "model.safetensors") for p in (runs / "stopped/model", *kept))
    assert all(exported[name].equal(of_best[name]) for name in exported)
    assert not exported["classifier.weight"].equal(of_last["classifier.weight"])


def test_a_validation_that_fails_on_one_rank_saves_the_steps_before_it(runs):
    for rank in (0, 1):
        assert re.search(
            "image broken is damaged.*step 3 is saved", (runs / f"damaged-error-{rank}").read_text()
        )
    assert len(metrics_of(runs / "damaged")) == 3 and (runs / "damaged/checkpoints/step-00000003").is_dir()


def test_a_branch_takes_other_data_but_no_batch_size_that_would_move_its_epochs(runs):
    before, after = (VqaModel.from_pretrained(runs / name / "model") for name in ("butd", "branch"))
    assert (after.answers, after.tokenizer.vocabulary) == (before.answers, before.tokenizer.vocabulary)
    assert metrics_of(runs / "branch")[-1]["step"] == 7
    assert "train.batch_size = 23, not 4" in (runs / "resized-error-0").read_text()
    assert {path.name.partition("-")[0] for path in runs.glob("*-error-*")} == {"damaged", "resized"}


def test_a_baseline_trains_in_bf16(runs):
    assert losses_of(runs / "bf16") == pytest.approx(losses_of(runs / "lmh"), rel=0.1)


def test_prediction_on_three_ranks_answers_each_question_once(
    vil_finetune, named_shards, questions, tmp_path
):
    model = small_model("mcan")
    model.answer_decoder.bias.data.zero_()
    model.save_pretrained(tmp_path / "model")
    # After one pass of 3 x 19, a single question is left for the three ranks.
    asked = json.loads(questions[0].read_text())["questions"][:58]
    (tmp_path / "q.json").write_text(json.dumps(asked))
    predict = [
        "predict",
        tmp_path / "model",
        "--shards",
        named_shards,
        "--questions",
        tmp_path / "q.json",
    ]
    run_on_ranks(3, "--module", "finetune", *predict, "--batch_size", 19, "--out", tmp_path / "three.json")
    vil_finetune(*predict, "--out", tmp_path / "one.json")
    three, one = (json.loads((tmp_path / name).read_text()) for name in ("three.json", "one.json"))
    assert three == one and len(one) == 58 and len({entry["answer"] for entry in one}) > 1


@pytest.mark.parametrize("name", ["butd", "mcan-small", "ernie-vil-tiny"])
def test_faithfulness_under_both_rankings(runs, name, vil_finetune, named_shards, questions, tmp_path):
    asked = [runs / name / "model", "--shards", named_shards, "--questions", questions[0]]
    vil_finetune("predict", *asked, "--out", tmp_path / "r.json")
    whole = json.loads(
        vil_finetune("score", tmp_path / "r.json", "--annotations", questions[1], "--json").out
    )
    asked += ["--annotations", questions[1]]
    table = json.loads(vil_finetune("faithfulness", *asked, "--keep", 10, 100, "--json").out)
    assert list(table) == ["all", "attention", "gradcam"] and table["all"] == whole["overall"]
    for ranking in ("attention", "gradcam"):
        assert table[ranking]["top_100"] == table[ranking]["bottom_100"] == table["all"]
    header, row = vil_finetune("faithfulness", *asked, "--ranking", "gradcam").out.splitlines()
    assert "bottom 20%" in header
    assert row.split()[:3] == ["gradcam", f"{table['all']:.2f}", f"{table['gradcam']['top_10']:.2f}"]
