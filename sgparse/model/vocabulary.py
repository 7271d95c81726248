"""Words to the network's inputs: learned ids, and a frozen vector that unseen words have too."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

UNKNOWN = 0
FEATURES = {"word": slice(None), "prefix": slice(3), "suffix": slice(-3, None), "ending": slice(-2, None)}

_LONGEST_PIECE = 20


class Vocabulary:
    """Encodes words for the network.

    `known` lists the values of each feature, and `piece_vectors` has an int8 row for each WordPiece.
    """

    def __init__(
        self, known: Mapping[str, Sequence[str]], pieces: Sequence[str], piece_vectors: NDArray[np.int8]
    ) -> None:
        self.known = known
        self.pieces = {piece: row for row, piece in enumerate(pieces)}
        self.piece_vectors = piece_vectors
        self._ids = {name: {value: i for i, value in enumerate(known[name], 1)} for name in FEATURES}
        self._look_up = lru_cache(maxsize=20_000)(self._compute)

    def encode(self, words: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return each word's ids, in the order of FEATURES, and its vector."""
        ids, vectors = zip(*map(self._look_up, words), strict=True)
        return np.array(ids, dtype=np.int64), np.array(vectors)

    def pieces_of(self, word: str) -> list[int]:
        return [row for part in word.split("-") for row in self._piece_rows(part)]

    def _compute(self, word: str) -> tuple[list[int], NDArray[np.float32]]:
        ids = [self._ids[name].get(word[part], UNKNOWN) for name, part in FEATURES.items()]
        vector = self.piece_vectors[self.pieces_of(word)].sum(axis=0, dtype=np.float32)
        # Unit variance, however many pieces were added up.
        return ids, vector / max(float(np.sqrt(np.mean(vector**2))), 1.0)

    def _piece_rows(self, word: str) -> list[int]:
        """Greedy longest-match WordPiece, which skips the characters that it has no piece for."""
        rows = []
        start = 0
        while start < len(word):
            prefix = "##" if start else ""
            for end in range(min(len(word), start + _LONGEST_PIECE), start, -1):
                if (row := self.pieces.get(prefix + word[start:end])) is not None:
                    rows.append(row)
                    break
            start = end
        return rows
