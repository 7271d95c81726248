"""The vil-finetune command."""

from collections.abc import Sequence

from pretrain.commandline import dispatch

COMMANDS = {
    "train": "train or fine-tune a VQA model, or resume",
    "predict": "answer a file of questions, in EvalAI's format",
    "score": "the official VQA accuracy of such answers",
    "faithfulness": "the accuracy with only the most or least attended regions",
    "ask": "answer a question about a photograph",
}


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vil-finetune", "finetune.commands", COMMANDS, arguments)
