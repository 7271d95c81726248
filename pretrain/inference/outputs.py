"""Writing results: tables that a spreadsheet opens safely, and arrays of any length."""

import csv
import json
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, make_folder, to_json, writing

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")

Arrays = dict[str, tuple[DTypeLike, tuple[int, ...], Iterable[Any]]]
"""By name: an array's type, its shape and its rows."""

_FORMULA = re.compile(r"'*\s*[=+\-@]")  # the table reader takes one apostrophe off
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?([eE][+-]?\d+)?", re.ASCII)


def prepare_destination(path: Path, suffixes: Collection[str], inputs: Iterable[object]) -> None:
    """Refuse, before any work, a file that cannot be written, or that is an input or in an input's folder."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the name must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise InputError(f"{path}: is a folder")
    places = [path, *path.absolute().parents, *path.resolve().parents] if path.exists() else []
    for given in inputs:
        if isinstance(given, Path) and given.exists() and any(map(given.samefile, places)):
            raise InputError(f"{path}: would replace an input, {given}; choose another name")
    make_folder(path.parent)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent}: Permission denied")


def spreadsheet_cell(value: object) -> str:
    """Spell `value` as text, behind an apostrophe if a spreadsheet would take it for a formula."""
    text = "" if value is None else json.dumps(value) if isinstance(value, dict | list) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV, a TSV or JSON Lines, as the suffix says. None is an empty cell."""
    suffix = path.suffix.lower()
    with (
        writing(path),
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        if suffix == ".jsonl":
            file.writelines(to_json(dict(zip(header, row, strict=True))) + "\n" for row in rows)
        else:
            writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
            writer.writerows(map(spreadsheet_cell, row) for row in chain([header], rows))


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Write an .npz, a row at a time."""
    with (
        writing(path),
        atomic_write(path) as temporary,
        zipfile.ZipFile(temporary, "w", compresslevel=1) as archive,
    ):
        for name, (row_type, shape, rows) in arrays.items():
            row = np.dtype(row_type)
            # Strings are padded to the longest, and so are mostly zeros.
            archive.compression = zipfile.ZIP_DEFLATED if row.kind == "U" else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": row.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(np.asarray(value, row).tobytes() for value in rows)
