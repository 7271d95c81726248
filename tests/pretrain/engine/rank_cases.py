"""Run under `deepspeed`: many short trainings in one launch, which takes far longer than they do."""

import json
import os
import sys
from pathlib import Path

from pretrain.engine import zero
from pretrain.engine.launcher import joined_ranks
from pretrain.engine.loop import train
from pretrain.engine.quiet_deepspeed import deepspeed
from pretrain.errors import CommandError
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PretrainingRecipe
from pretrain.task import open_run, pretraining_task


def poison(task, passes):
    """Make the loss NaN in these forward passes, on the last rank only."""
    healthy, count = task.losses, iter(range(1, 10**6))

    def losses(model, batch):
        terms = healthy(model, batch)
        if next(count) in passes and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            terms["matching"] = terms["matching"]._replace(loss=terms["matching"].loss * float("nan"))
        return terms

    task.losses = losses


if __name__ == "__main__":
    # torch can emulate fp16 on any CPU, which is enough to test loss scaling.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # So that the micro model, like a real one, takes several buckets and has ZeRO-3 release its weights.
    zero._BUCKET_ELEMENTS = 3000
    usual_config = zero.deepspeed_config

    def config_that_keeps_nothing(*arguments):
        config = usual_config(*arguments)
        config["zero_optimization"] |= {
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        }
        return config

    zero.deepspeed_config = config_that_keeps_nothing
    with joined_ranks() as ranks:
        for case in json.loads(Path(sys.argv[-1]).read_text()):
            recipe = read_recipe(PretrainingRecipe, "pretrain.recipes", "case", "", case["flags"])
            run = open_run(recipe)
            task = pretraining_task(recipe, run)
            poison(task, case["nan_passes"])
            try:
                train(task, run, ranks)
            except CommandError as error:
                (run.folder / f"error-{ranks.rank}.txt").write_text(str(error))
            ranks.gather(None)
