"""That the comparisons of `python -m benchmarks.learning` are fair, and say no more than they show."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.learning import answering, pretraining, tasks, vectors
from benchmarks.learning.pretraining import ORDINARY, SCENE_GRAPHS, TEXT_ONLY
from benchmarks.learning.runs import train_and_measure
from benchmarks.learning.sample import QUESTION_SETS, SPLITS, Folders, write_blind_shards
from benchmarks.learning.tables import effect, tasks_table, vectors_table
from finetune.vqa.spec import VQA
from pretrain.corpora.records import Record
from pretrain.objectives.masking import NO_TARGET, mask_text
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.shards.reader import Shards
from tests.support import make_shards, run_process, scene_captions, write_json


@pytest.fixture(scope="module")
def folders(tmp_path_factory, text_checkpoint):
    folders = Folders(tmp_path_factory.mktemp("sample"), tmp_path_factory.mktemp("out"))
    make_shards(folders.shards("train"), scene_captions(200))
    write_blind_shards(folders.shards("train", blind=True), folders.shards("train"))
    folders.words.symlink_to(text_checkpoint)
    return folders


def recipe_of(folders, variant):
    flags = [*pretraining.settings(folders, variant, seed=0), "--out=unused"]
    return read_recipe(PRETRAINING, flags)


@pytest.mark.slow
def test_ordinary_masking_hides_as_many_tokens(folders, tokenizer):
    shards = Shards([folders.shards("train")])
    graphs = shards.graphs_of(range(shards.caption_count))

    def masked(variant):
        recipe = recipe_of(folders, variant)
        tokens = tokenizer.encode([graph["text"] for graph in graphs], recipe.model.max_tokens)
        text = mask_text(graphs, tokens, np.arange(len(graphs)), 1, recipe.objectives, tokenizer)
        return text.objectives[text.objectives != NO_TARGET]

    ours, ordinary = masked(SCENE_GRAPHS), masked(ORDINARY)
    assert (len(set(ours)), len(set(ordinary))) == (4, 1)
    assert len(ordinary) == pytest.approx(len(ours), rel=0.05)


@pytest.mark.parametrize("paper", [False, True])
def test_the_text_only_model_takes_as_many_steps_of_as_many_true_captions(folders, paper):
    folders = replace(folders, paper=paper)

    def schedule(recipe):
        assert recipe.train.steps is None
        true_pairs = recipe.train.batch_size * (1 - paper * recipe.objectives.rate("matching"))
        epochs = [*recipe.optimizer.decay_epochs, recipe.train.epochs]
        return true_pairs, [epoch / recipe.train.batch_size for epoch in epochs]

    assert schedule(recipe_of(folders, TEXT_ONLY)) == schedule(recipe_of(folders, SCENE_GRAPHS))


def test_blind_shards_keep_the_captions_and_nothing_of_the_pictures(folders):
    seeing, blind = (Shards([folders.shards("train", blind=blind)]) for blind in (False, True))
    captions = range(seeing.caption_count)
    assert blind.graphs_of(captions) == seeing.graphs_of(captions)
    assert blind.extractor.feature_width == 1


@pytest.mark.parametrize("questions", QUESTION_SETS)
@pytest.mark.parametrize("model", answering.MODELS)
def test_the_answering_settings_are_a_recipe(questions, model):
    data = ["--data.shards=shards", "--data.questions=questions.csv", "--data.hold_out=0.1", "--out=unused"]
    recipe = read_recipe(VQA, [*answering.settings(questions, model), *data])
    assert recipe.architecture == (model if model in ("question-only", "butd", "mcan") else "ernie-vil")
    assert (recipe.train.batch_size, recipe.train.steps) == (64, None)
    decays = recipe.optimizer.decay_epochs
    assert decays == [] if model in ("question-only", "butd") else 0 < max(decays) < recipe.train.epochs


@pytest.mark.slow
def test_an_answering_model_and_the_prior_are_scored_on_each_splits_own_answers(tmp_path):
    folders = Folders(tmp_path, tmp_path / "out")
    colours = {"train": ["red", "red", "red", "blue"], "val": ["red"] * 4, "test": ["blue"] * 4}
    for number, split in enumerate(SPLITS):
        ids = range(100 * number, 100 * number + 64)
        make_shards(folders.shards(split), [[] for _ in ids], records=[Record(str(n)) for n in ids])
        asked = [{"question_id": n, "image_id": n, "question": "What colour?"} for n in ids]
        answers = [{"question_id": n, "answers": [{"answer": colours[split][n % 4]}]} for n in ids]
        write_json(folders.questions("cocoqa", split), {"questions": asked})
        write_json(folders.annotations("cocoqa", split), {"annotations": answers})

    trained = answering.finetune(folders, "cocoqa", "question-only", seed=0, steps=2)
    assert answering.answer_prior(folders, "cocoqa") == {"val": 100, "test": 0}
    assert sorted([trained["val"], trained["test"]]) == [0, 100]  # it gives one answer to the one question


@pytest.mark.parametrize("task", tasks.SPECS)
def test_the_settings_of_a_task_are_a_recipe_without_the_test_split(task, folders):
    flags = tasks.settings(folders, task, answering.SCRATCH, seed=0)
    assert read_recipe(tasks.SPECS[task], [*flags, "--out=unused"]).model.image_token == "pooled"
    assert not any(flag.endswith(("test", "test.jsonl.gz")) for flag in flags)


def test_the_table_of_tasks_leaves_empty_what_a_start_lacks():
    def run(before, after):
        recalls = {"image_retrieval": {"r1": after}, "text_retrieval": {"r1": after}}
        return {"test": recalls | ({"before": {"image_retrieval": {"r1": before}}} if before else {})}

    table = tasks_table({"retrieval": {answering.SCRATCH: [run(0, 0.2)], SCENE_GRAPHS: [run(0.1, 0.3)]}})
    assert table.splitlines()[2:4] == [
        "| Image retrieval R@1 | 20.0 |  | 30.0 | +10.0, noise unknown |  |",
        "| … before fine-tuning |  |  | 10.0 |  |  |",
    ]


def test_the_guide_s_runs_train_on_as_many_images_as_they_say(folders, monkeypatch):
    monkeypatch.setitem(vectors.GUIDE, "tiny-600", (60, vectors.GUIDE["tiny-600"][1]))
    recipe = read_recipe(PRETRAINING, [*vectors.settings(folders, "tiny-600", seed=0), "--out=unused"])
    assert recipe.data.excluded(Shards(recipe.data.shards)).tolist() == list(range(60, 200))


def test_the_linear_map_finds_a_linear_relation():
    generator = torch.Generator().manual_seed(0)
    images, mixing = (torch.randn(shape, generator=generator) for shape in [(500, 12), (12, 8)])
    texts = images @ mixing + 3
    ((of_images, of_texts),) = vectors.canonical_maps(images, texts, ridge=1e-6, powers=[1])
    seen, read = (images - images.mean(0)) @ of_images, (texts - texts.mean(0)) @ of_texts
    torch.testing.assert_close(seen, read, atol=1e-2, rtol=0)


def test_the_table_of_vectors_puts_the_encoder_first():
    recalls = {"image_retrieval": 0.83, "text_retrieval": 0.9}
    recalls |= {"encoder_image_retrieval": 0.8, "encoder_text_retrieval": 0.91}
    run = {"cost": {"cpu_seconds": 90}, "test": {name: {"r1": r1} for name, r1 in recalls.items()}}
    assert vectors_table({"ours": [run]}).splitlines()[2:] == [
        "| the encoder alone |  | 0 | 80.0 | 91.0 |  |  |",
        "| ours | 1 | 1.5 | 83.0 | 90.0 | +3.0, noise unknown | -1.0, noise unknown |",
    ]


@pytest.mark.slow
def test_a_measured_run_is_not_repeated(folders, tmp_path):
    flags = [*pretraining.settings(folders, TEXT_ONLY, seed=0), "--train.steps=2", "--model.text_width=8"]
    run = tmp_path / "run"
    first = train_and_measure("pretrain", flags, run, lambda model: {"exported": model.is_dir()})
    assert first["exported"]
    assert train_and_measure("pretrain", flags, run, lambda model: {"exported": "again"}) == first
    run.with_suffix(".json").unlink()
    assert first["cost"] and train_and_measure("pretrain", flags, run, lambda model: {})["cost"] is None


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([5, 6, 7], [1, 1, 1], "+5.0 ± 2.5"),
        ([2, 3, 4], [1, 1, 1], "+2.0 ± 2.5, within noise"),
        ([1, 1, 1], [5, 6, 7], "-5.0 ± 2.5, wrong sign"),
        ([5], [1], "+4.0, noise unknown"),
    ],
)
def test_an_effect_says_whether_it_stands(ours, theirs, expected):
    assert effect(ours, theirs) == expected


@pytest.mark.slow
def test_a_missing_sample_is_one_clear_error(tmp_path):
    flags = [f"--sample={tmp_path}", f"--out={tmp_path / 'out'}"]
    done = run_process(sys.executable, "-m", "benchmarks.learning", *flags, check=False)
    assert (done.status, "Traceback" in done.err) == (2, False)
    assert f"{tmp_path / 'images'}: not found" in done.err
