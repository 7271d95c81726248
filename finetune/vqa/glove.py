"""GloVe's text files: on each line a word, then its numbers."""

from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pretrain.errors import InputError
from pretrain.files import reading

Vectors = dict[str, NDArray[np.float32]]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            is_word2vec_header = number == 1 and line.count(" ") == 1
            if line.strip() and not is_word2vec_header:
                yield number, line.rstrip()


def glove_width(path: Path) -> int:
    for number, line in _lines(path):
        return len(_vector(path, number, line.split(" ")[1:]))
    raise InputError(f"{path}: holds no word vectors")


def read_glove(path: Path, words: Container[str]) -> Vectors:
    """The vectors of those `words` that the file has. Only their lines are converted."""
    width = glove_width(path)
    vectors: Vectors = {}
    for number, line in _lines(path):
        if line.partition(" ")[0] not in words:
            continue
        word, *fields = line.rsplit(" ", width)  # a few words of the 840B file hold blanks
        if len(fields) < width:
            raise InputError(f"{path}: line {number}: has {len(fields)} numbers, but the first has {width}")
        if word in words:
            vectors.setdefault(word, _vector(path, number, fields))
    return vectors


def _vector(path: Path, line: int, fields: list[str]) -> NDArray[np.float32]:
    try:
        vector = np.array(fields, np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    if not len(vector) or not np.isfinite(vector).all():
        raise InputError(
            f"{path}: line {line}: is not a word followed by numbers, with single blanks between"
        )
    return vector
