"""Run under `deepspeed`: many short trainings in one launch, which takes far longer than they do."""

import io
import json
import logging
import math
import os
import sys
from pathlib import Path

import torch

from pretrain.common.errors import CommandError
from pretrain.engine.fit import train
from pretrain.engine.run.folder import Run
from pretrain.engine.zero.quiet_deepspeed import deepspeed
from pretrain.engine.zero.setup import joined_ranks
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.task import pretraining_task
from tests.pretrain.engine.zero import like_apex

# So that the micro model, like a real one, takes several buckets and has ZeRO-3 release its weights.
SMALL_BUFFERS = [
    "--deepspeed.zero_optimization.reduce_bucket_size=3e3",
    "--deepspeed.zero_optimization.allgather_bucket_size=6000",
    "--deepspeed.zero_optimization.stage3_param_persistence_threshold=0",
    "--deepspeed.zero_optimization.stage3_max_reuse_distance=0",
]


def poison(task, nan_passes, infinite_passes):
    """Spoil the loss in these forward passes, on the last rank only. An infinite one keeps its gradient."""
    healthy, count = task.losses, iter(range(1, 10**6))

    def losses(model, batch):
        terms, number = healthy(model, batch), next(count)
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            loss = terms["matching"].loss
            loss = loss * math.nan if number in nan_passes else loss
            loss = loss + math.inf if number in infinite_passes else loss
            terms["matching"] = terms["matching"]._replace(loss=loss)
        return terms

    task.losses = losses


def note_passes(task, events):
    usual = task.losses
    task.losses = lambda *arguments: events.append("P") or usual(*arguments)


def note_exchanges(events):
    """Of gradients, that is: counts and votes are a few numbers."""

    def all_reduce(tensor, *arguments, **options):
        events.extend("x" * (tensor.numel() > 100))
        return usual(tensor, *arguments, **options)

    usual, torch.distributed.all_reduce = torch.distributed.all_reduce, all_reduce


if __name__ == "__main__":
    # torch can emulate fp16 on any CPU, which is enough to test loss scaling.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    like_apex.install()
    torch.compiler.set_stance(force_backend="eager")
    note_exchanges(events := [])
    (log := logging.getLogger("pretrain.engine.metrics")).setLevel(logging.INFO)
    log.addHandler(heard := logging.StreamHandler())
    with joined_ranks() as ranks:
        for case in json.loads(Path(sys.argv[-1]).read_text()):
            flags = [*case["flags"], *SMALL_BUFFERS]
            recipe = read_recipe(PRETRAINING, flags)
            run = Run(recipe)
            task = pretraining_task(recipe, run)
            poison(task, case["nan_passes"], case["infinite_passes"])
            note_passes(task, events)
            events.clear()
            heard.setStream(told := io.StringIO())
            try:
                train(task, run, ranks)
            except CommandError as error:
                (run.folder / f"error-{ranks.rank}.txt").write_text(str(error))
            (run.folder / f"events-{ranks.rank}.txt").write_text("".join(events))
            with (run.folder / f"log-{ranks.rank}.txt").open("a") as file:
                file.write(told.getvalue())
            ranks.gather(None)
