"""The reader of GloVe's text files: on each line a word, then its numbers."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.migrations import refuse
from pretrain.corpora.text import head_of, read_lines

Vectors = dict[str, NDArray[np.float32]]

_BLANKS = re.compile(r"[ \t]+")  # other white space may be a word
_WORD2VEC_HEADER = re.compile(r"\d+[ \t]+\d+")
_MIN_SHARE_OF_WORDS = 0.25


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    head_of(path, "utf-8")  # names a file that is no text
    for number, text in enumerate(read_lines(path, "utf-8"), 1):
        if (line := text.strip(" \t\n")) and not _WORD2VEC_HEADER.fullmatch(line):
            yield number, line


def glove_width(path: Path) -> int:
    for number, line in _lines(path):
        return len(_vector(path, number, _BLANKS.split(line)[1:]))
    raise InputError(f"{path}: holds no word vectors")


def read_glove(path: Path, words: Collection[str]) -> Vectors:
    """Read the vectors of those `words` that the file has. Only their lines are converted."""
    width = glove_width(path)
    vectors: Vectors = {}
    for number, line in _lines(path):
        if _BLANKS.split(line, 1)[0] not in words:
            continue
        word, *fields = _BLANKS.split(line)
        if len(fields) > width and not re.fullmatch(r"[-+.\de]*\d", fields[0]):
            continue  # a few words of the 840B file hold blanks
        if len(fields) != width:
            raise InputError(f"{path}: line {number}: has {len(fields)} numbers, but the first has {width}")
        vectors.setdefault(word, _vector(path, number, fields))
    if len(vectors) < _MIN_SHARE_OF_WORDS * len(words):
        refuse(
            f"{path} has only {len(vectors):,} of the {len(words):,} words that are needed;"
            " is it whole, of this language, and in small letters?"
        )
    return vectors


def _vector(path: Path, line: int, fields: list[str]) -> NDArray[np.float32]:
    try:
        vector = np.array(fields, np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    if not len(vector) or not np.isfinite(vector).all():
        raise InputError(f"{path}: line {line}: is not a word followed by numbers, with blanks between")
    return vector
