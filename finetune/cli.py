"""The vil-finetune command, which hands a stored model to its task."""

import os
import pkgutil
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from finetune.commands import GENERIC_COMMANDS
from finetune.tasks import TASKS, installed_tasks
from pretrain.commands.train import train
from pretrain.common import plugins
from pretrain.common.commandline import Main, UsageError, dispatch
from pretrain.common.errors import InputError
from pretrain.model.metadata import read_metadata

COMMANDS = {
    "train": "fine-tune for the task that the recipe names, or resume",
    "evaluate": "score a fine-tuned model of any task",
    "predict": "write a model's predictions for a file of examples",
    "ask": "put one question or phrase about an image to a model",
    "score": "VQA: the official accuracy of a file of answers",
    "faithfulness": "VQA: the accuracy with only the most or least attended regions",
}
_EPILOG = "The flags of evaluate, predict and ask depend on the model's task: give MODEL before --help."


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vil-finetune", COMMANDS, _find_command, arguments, _EPILOG)


def _find_command(command: str, arguments: list[str]) -> Main:
    if command == "train":
        return partial(train, installed_tasks(), "Fine-tune a model.")
    if command == "score":  # it takes no model
        return pkgutil.resolve_name("finetune.vqa.commands:score")
    return partial(_run_on_model, command)


def _run_on_model(command: str, program: str, arguments: list[str]) -> None:
    """Run `command` for the task of the model in `arguments`. Without one, as for --help, that is VQA."""
    folder = _model_among(arguments)
    task = read_metadata(folder).kind if folder else next(iter(TASKS))
    if task == "pretraining":
        raise InputError(
            f"{folder}: is a pretraining model, and has no trained answer head or other task's head;"
            " fine-tune it with `vil-finetune train --init`, or score it with `vil-pretrain evaluate`"
        )
    spec = plugins.load("task", task, installed_tasks(), folder)
    if command not in (offered := [*spec.flags, *spec.commands]):
        listed = ", ".join(offered) or "none"
        raise InputError(f"{folder}: is a {task} model, which has no `{command}` (its commands: {listed})")
    try:
        if command in spec.commands:
            pkgutil.resolve_name(spec.commands[command])(program, arguments)
        else:
            GENERIC_COMMANDS[command](spec, program, arguments)
    except UsageError as error:  # the flags may well be right for the model that the user meant
        raise UsageError(f"{folder} is a {task} model: {error}") if folder else error from None


def _model_among(arguments: list[str]) -> Path | None:
    """Find the model's folder. It may follow flags, whose number of values only the task knows."""
    if arguments and not arguments[0].startswith("-"):
        return Path(arguments[0])
    for before, argument in pairwise(arguments):
        if before != "--weights" and os.path.isfile(f"{argument}/config.json"):  # noqa: PTH113
            return Path(argument)
    return None
