"""The weights file: one .npz of plain arrays, with its tables as JSON in one of them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sgparse.lexicon import Lexicon
from sgparse.vocabulary import Vocabulary

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("weights.npz")


@dataclass(frozen=True)
class Weights:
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
            "tables": np.frombuffer(json.dumps(tables).encode(), dtype=np.uint8),
            "piece_vectors": self.vocabulary.piece_vectors,
            **{name: value.astype(np.float16) for name, value in self.parameters.items()},
        }
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        if (version := arrays.pop("format_version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has weights format {version}, but this sgparse reads {FORMAT_VERSION}")
        tables = json.loads(arrays.pop("tables").tobytes())
        vocabulary = Vocabulary(tables["known"], tables["pieces"], arrays.pop("piece_vectors"))
        parameters = {name: value.astype(np.float32) for name, value in arrays.items()}
        return cls(vocabulary, Lexicon(**tables["lexicon"]), parameters)
