"""The names of a detector's classes and attributes."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from pretrain.common.errors import InputError
from pretrain.corpora.text import read_lines

log = logging.getLogger(__name__)


class Names(NamedTuple):
    """Without the background and "none". A name may be several synonyms, joined by commas."""

    classes: list[str]
    attributes: list[str]


def read_names(path: Path) -> list[str]:
    """One a line, as in the published objects_vocab.txt. A first line `__background__` is left out."""
    names = [line.strip() for line in read_lines(path, "utf-8") if line.strip()]
    if names and names[0].startswith(("[", "{")):
        raise InputError(f"{path}: looks like JSON; give one name a line")
    if names and re.search(r"__.*__|_background_", names[0]):
        del names[0]
    elif names and names[0].lower() in ("background", "bg", "none"):
        log.warning("%s: %r is taken for a real name; if it is index 0, write __background__", path, names[0])
    if any("__background__" in name for name in names):
        raise InputError(f"{path}: __background__ is index 0, so it may only be the first line")
    if not names:
        raise InputError(f"{path}: lists no names")
    return names
