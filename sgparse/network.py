"""The forward pass in NumPy. `sgparse.training.model` is its torch twin, and tests hold them equal.

Axes:  N words of a batch, end to end   T words of a sentence   P pairs of objects   D a layer's width
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sgparse.vocabulary import FEATURES

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Kind = Literal["attribute", "relationship"]

LAYERS = 2
MAX_NODE_WORDS = 4
MAX_DISTANCE = 12  # words further apart than this look equally far


class Network:
    def __init__(self, parameters: Mapping[str, Floats]) -> None:
        self.parameters = parameters
        self._matrices = {
            name: np.ascontiguousarray(value.T, dtype=np.float64)
            for name, value in parameters.items()
            if "weight" in name and not name.startswith("embeddings.")
        }

    def read(self, ids_NF: Ints, vectors_ND: Floats, lengths: Sequence[int]) -> list["Scores"]:
        """Run the sentences of a batch, laid end to end, through everything that works word by word."""
        learned = [self.table(f"embeddings.{name}")[ids_NF[:, i]] for i, name in enumerate(FEATURES)]
        states_ND = np.concatenate([*learned, vectors_ND], axis=1)
        forwards, backwards = _time_steps(np.array(lengths))
        for layer in range(LAYERS):
            left_ND = self._lstm(f"l{layer}", states_ND, forwards)
            right_ND = self._lstm(f"l{layer}_reverse", states_ND, backwards)
            states_ND = np.concatenate([left_ND, right_ND], axis=1)

        heads = [
            "object_tags",
            "attribute_tags",
            "predicates.subject",
            "predicates.object",
            "predicates.word",
        ]
        views = {name: self.linear(name, states_ND) for name in heads}
        for links in ("attribute_links", "relationship_links"):
            source_ND = np.maximum(self.linear(f"{links}.source", states_ND), 0)
            views[f"{links}.source"] = self.linear(f"{links}.bilinear", source_ND)
            views[f"{links}.target"] = np.maximum(self.linear(f"{links}.target", states_ND), 0)
        return [
            Scores(self, {name: view[start:end] for name, view in views.items()})
            for start, end in pairwise(accumulate(lengths, initial=0))
        ]

    def table(self, name: str) -> Floats:
        return self.parameters[f"{name}.weight"]

    def linear(self, name: str, inputs: Floats) -> Floats:
        return _matmul(inputs, self._matrices[f"{name}.weight"]) + self.parameters[f"{name}.bias"]

    def _lstm(self, name: str, inputs_ND: Floats, steps: list[Ints]) -> Floats:
        recurrent = self._matrices[f"lstm.weight_hh_{name}"]
        gates_ND = _matmul(inputs_ND, self._matrices[f"lstm.weight_ih_{name}"])
        gates_ND += self.parameters[f"lstm.bias_ih_{name}"] + self.parameters[f"lstm.bias_hh_{name}"]

        width = len(recurrent)
        outputs_ND = np.empty((len(inputs_ND), width), dtype=np.float32)
        hidden = cell = np.zeros((len(steps[0]), width), dtype=np.float32)
        for words in steps:
            running = len(words)
            gates = gates_ND[words] + _matmul(hidden[:running], recurrent)
            write, keep, candidate, show = gates.reshape(running, 4, width).swapaxes(0, 1)
            cell = _sigmoid(keep) * cell[:running] + _sigmoid(write) * np.tanh(candidate)
            outputs_ND[words] = hidden = _sigmoid(show) * np.tanh(cell)
        return outputs_ND


class Scores:
    """The logits of one sentence. Those of pairs are computed only for the pairs asked about.

    A node is known by its last word. Its tag there is its length in words, and 0 means no node.
    """

    def __init__(self, network: Network, views: Mapping[str, Floats]) -> None:
        self._network = network
        self._views = views
        self.object_tags = views["object_tags"]
        self.attribute_tags = views["attribute_tags"]

    def links(self, kind: Kind, sources: Ints, targets: Ints) -> Floats:
        """[source, target]: is the source an attribute of the target, or a subject to it?"""
        name = f"{kind}_links"
        affinity = self._views[f"{name}.source"][sources] @ self._views[f"{name}.target"][targets].T
        return affinity + self._network.table(f"{name}.distance")[_distances(sources, targets), 0]

    def predicates(self, subjects_P: Ints, objects_P: Ints) -> tuple[Floats, Floats]:
        """Template logits [P, template], and pointer logits [P, T, 3].

        The pointers are to the verb and to the marker's first and last word. Pointing nowhere scores 0.
        """
        network, views = self._network, self._views
        words_TD = views["predicates.word"]
        positions_T = np.arange(len(words_TD))
        pairs_PD = views["predicates.subject"][subjects_P] + views["predicates.object"][objects_P]
        hidden_PTD = np.maximum(
            pairs_PD[:, None]
            + words_TD
            + network.table("predicates.from_subject")[_distances(subjects_P, positions_T)]
            + network.table("predicates.from_object")[_distances(objects_P, positions_T)],
            0,
        )
        templates = network.linear("predicates.templates", hidden_PTD.max(axis=1))
        return templates, network.linear("predicates.pointers", hidden_PTD)


def _matmul(rows: Floats, matrix: NDArray[np.float64]) -> Floats:
    """Summed in double precision and then rounded.

    BLAS orders its sums by the size of the batch and a row's place in it. In single precision, that
    would let a sentence's batch mates tip a close decision.
    """
    return (rows @ matrix).astype(np.float32)


def _time_steps(lengths: Ints) -> tuple[list[Ints], list[Ints]]:
    """The words read at each step, in each direction. Longest sentences first, so finished ones drop off."""
    order = np.argsort(-lengths)
    ends, lengths = np.cumsum(lengths)[order], lengths[order]
    steps = range(lengths[0])
    return [(ends - lengths + t)[lengths > t] for t in steps], [(ends - 1 - t)[lengths > t] for t in steps]


def _distances(origins: Ints, positions: Ints) -> Ints:
    return np.minimum(np.maximum(positions - origins[:, None], -MAX_DISTANCE), MAX_DISTANCE) + MAX_DISTANCE


def _sigmoid(logits: Floats) -> Floats:
    return np.tanh(logits * np.float32(0.5)) * np.float32(0.5) + np.float32(0.5)
