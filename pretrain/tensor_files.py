"""Named tensors on disk, for models and checkpoints alike."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from zlib_ng import zlib_ng

from pretrain.errors import CommandError, InputError
from pretrain.files import reading

WEIGHTS_FILE = "model.safetensors"

_CHECKSUM_KEY = "crc32"


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with reading(path):
            return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path}: is damaged: {error}") from error


def load_checked_tensors(path: Path) -> dict[str, Tensor]:
    """Reads every byte. A file that another program wrote has no checksum, and is taken as it is."""
    tensors = load_tensors(path)
    with safetensors.safe_open(path, "pt") as file:
        stored = (file.metadata() or {}).get(_CHECKSUM_KEY)
    if stored and stored != _checksum(tensors):
        raise InputError(f"{path}: is damaged: bad checksum")
    return tensors


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # safetensors makes its files private, where users expect what their umask allows.
    path.touch()
    mode = path.stat().st_mode
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(plain, path, {_CHECKSUM_KEY: _checksum(plain)})
    except SafetensorError as error:
        raise CommandError(f"{path}: {error}") from error
    path.chmod(mode)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib_ng.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
