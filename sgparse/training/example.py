"""A sentence to train on."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sgparse.structure import Structure

# In place of a template, where a label gives a relationship's words and leaves its name to FACTUAL.
UNNAMED = ""


@dataclass
class Example:
    words: list[str]
    structure: Structure
    # What FACTUAL calls these words. The lexicon is counted from them.
    object_names: dict[range, str] = field(default_factory=dict)
    attribute_names: dict[range, str] = field(default_factory=dict)
    lemmas: dict[int, str] = field(default_factory=dict)
    # What only the teacher is told about each word.
    context: NDArray[np.float16] | None = None

    def phrase(self, node: range) -> str:
        return " ".join(self.words[node.start : node.stop])
