"""The forward pass in NumPy. `sgparse.training.model` is its torch twin, and tests hold them equal.

BLAS orders its sums by the size of the batch and a row's place in it, which would let a sentence's
batch mates tip a close decision. So the large products are made exact, by rounding both factors to a
grid, and the small ones are summed in double precision.

Axes:  N words of a batch, end to end   U distinct words   T words of a sentence   P pairs of nodes
       F features   D a layer's width
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sgparse.model.encoder import Encoder, Floats
from sgparse.model.vocabulary import FEATURES, Vocabulary

Ints = NDArray[np.int64]
Kind = Literal["attribute", "relationship"]

LAYERS = 2
MAX_NODE_WORDS = 5
MAX_DISTANCE = 12  # words further apart than this look equally far
CANDIDATE_ODDS = -4.0  # two objects whose link has lower log-odds get no closer look

_STATE_STEPS = 2**9  # an LSTM state, which lies in [-1, 1], is a whole number of these parts
_PAIRS_AT_ONCE = 64
_READ_STATES = ("_tags", ".source", ".target", ".subject", ".object", ".word")


class Network:
    """A BiLSTM under the span heads. An encoder, if the weights have one, adds to its inputs and outputs."""

    def __init__(self, parameters: Mapping[str, Floats], vocabulary: Vocabulary) -> None:
        self._parameters = {
            name: value for name, value in parameters.items() if not name.startswith("encoder.")
        }
        self._vocabulary = vocabulary
        self._encoder = Encoder(parameters) if len(self._parameters) < len(parameters) else None
        self._linears: dict[str, tuple[NDArray[np.floating], Floats]] = {}
        for key, bias in self._parameters.items():
            if (name := key.removesuffix(".bias")) != key:
                matrix = self.table(name).T
                exact = _on_grid(matrix) if name.endswith(_READ_STATES) else matrix.astype(np.float64)
                self._linears[name] = exact, bias
        self._layers = [
            [_Lstm(parameters, layer, backwards) for backwards in (False, True)] for layer in range(LAYERS)
        ]

    def read(self, sentences: Sequence[Sequence[str]]) -> "Scores":
        known: dict[str, int] = {}  # most of a batch's words are repeats
        rows_N = np.array([known.setdefault(word, len(known)) for word in chain.from_iterable(sentences)])
        lengths = list(map(len, sentences))
        ids_UF, vectors_UD = self._vocabulary.encode(list(known))
        learned = [self.table(f"embeddings.{name}")[ids_UF[:, i]] for i, name in enumerate(FEATURES)]
        inputs_UD = np.concatenate([*learned, vectors_UD], axis=1)
        if self._encoder is None:
            states_ND = self._run_lstm(inputs_UD, rows_N, lengths)
        else:
            encoded_ND = self._encoder.read(list(map(self._vocabulary.pieces_of, known)), rows_N, lengths)
            before_ND, after_ND = np.split(encoded_ND, [inputs_UD.shape[1]], axis=1)
            states_ND = self._run_lstm(inputs_UD[rows_N] + before_ND, np.arange(len(rows_N)), lengths)
            states_ND = np.rint(np.clip(states_ND + after_ND, -1, 1) * _STATE_STEPS) / _STATE_STEPS
        return Scores(self, states_ND, np.cumsum(lengths) - lengths, np.array(lengths))

    def _run_lstm(self, inputs_UD: Floats, rows_N: Ints, lengths: Sequence[int]) -> Floats:
        sizes = np.array(lengths)
        starts = np.cumsum(sizes) - sizes
        # All first words, then all second words. Longest sentences first, so finished ones drop off.
        order = np.argsort(-sizes)
        columns = [starts[order[: np.count_nonzero(sizes > t)]] + t for t in range(sizes.max())]
        steps = [slice(*edges) for edges in pairwise(accumulate(map(len, columns), initial=0))]
        packed_N = np.concatenate(columns)

        states_ND, rows = inputs_UD, rows_N[packed_N]
        for layer in self._layers:
            states_ND = np.concatenate([lstm.run(states_ND, rows, steps) for lstm in layer], axis=1)
            rows = np.arange(len(rows))
        return states_ND[np.argsort(packed_N)]

    def table(self, name: str) -> Floats:
        return self._parameters[f"{name}.weight"]

    def linear(self, name: str, inputs: Floats) -> Floats:
        matrix, bias = self._linears[name]
        outputs = (inputs @ matrix).astype(np.float32, copy=False)
        outputs += bias
        return outputs


class _Lstm:
    """One direction of one layer."""

    def __init__(self, parameters: Mapping[str, Floats], layer: int, backwards: bool) -> None:
        def gates(part: str) -> Floats:
            """A parameter as [gate, input, D], scaled so that one tanh serves all four gates."""
            value = parameters[f"lstm.{part}_l{layer}{'_reverse' * backwards}"]
            write, keep, candidate, show = np.split(value.reshape(len(value), -1).T, 4, axis=1)
            return np.stack([write / 2, keep / 2, show / 2, candidate])

        self._backwards = backwards
        self._from_input = _on_grid(gates("weight_ih")) if layer else gates("weight_ih").astype(np.float64)
        self._from_state = _on_grid(gates("weight_hh"))
        self._bias = gates("bias_ih") + gates("bias_hh")

    def run(self, inputs_UD: Floats, rows_N: Ints, steps: list[slice]) -> Floats:
        driven = (inputs_UD @ self._from_input).astype(np.float32, copy=False)
        driven += self._bias
        outputs_ND = np.empty((len(rows_N), driven.shape[-1]), dtype=np.float32)
        states, cells = np.zeros((2, steps[0].stop, driven.shape[-1]), dtype=np.float32)
        for step in reversed(steps) if self._backwards else steps:
            state, cell = states[: step.stop - step.start], cells[: step.stop - step.start]
            gates = state @ self._from_state
            gates += driven.take(rows_N[step], axis=1)
            np.tanh(gates, out=gates)
            gates[:3] += 1
            write, keep, show, candidate = gates
            cell *= keep
            cell += write * candidate
            cell *= 0.5
            show *= np.tanh(cell)
            show *= _STATE_STEPS / 2
            outputs_ND[step] = np.multiply(np.rint(show, out=show), 1 / _STATE_STEPS, out=state)
        return outputs_ND


class Scores:
    """The logits of a batch. Those of pairs are computed only for the pairs asked about.

    A node is known by its last word. Its tag there is its length in words, and 0 means no node.
    A pair is a row of three: a sentence, and the places of two nodes in it.
    """

    def __init__(self, network: Network, states_ND: Floats, starts: Ints, lengths: Ints) -> None:
        self._network = network
        self._states_ND = states_ND
        self.starts = starts
        self.lengths = lengths
        self.object_tags = network.linear("object_tags", states_ND)
        self.attribute_tags = network.linear("attribute_tags", states_ND)

    def links(self, kind: Kind, pairs_P3: Ints) -> Floats:
        """The log-odds that each pair's first node is an attribute of the second, or a subject to it."""
        network, name = self._network, f"{kind}_links"
        sentences_P, sources_P, targets_P = pairs_P3.T
        sources, source_rows_P = self._view(f"{name}.source", self.starts[sentences_P] + sources_P)
        targets, target_rows_P = self._view(f"{name}.target", self.starts[sentences_P] + targets_P)
        sources = network.linear(f"{name}.bilinear", np.maximum(sources, 0))
        affinity_P = (sources[source_rows_P] * np.maximum(targets, 0)[target_rows_P]).sum(axis=1)
        return affinity_P + network.table(f"{name}.distance")[_distances(sources_P, targets_P), 0]

    def predicates(self, pairs_P3: Ints) -> Iterator[tuple[int, float, Floats, Floats]]:
        """Yield each pair's index, a second opinion on its link, and its predicate's scores, in any order.

        Those are for templates, and for pointers [4, T] to the verb, the marker's first and last word, and
        a negation. Pointing nowhere scores 0. A template and the first three add up to a log-probability.
        """
        network = self._network
        words_ND = network.linear("predicates.word", self._states_ND)
        # Pairs from sentences of like length go together, so that little is padding.
        order = np.argsort(self.lengths[pairs_P3[:, 0]])
        for first in range(0, len(order), _PAIRS_AT_ONCE):
            indices_P = order[first : first + _PAIRS_AT_ONCE]
            sentences_P, subjects_P, objects_P = pairs_P3[indices_P].T
            starts_P, lengths_P = self.starts[sentences_P], self.lengths[sentences_P]
            # Padding repeats the last word, which leaves the maximum over words as it is.
            places_PT = np.minimum(np.arange(lengths_P[-1]), lengths_P[:, None] - 1)
            pairs_PD = network.linear("predicates.subject", self._states_ND[starts_P + subjects_P])
            pairs_PD += network.linear("predicates.object", self._states_ND[starts_P + objects_P])
            hidden_PTD = words_ND[starts_P[:, None] + places_PT]
            hidden_PTD += pairs_PD[:, None]
            hidden_PTD += network.table("predicates.from_subject")[_distances(subjects_P[:, None], places_PT)]
            hidden_PTD += network.table("predicates.from_object")[_distances(objects_P[:, None], places_PT)]
            np.maximum(hidden_PTD, 0, out=hidden_PTD)

            pooled_PD = hidden_PTD.max(axis=1)
            pointers_P4T = network.linear("predicates.pointers", hidden_PTD).swapaxes(1, 2)
            is_word_P1T = (np.arange(lengths_P[-1]) < lengths_P[:, None])[:, None]
            odds_P3T = np.exp(pointers_P4T[:, :3], dtype=np.float64)
            totals_P3 = np.log1p(odds_P3T.sum(axis=2, where=is_word_P1T))
            templates = log_softmax(network.linear("predicates.templates", pooled_PD))
            templates -= totals_P3.sum(axis=1, keepdims=True).astype(np.float32)
            verdicts = network.linear("predicates.verdict", pooled_PD)[:, 0].tolist()
            yield from zip(indices_P.tolist(), verdicts, templates, pointers_P4T, strict=True)

    def _view(self, name: str, words_P: Ints) -> tuple[Floats, Ints]:
        distinct, rows_P = np.unique(words_P, return_inverse=True)
        return self._network.linear(name, self._states_ND[distinct]), rows_P


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _on_grid(matrix: Floats) -> Floats:
    """Round a matrix so that every partial sum of its product with LSTM states fits float32's 24 bits."""
    room = 2**24 // _STATE_STEPS - matrix.shape[-2]  # rounding may add to each term
    totals = np.abs(matrix).sum(axis=-2, keepdims=True) + 1e-6
    scales = np.exp2(np.floor(np.log2(room / totals)))
    return np.ascontiguousarray(np.rint(matrix * scales) / scales, dtype=np.float32)


def _distances(origins: Ints, places: Ints) -> Ints:
    return np.minimum(np.maximum(places - origins, -MAX_DISTANCE), MAX_DISTANCE) + MAX_DISTANCE
