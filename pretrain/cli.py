"""The vil-pretrain command."""

from collections.abc import Sequence

from pretrain.commandline import dispatch

COMMANDS = {
    "scenes": "draw a corpus of shapes, with captions and questions",
    "shard": "turn photographs, features or older shards, and their captions, into shards",
    "inspect": "count what shards hold",
    "train": "pretrain a model, or resume",
    "train-detector": "train the bottom-up detector, or resume",
    "export": "copy the model out of any checkpoint",
    "evaluate": "measure losses, matching, the cloze test and retrieval on other shards",
    "report": "write one HTML page of runs: their curves, their speed and examples",
}


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vil-pretrain", "pretrain.commands", COMMANDS, arguments)
