"""The fine-tuning tasks, and which of them a command on a stored model goes to."""

import os
import pkgutil
from itertools import pairwise
from pathlib import Path

from pretrain.common import plugins
from pretrain.common.commandline import Main, UsageError
from pretrain.common.errors import InputError
from pretrain.engine.spec import TaskSpec
from pretrain.model.metadata import read_metadata
from pretrain.recipes.schema import ModelRecipe, ShardsConfig

__all__ = ["ModelRecipe", "ShardsConfig", "TaskSpec"]  # for plug-ins

# The first is that of a recipe which names none.
TASKS = {
    "vqa": "finetune.vqa.spec:VQA",
    "grounding": "finetune.grounding.spec:GROUNDING",
    "retrieval": "finetune.retrieval.spec:RETRIEVAL",
    "vcr": "finetune.vcr.spec:VCR",
}


def installed_tasks() -> plugins.Table:
    return plugins.with_plugins("tasks", TASKS)


def command_for_model(command: str, arguments: list[str]) -> Main:
    """The `command` of the task whose model `arguments` name. Without a model it is VQA's, as for --help."""
    folder = _model_among(arguments)
    task = read_metadata(folder).kind if folder else next(iter(TASKS))
    if task == "pretraining":
        raise InputError(
            f"{folder}: is a pretraining model, and has no trained answer head or other task's head;"
            " fine-tune it with `vil-finetune train --init`, or score it with `vil-pretrain evaluate`"
        )
    commands = plugins.load("task", task, installed_tasks(), folder).commands
    if command not in commands:
        offered = ", ".join(commands) or "none"
        raise InputError(f"{folder}: is a {task} model, which has no `{command}` (its commands: {offered})")

    def main(program: str, arguments: list[str]) -> None:
        try:
            pkgutil.resolve_name(commands[command])(program, arguments)
        except UsageError as error:  # the flags may well be right for the model that the user meant
            raise UsageError(f"{folder} is a {task} model: {error}") if folder else error from None

    return main


def _model_among(arguments: list[str]) -> Path | None:
    """It may also follow flags, whose number of values only the task knows."""
    if arguments and not arguments[0].startswith("-"):
        return Path(arguments[0])
    for before, argument in pairwise(arguments):
        if before != "--weights" and os.path.isfile(f"{argument}/config.json"):  # noqa: PTH113
            return Path(argument)
    return None
