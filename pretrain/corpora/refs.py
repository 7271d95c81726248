"""The `refs` files of RefCOCO and its kin: a pickle of plain data, or the same as JSON."""

import io
import pickle
from pathlib import Path
from typing import Any, NoReturn

from pretrain.corpora.json_stream import read_list
from pretrain.errors import InputError
from pretrain.files import reading

PICKLE_SUFFIXES = (".p", ".pkl", ".pickle")


class _PlainData(pickle._Unpickler):
    """Builds lists, dicts, texts and numbers only. The C unpickler would allocate whatever a file claims."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code is run from a data file")


def read_refs(path: Path, encoding: str = "utf-8") -> list[Any]:
    """The entries as they are; the caller checks their fields."""
    if path.suffix.lower() not in PICKLE_SUFFIXES:
        return [entry for _, entry in read_list(path, encoding, "", object)]
    with reading(path):
        content = path.read_bytes()
    try:
        entries = _PlainData(io.BytesIO(content), encoding="utf-8", errors="replace").load()
    except Exception as error:  # a damaged pickle raises errors of a dozen types
        raise InputError(f"{path}: is not a pickle of plain data: {error or 'it is cut short'}") from error
    if not isinstance(entries, list):
        raise InputError(f"{path}: holds no list of refs")
    return entries
