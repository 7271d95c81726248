"""The part of a `train` command that is the same for every task."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pretrain.commandline import Parser, positive_int
from pretrain.engine.cluster.signals import end_with_launcher
from pretrain.engine.cluster.slurm import run_job
from pretrain.engine.config import RunRecipe
from pretrain.engine.run.lease import refuse_if_owned
from pretrain.engine.zero.apex import check_apex
from pretrain.errors import InputError

if TYPE_CHECKING:
    from pretrain.engine.run.folder import Run
    from pretrain.engine.task import Task

Builders = tuple[Callable[[Any], "Run"], Callable[[Any, "Run"], "Task"]]
"""From a recipe to its run, and from both to the task."""


def add_mode_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run",
        "--dry_run",
        action="store_true",
        help="Only check the files, and print the recipe, the batch arithmetic and the memory needed.",
    )
    parser.add_argument("--gpus", type=positive_int, metavar="N", help="For --dry-run: in all; by default 1.")
    parser.add_argument(
        "--nodes", type=positive_int, metavar="N", help="For --dry-run; by default 1 per 8 GPUs."
    )
    parser.add_argument(
        "--profile", action="store_true", help="Write a trace of three steps on rank 0 to RUN/trace.json.gz."
    )
    parser.add_argument(
        "--srun", action="store_true", help="Inside a Slurm job: start the ranks, and requeue."
    )


def run_command(
    program: str, package: str, recipe: RunRecipe, arguments: list[str], builders: Callable[[], Builders]
) -> None:
    """torch and DeepSpeed take seconds to import, so each waits until the input before it is known good."""
    parser, (tool, _, command) = Parser(program), program.rpartition(" ")
    add_mode_flags(parser)
    mode, _ = argparse.ArgumentParser.parse_known_args(parser, arguments)
    if (mode.gpus or mode.nodes) and not mode.dry_run:
        raise InputError(
            "--gpus and --nodes are for --dry-run; a real run has the ranks that its launcher starts"
        )
    if recipe.train.wandb_project and not importlib.util.find_spec("wandb"):
        raise InputError("train.wandb_project needs the wandb extra: pip install '.[wandb]' in the checkout")
    check_apex(recipe.train)
    end_with_launcher()
    refuse_if_owned(recipe.out)

    if mode.dry_run:
        from pretrain.engine.dry_run import dry_run

        if os.environ.get("RANK", "0") == "0":
            dry_run(recipe, *builders(), gpus=mode.gpus or mode.nodes or 1, nodes=mode.nodes)
    elif mode.srun:
        own = [argument for argument in arguments if argument != "--srun"]
        run_job(recipe, [sys.executable, "-u", "-m", package, command, *own])
    elif exit_status := _train(tool, recipe, builders, profile=mode.profile):
        sys.exit(exit_status)


def _train(program: str, recipe: RunRecipe, builders: Callable[[], Builders], *, profile: bool) -> int:
    from pretrain.engine.cluster.watchdog import watched

    with watched(program, recipe.train.timeout_seconds):
        open_run, build_task = builders()
        run = open_run(recipe)
        task = build_task(recipe, run)
        run.check_data(task.fingerprints)

        from pretrain.engine.fit import launch

        return launch(task, run, profile=profile)
