"""The vil-finetune command."""

import pkgutil
from collections.abc import Sequence
from functools import partial

from pretrain.common.commandline import Main, dispatch

COMMANDS = {
    "train": "fine-tune for the task that the recipe names, or resume",
    "evaluate": "score a fine-tuned model of any task",
    "predict": "write a model's predictions for a file of examples",
    "ask": "put one question or phrase about a photograph to a model",
    "score": "VQA: the official accuracy of a file of answers",
    "faithfulness": "VQA: the accuracy with only the most or least attended regions",
}
_EPILOG = "The flags of evaluate, predict and ask depend on the model's task: give MODEL before --help."


def _find(command: str, arguments: list[str]) -> Main:
    from finetune.tasks import command_for_model, installed_tasks

    if command == "train":
        from pretrain.commands.train import train

        return partial(train, installed_tasks(), "Fine-tune a model.")
    if command == "score":  # it takes no model
        return pkgutil.resolve_name("finetune.vqa.commands.score:main")
    return command_for_model(command, arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vil-finetune", COMMANDS, _find, arguments, _EPILOG)
