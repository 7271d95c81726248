"""Named tensors on disk, and the check that a model's scores are finite.

A NaN loses every comparison, so nothing would seem to beat it, and `argmax` turns it into a valid index.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from zlib_ng import zlib_ng

from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import reading

WEIGHTS_FILE = "model.safetensors"

_CHECKSUM_KEY = "crc32"


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with reading(path):
            return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path}: is damaged: {error}") from error


def load_checked_tensors(path: Path) -> dict[str, Tensor]:
    """Load tensors and verify their checksum. Another program's file has none, and is taken as it is."""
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


def require_finite(scores: Tensor) -> Tensor:
    """Return `scores`, or refuse the model. On several ranks, call it on what they have gathered."""
    if not scores.isfinite().all():
        raise InputError(
            "the model's scores are not finite: its training diverged, or its weights or the features are"
            " damaged; try an earlier checkpoint"
        )
    return scores


def nan_unless_finite(results: Tensor, *scores: Tensor) -> Tensor:
    """Return `results` as doubles, all NaN unless the `scores` that they come from are finite.

    This does not wait for the device, and the NaN survives a sum over ranks, so that all fail together.
    """
    sound = torch.stack([each.isfinite().all() for each in scores]).all()
    return torch.where(sound, results.double(), math.nan)
