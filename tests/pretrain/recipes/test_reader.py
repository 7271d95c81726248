from pathlib import Path

import pytest

from finetune.tasks import TASKS
from finetune.vqa.spec import VQA
from pretrain.common.errors import InputError
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING


def read(recipe, *flags):
    arguments = ["--recipe", str(recipe), "--out", "run", "--data.shards", "a", "007", *flags]
    return read_recipe(PRETRAINING, arguments)


def test_flags_override_the_file_which_overrides_the_defaults():
    recipe = read("tiny", "--optimizer.learning_rate", "3e-4", "--train.zero_stage=2")
    assert (recipe.optimizer.learning_rate, recipe.train.zero_stage) == (3e-4, 2)
    assert (recipe.train.batch_size, recipe.objectives.node_rate) == (64, 0.3)
    assert recipe.data.shards == [Path.cwd() / "a", Path.cwd() / "007"]


def test_a_branch_of_a_branch_does_not_skip_again(tmp_path):
    (recipe := tmp_path / "config.yaml").write_text("train: {steps: 1}\nbranch_from: a\nskip_steps: 200")
    assert (read(recipe).skip_steps, read(recipe, "--branch_from", "b").skip_steps) == (200, 0)


def test_further_deepspeed_keys_come_from_the_file_and_from_flags(tmp_path):
    text = "train: {steps: 1}\ndeepspeed: {zero_optimization: {overlap_comm: false, reduce_bucket_size: 5e7}}"
    (tmp_path / "mine.yaml").write_text(text)
    flags = ["--deepspeed.zero_optimization.overlap_comm", "true", "--deepspeed.steps_per_print=9"]
    assert read(tmp_path / "mine.yaml", *flags).deepspeed == {
        "zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 50_000_000},
        "steps_per_print": 9,
    }


def test_a_repeated_list_flag_adds_to_its_values():
    data = read("base", "--data.exclude=x", "--data.shards", "b", "--data.exclude", "y", "z").data
    assert [path.name for path in data.exclude] == ["x", "y", "z"]
    assert [path.name for path in data.shards] == ["a", "007", "b"]


def test_a_misplaced_url_is_not_echoed():
    with pytest.raises(InputError, match="nrecognized") as refusal:
        read("base", "--train.seed", "1", "https://me:secret@127.0.0.1/shards")
    assert "secret" not in str(refusal.value)


def test_epochs_on_the_command_line_replace_the_recipes_steps():
    assert read("base", "--train.epochs", "2").train.steps is None
    assert read("base", "--train.epochs", "2", "--train.steps", "9").train.steps == 9


@pytest.mark.parametrize("size", ["base", "large", "small", "tiny"])
def test_each_size_has_a_vqa_recipe_of_the_same_architecture(size):
    flags = ["--out=o", "--data.shards=s", "--data.questions=q", "--data.annotations=a"]
    vqa = read_recipe(VQA, [f"--recipe=ernie-vil-{size}", *flags])
    assert vqa.model == read(size).model


