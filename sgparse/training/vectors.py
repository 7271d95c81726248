"""Frozen word vectors: a pretrained encoder's WordPiece embeddings, made small enough to ship."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class PieceVectors(NamedTuple):
    pieces: list[str]
    vectors: NDArray[np.int8]


def load_piece_vectors(encoder: str, width: int) -> PieceVectors:
    """`encoder` is the name or folder of an uncased BERT-style model."""
    from transformers import AutoModel, AutoTokenizer  # slow to import, and needed only here

    rows = AutoTokenizer.from_pretrained(encoder).get_vocab()
    pieces = sorted(piece for piece in rows if re.fullmatch(r"(##)?[a-z0-9]+|[,;:&/']", piece))
    embeddings = AutoModel.from_pretrained(encoder).get_input_embeddings().weight.detach().numpy()
    return PieceVectors(pieces, compress(embeddings[[rows[piece] for piece in pieces]], width))


def compress(vectors: NDArray[np.floating], width: int) -> NDArray[np.int8]:
    """The leading principal components, as int8. The scale is not kept: look-up normalises."""
    centred = vectors.astype(np.float64) - vectors.mean(axis=0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    reduced = centred @ axes[:, ::-1][:, :width]
    return np.round(reduced * (127 / np.abs(reduced).max())).astype(np.int8)
