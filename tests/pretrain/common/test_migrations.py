"""Each migration, on a run whose checkpoints are rewritten as an earlier release stored them."""

import pytest
import yaml

from pretrain.common import migrations
from pretrain.common.commandline import Parser
from pretrain.common.errors import InputError
from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe, read_request
from pretrain.recipes.schema import PRETRAINING
from tests.support import as_release_0_1


@pytest.fixture
def resumed(recipe, shards, copied_run):
    def resumed(*flags, recipe=recipe, out=copied_run):
        return Run(
            read_recipe(PRETRAINING, ["--recipe", recipe, "--data.shards", shards, "--out", out, *flags])
        )

    return resumed


def test_only_a_run_with_an_older_checkpoint_keeps_the_older_rules(resumed, copied_run, tmp_path):
    assert resumed().recipe.format_version == migrations.RECIPE_VERSION
    as_release_0_1(copied_run)
    assert resumed().settings["format_version"] == 1
    again = resumed(recipe=copied_run / "config.yaml", out=tmp_path / "new")
    branch = resumed("--branch_from", resumed().checkpoint, out=tmp_path / "branch")
    assert again.recipe.format_version == branch.recipe.format_version == migrations.RECIPE_VERSION


def test_a_newer_refusal_spares_only_such_a_run():
    with migrations.rules_of(1):
        assert migrations.is_legacy_run()
        migrations.refuse("no negatives")
    with pytest.raises(InputError, match="no negatives"):
        migrations.refuse("no negatives")


def test_a_run_without_a_task_or_with_a_renamed_or_missing_key_resumes(resumed, copied_run):
    def edit(recipe):
        del recipe["task"], recipe["model"]["feature_dropout"], recipe["train"]["max_failed_attempts"]
        recipe["train"]["max_barren_lives"] = 7

    as_release_0_1(copied_run, edit)
    assert resumed().progress.step == 6
    assert resumed(recipe=copied_run / "config.yaml").recipe.train.max_failed_attempts == 7
    with pytest.raises(InputError, match=r"unknown key --train\.max_barren_lives"):
        resumed("--train.max_barren_lives", 7)


@pytest.mark.parametrize(
    ("keys", "task"), [(["objectives"], "pretraining"), (["architecture"], "vqa"), ([], "detector")]
)
def test_the_task_of_a_recipe_that_names_none(keys, task):
    assert migrations.task_of(dict.fromkeys(keys)) == task


def test_a_changed_default_stays_as_the_run_had_it(resumed, copied_run, tmp_path, monkeypatch):
    monkeypatch.setitem(migrations.EARLIER_VALUES, "objectives.node_rate", 0.2)
    as_release_0_1(copied_run, lambda recipe: recipe["objectives"].pop("node_rate"))
    assert resumed().recipe.objectives.node_rate == 0.2
    assert (
        resumed("--branch_from", resumed().checkpoint, out=tmp_path / "b").recipe.objectives.node_rate == 0.2
    )
    assert resumed(out=tmp_path / "new").recipe.objectives.node_rate == 0.3
    with pytest.raises(InputError, match=r"node_rate = 0\.2, not 0\.3"):
        resumed("--objectives.node_rate", 0.3)


def test_an_in_domain_run_resumes_without_the_list_that_is_now_required(copied_run):
    as_release_0_1(copied_run)
    assert yaml.safe_load((copied_run / "config.yaml").read_text())["data"]["exclude"] == []
    flags = ["--recipe=base-in-domain", "--data.shards", "coco", "vg", f"--out={copied_run}"]
    assert read_request(PRETRAINING, flags, Parser("train")).recipe.data.exclude == []
