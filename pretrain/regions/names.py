"""The names of a detector's classes and attributes."""

from pathlib import Path
from typing import NamedTuple

from pretrain.errors import InputError
from pretrain.files import read_text


class Names(NamedTuple):
    """Without the background and "none". A name may be several synonyms, joined by commas."""

    classes: list[str]
    attributes: list[str]


def read_names(path: Path) -> list[str]:
    """One a line, as in the published objects_vocab.txt and attributes_vocab.txt."""
    if names := [line.strip() for line in read_text(path).splitlines() if line.strip()]:
        return names
    raise InputError(f"{path}: lists no names")
