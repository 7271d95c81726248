"""The weights file: one .npz of plain arrays, with its tables as compressed JSON in one of them."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sgparse.model.lexicon import Lexicon
from sgparse.model.vocabulary import Vocabulary

FORMAT_VERSION = 4
SHIPPED = Path(__file__).parents[1] / "weights.npz"
SHIPPED_FAST = SHIPPED.with_name("weights_fast.npz")

_STEPS = ".steps"  # after a matrix's name: what one unit of each of its int8 rows is worth


def quantise(matrix: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Round a matrix to int8, and return it with the scale of each row."""
    steps = np.abs(matrix).max(axis=1) / 127 + 1e-12
    return np.rint(matrix / steps[:, None]).astype(np.int8), steps


@dataclass(frozen=True)
class Weights:
    """A trained parser: all that one weights file holds."""

    vocabulary: Vocabulary
    lexicon: Lexicon
    parameters: dict[str, NDArray[np.float32]]  # by their names in the torch model

    def save(self, path: Path) -> None:
        tables = {
            "known": self.vocabulary.known,
            "pieces": list(self.vocabulary.pieces),
            "lexicon": asdict(self.lexicon),
        }
        arrays: dict[str, Any] = {
            "format_version": np.array(FORMAT_VERSION),
            "tables": np.frombuffer(zlib.compress(json.dumps(tables).encode()), dtype=np.uint8),
            "piece_vectors": self.vocabulary.piece_vectors,
        }
        for name, value in self.parameters.items():
            if name.startswith(("encoder.", "embeddings.")) and name.endswith(".weight") and value.ndim == 2:
                arrays[name], arrays[name + _STEPS] = quantise(value)
            else:
                arrays[name] = value if value.dtype == np.int8 else value.astype(np.float16)
        with path.open("wb") as file:
            np.savez(file, **arrays)  # inflating it would double the time to the first answer

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        if (version := arrays.pop("format_version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has weights format {version}, but this sgparse reads {FORMAT_VERSION}")
        tables = json.loads(zlib.decompress(arrays.pop("tables").tobytes()))
        vocabulary = Vocabulary(tables["known"], tables["pieces"], arrays.pop("piece_vectors"))
        for name in [name for name in arrays if name.endswith(_STEPS)]:
            arrays[name.removesuffix(_STEPS)] = arrays[name.removesuffix(_STEPS)] * arrays.pop(name)[:, None]
        parameters = {
            name: value.astype(np.float32) if value.dtype == np.float16 else value
            for name, value in arrays.items()
        }
        return cls(vocabulary, Lexicon(**tables["lexicon"]), parameters)
