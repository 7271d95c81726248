"""Named tensors on disk, for models and checkpoints alike."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from pretrain.errors import CommandError, InputError
from pretrain.files import reading

WEIGHTS_FILE = "model.safetensors"


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with reading(path):
            return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path}: is damaged: {error}") from error


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # safetensors makes its files private, where users expect what their umask allows.
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise CommandError(f"{path}: {error}") from error
    path.chmod(mode)
