"""The vil-pretrain command."""

import pkgutil
from collections.abc import Sequence

from pretrain.common.commandline import Main, dispatch

COMMANDS = {
    "scenes": "draw a corpus of shapes, with captions and questions",
    "shard": "turn images, features or older shards, and their captions, into shards",
    "inspect": "count what shards hold",
    "train": "pretrain a model, or resume",
    "train-detector": "train the bottom-up detector, or resume",
    "import": "turn ERNIE-ViL's released weights, or VOLTA's ViLBERT, into a model",
    "export": "copy the model out of any checkpoint",
    "evaluate": "measure losses, matching, the cloze test and retrieval on other shards",
    "match": "score a table of images and captions",
    "index": "write a vector for each image, for search and classify",
    "search": "rank images for a sentence, or by their likeness to an image",
    "classify": "give each image one of your labels",
    "embed": "write the fused vector of each pair of an image and a caption",
    "report": "write one HTML page of runs: their curves, their speed and examples",
}
_FUNCTIONS = {
    "train-detector": "train:train_detector",
    "import": "models:import_",
    "export": "models:export",
    **{command: f"pairs:{command}" for command in ("match", "embed")},
    **{command: f"search:{command}" for command in ("index", "search", "classify")},
}
"""Any other command is the function `main` of the module of its name."""


def _find(command: str, _arguments: list[str]) -> Main:
    return pkgutil.resolve_name(f"pretrain.commands.{_FUNCTIONS.get(command, f'{command}:main')}")


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vil-pretrain", COMMANDS, _find, arguments)
