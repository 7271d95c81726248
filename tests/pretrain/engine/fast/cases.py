"""Run under a launcher: short trainings on the fast paths, some with a path broken on the last rank."""

import gc
import json
import logging
import math
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from pretrain.common.errors import CommandError
from pretrain.engine.fast import graphs
from pretrain.engine.fit import train
from pretrain.engine.run.folder import Run
from pretrain.engine.zero import step
from pretrain.engine.zero.flat_step import FlatStep
from pretrain.engine.zero.quiet_deepspeed import deepspeed
from pretrain.engine.zero.setup import joined_ranks
from pretrain.engine.zero.step import ZeroEngine
from pretrain.model import filler, triton_attention
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.task import pretraining_task
from tests.pretrain.engine.zero import like_apex


def record_on_a_cpu(work, pool=None):
    """Like a CUDA graph, it runs again on the very tensors that it was given."""
    work()
    return work, pool


def twice(flat_step, batch, add=FlatStep.add, **options):
    add(flat_step, batch, **options)
    flat_step._gradient *= 2


def wrong_kernel():
    usual = triton_attention.packed_attention
    return patch.object(
        triton_attention, "packed_attention", lambda queries, *rest: usual(2 * queries, *rest)
    )


def without_new_inputs(captured, batch):
    next(iter(captured._graphs.values())).replay()
    return True


def another_seed_in_backward():
    usual = triton_attention._backward

    def backward(*arguments):
        *others, seed, dropout = arguments
        return usual(*others, None if seed is None else seed + 1000, dropout)

    return patch.object(triton_attention, "_backward", backward)


def without_a_compiler(graph, inputs):
    raise OSError("no C compiler")


def scaling_an_output(graph, inputs):
    def run(*arguments):
        first, *others = graph(*arguments)
        return 1.1 * first, *others

    return run


FAULTS = {
    "backward_seed": another_seed_in_backward,
    "compiler": lambda: torch.compiler.set_stance(force_backend=without_a_compiler),
    "backend": lambda: torch.compiler.set_stance(force_backend=scaling_an_output),
    "padded_heads": lambda: patch(
        "pretrain.model.primitives.aligned_linear", side_effect=OSError("no kernel")
    ),
    "attention_kernel": wrong_kernel,
    "flat_parameters": lambda: patch.object(FlatStep, "add", twice),
    "filler": lambda: patch(
        "pretrain.objectives.batches.filled_labels",
        lambda labels, layout: filler.extended(labels, len(filler.real_targets(layout)), 1),
    ),
    "cuda_graph": lambda: patch.object(graphs.Graphs, "replay", without_new_inputs),
}


def poisoned(task, steps):
    """A NaN in the loss of these steps, counted from the start of this attempt."""
    taken, usual_step, usual_losses = [], ZeroEngine.step, task.losses

    def losses(model, batch):
        terms = usual_losses(model, batch)
        factor = math.nan if len(taken) in steps else 1
        return terms | {"matching": terms["matching"]._replace(loss=terms["matching"].loss * factor)}

    task.losses = losses
    return patch.object(ZeroEngine, "step", lambda *arguments: taken.append(1) or usual_step(*arguments))


def run_case(case, ranks):
    recipe = read_recipe(PRETRAINING, case["flags"])
    run = Run(recipe)
    task = pretraining_task(recipe, run)
    handler = logging.FileHandler(f"{run.folder}-{ranks.rank}.log", "w")
    with ExitStack() as patches:
        logging.getLogger("pretrain").addHandler(handler)
        patches.callback(logging.getLogger("pretrain").removeHandler, handler)
        if ranks.rank == ranks.count - 1:
            patches.enter_context(poisoned(task, case.get("nan_steps", ())))
            if "fault" in case:
                patches.enter_context(FAULTS[case["fault"]]())
        try:
            train(task, run, ranks)
        except CommandError as error:
            logging.getLogger("pretrain").error(error)


if __name__ == "__main__":
    if deepspeed.get_accelerator().device_name() == "cpu":
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        like_apex.install()
        graphs.record = record_on_a_cpu
        step.compiles_layers = lambda config, **_: config.compile != "never"
        torch.compiler.set_stance(force_backend="eager")
    logging.getLogger("pretrain").setLevel(logging.INFO)
    with joined_ranks() as ranks:
        for case in json.loads(Path(sys.argv[-1]).read_text()):
            run_case(case, ranks)
            gc.collect()  # a graph that died in the next case would free the cuBLAS workspace of that one's
            ranks.gather(None)