def test_a_runs_saved_recipe_can_be_used_again(pretrained):
    assert read(pretrained / "config.yaml").train.checkpoint_every == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train.step", "3"], "unknown key --train.step; did you mean --train.steps"),
        (["--train.steps", "many"], "train.steps: .*integer"),
        (["--train.zero_stage", "4"], "train.zero_stage"),
        (["--optimizer.learning_rate", "inf"], "optimizer.learning_rate"),
        (["--model.text_heads", "5"], "not a multiple of text_heads"),
        (["--skip_steps", "3"], "skip_steps needs branch_from"),
        (["--train.offload_optimizer=true", "--train.zero_stage=0"], "offload_optimizer needs a zero_stage"),
        (
            ["--deepspeed.zero_optimization.stage", "2"],
            "zero_optimization.stage: .* train.zero_stage decides",
        ),
        (["--deepspeed.optimizer", "{type: Lamb}"], "deepspeed.optimizer.type: .* optimizer.name decides"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(InputError, match=message):
        read("tiny", *flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {stepz: 3}", "unknown recipe key train.stepz; did you mean train.steps"),
        ("train: {steps: 3}\ntrain: {seed: 1}", "line 2: .*train.* twice"),
        ("train:\n  steps: [3\n", "line 3"),
        ("extends: huge", "extends huge: neither a file nor one of base"),
        ("extends: mine.yaml", "in a circle"),
        ("model: {}", "length of the run"),
        ("format_version: 3\nnovelty: 1", "format version 3 is newer"),
        ("train: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("train: &loop {again: *loop}", "unknown recipe key train.again"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=f"mine.yaml: .*{message}"):
        read(tmp_path / "mine.yaml")


def test_numbers_are_read_in_base_ten_or_not_at_all(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("train: {steps: 0100}\ndeepspeed: {steps_per_print: 010}")
    assert (read(path).train.steps, read(path).deepspeed) == (100, {"steps_per_print": 10})
    path.write_text("train: {steps: 1, time_limit_minutes: 4:00:00}")
    with pytest.raises(InputError, match=r"train\.time_limit_minutes: .*valid number"):
        read(path)


def test_a_repeated_flag_of_one_value_is_warned_of(vil_pretrain, recipe, tmp_path):
    flags = ["--recipe", recipe, "--train.seed", 1, "--train.seed=2", "--train.steps=3", "--train.steps", 3]
    [warning, _] = vil_pretrain("train", *flags).err.splitlines()
    assert warning == "warning: --train.seed takes one value but is given again: using 2, and ignoring 1"
    done = vil_pretrain("shard", "--out", tmp_path / "a", "--out", tmp_path / "b")
    assert f"using {tmp_path / 'b'}, and ignoring {tmp_path / 'a'}" in done.err


def test_a_recipe_of_another_task_is_refused_by_name(vil_pretrain, vil_finetune, tmp_path):
    (path := tmp_path / "mine.yaml").write_text("task: captioning")
    vil_pretrain("train", "--recipe", path).refused("for the task captioning", "trains pretraining")
    vil_finetune("train", "--recipe", path).refused("mine.yaml", "'captioning'", "plug-in")


def test_a_recipe_extends_a_shipped_one_or_a_file_beside_it(tmp_path):
    (tmp_path / "lab.yaml").write_text("extends: tiny\ntrain: {epochs: 2, seed: 5}")
    (tmp_path / "mine.yaml").write_text("extends: lab.yaml\nmodel: {extends: small, dropout: 0.3}")
    recipe = read(tmp_path / "mine.yaml")
    assert (recipe.train.steps, recipe.train.epochs, recipe.train.seed) == (None, 2, 5)
    assert recipe.optimizer == read("tiny").optimizer
    assert recipe.model == read("small", "--model.dropout", "0.3").model


def test_an_extended_recipe_brings_its_task_but_a_section_does_not(tmp_path):
    flags = ["--out=o", "--data.shards=s", "--train.steps=1", f"--recipe={tmp_path / 'mine.yaml'}"]
    (tmp_path / "mine.yaml").write_text("extends: retrieval-tiny\nmodel: {extends: small}")
    recipe = read_recipe(TASKS, flags)
    assert (recipe.task, recipe.model.text_width) == ("retrieval", 384)


@pytest.mark.parametrize("name", ["base-in-domain", "large-in-domain"])
def test_the_in_domain_recipes_require_an_exclusion_list(name):
    with pytest.raises(InputError, match=r"requires --data\.exclude; give `none`"):
        read(name, "--init", "null")
    assert read(name, "--init", "null", "--data.exclude", "none").data.exclude == []
    assert read(name, "--init", "null", "--data.exclude", "test.json").data.exclude[0].name == "test.json"


def test_a_typed_flag_that_the_start_model_contradicts_is_refused(pretrained):
    init = ["--init", str(pretrained / "model")]
    width = read("tiny", *init, "--model.dropout", "0.3").model.text_width
    assert read("tiny", *init, f"--model.text_width={width}").model.text_width == width != 64
    with pytest.raises(InputError, match=rf"--model\.text_width 64: .* has {width}"):
        read("tiny", *init, "--model.text_width", "64")
