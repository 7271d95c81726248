"""What the recipes that are meant for GPUs have in common."""

import pytest

from finetune.tasks import installed_tasks
from pretrain.common.commandline import Parser
from pretrain.recipes.reader import read_recipe, read_request
from pretrain.recipes.schema import PRETRAINING
from tests.support import as_release_0_1

FAMILIES = {
    "{}": [],
    "{}-in-domain": ["--data.shards=second", "--data.exclude=none", "--init=model"],
    "ernie-vil-{}": ["--data.questions=q.json", "--data.annotations=a.json"],
    "grounding-{}": ["--data.refs=refs.csv"],
    "retrieval-{}": [],
    "vcr-{}": ["--data.questions=q.jsonl"],
}


@pytest.mark.parametrize("size", ["base", "large"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_compiles_and_saves_by_time(family, size, tmp_path):
    tasks = PRETRAINING if family.startswith("{") else installed_tasks()
    flags = [f"--recipe={family.format(size)}", f"--out={tmp_path}", "--data.shards=shards"]
    train = read_request(tasks, [*flags, *FAMILIES[family]], Parser("train")).recipe.train
    assert train.compile == "gpu"
    assert (
        train.checkpoint_every * 0.013 > 600 and train.checkpoint_minutes == 30
    )  # at an H100's 13 ms a step


def test_a_run_that_began_uncompiled_resumes_so_unless_told_otherwise(copied_run):
    as_release_0_1(copied_run)
    flags = ["--recipe=base", f"--out={copied_run}", "--data.shards=shards"]
    assert read_recipe(PRETRAINING, flags).train.compile == "never"
    assert read_recipe(PRETRAINING, [*flags, "--train.compile=gpu"]).train.compile == "gpu"
