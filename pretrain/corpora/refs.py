"""Pickles of plain data, such as the `refs` files of RefCOCO and its kin."""

import io
import pickle
from pathlib import Path
from typing import Any, NoReturn

from pretrain.common.errors import InputError
from pretrain.common.files import reading

PICKLE_SUFFIXES = (".p", ".pkl", ".pickle")


class _PlainData(pickle._Unpickler):
    """Builds lists, dicts, texts and numbers only. The C unpickler would allocate whatever a file claims."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code is run from a data file")


def read_pickle(path: Path) -> Any:
    with reading(path):
        content = path.read_bytes()
    try:
        return _PlainData(io.BytesIO(content), encoding="utf-8", errors="replace").load()
    except Exception as error:  # a damaged pickle raises errors of a dozen types
        raise InputError(f"{path}: is not a pickle of plain data: {error or 'it is cut short'}") from error


def read_refs(path: Path) -> list[Any]:
    """The entries as they are; the caller checks their fields."""
    if not isinstance(entries := read_pickle(path), list):
        raise InputError(f"{path}: holds no list of refs")
    return entries
