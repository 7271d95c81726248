"""The Transformer encoder in NumPy. `sgparse.training.encoder` is its torch twin.

It is a BERT that reads whole words, each as the sum of its WordPieces. In place of [CLS] and [SEP], every
layer has two learned states to attend to.

Axes:  N words, end to end   B sentences   T words of a sentence   H heads   D a width
"""

from collections.abc import Mapping, Sequence
from itertools import count, groupby, takewhile

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

HEAD_WIDTH = 32
GELU_SLOPE = 1.702  # x sigmoid(1.702 x) is close to GELU, for which NumPy has no erf
NORM_EPSILON = 1e-12

_WORDS_AT_ONCE = 512  # so that the activations stay in the cache
_LENGTH = 4000  # its square is below 2**24, with room for rounding


class Encoder:
    """The fine-tuned BERT layers, which give each word a state in its context."""

    def __init__(self, parameters: Mapping[str, Floats]) -> None:
        self._pieces, self._scales = parameters["encoder.pieces"], parameters["encoder.piece_scales"]
        self._positions = parameters["encoder.positions"]
        self._norm = _Norm(parameters, "encoder.norm")
        names = takewhile(
            lambda name: f"{name}.memory" in parameters, map("encoder.layers.{}".format, count())
        )
        self._layers = [_Layer(parameters, name) for name in names]
        self._output = _Linear(parameters, "encoder.output")

    def read(
        self, pieces: Sequence[Sequence[int]], rows_N: NDArray[np.int64], lengths: Sequence[int]
    ) -> Floats:
        """Read sentences that are laid end to end, each word given as its index into `pieces`."""
        vectors = np.array([sum_pieces(self._pieces, self._scales, rows) for rows in pieces])
        starts = np.cumsum(lengths) - lengths
        order = np.argsort(lengths)  # sentences of one length attend together
        outputs_ND = np.empty((len(rows_N), len(self._output.bias)), dtype=np.float32)
        for chunk in np.array_split(order, min(len(order), 1 + len(rows_N) // _WORDS_AT_ONCE)):
            sizes = [lengths[i] for i in chunk]
            places = np.concatenate([np.arange(size) for size in sizes])
            words = np.repeat(starts[chunk], sizes) + places
            shapes = [(len(list(same)), size) for size, same in groupby(sizes)]
            states = self._norm(vectors[rows_N[words]] + self._positions[places])
            for layer in self._layers:
                states = layer(states, shapes)
            outputs_ND[words] = self._output(states)
        return outputs_ND


def sum_pieces(pieces: NDArray, scales: Floats, rows: Sequence[int]) -> Floats:
    """A word's vector, of about the length that one piece has."""
    return (pieces[rows] * scales[rows, None]).sum(axis=0) / max(len(rows), 1) ** 0.5


class _Layer:
    def __init__(self, parameters: Mapping[str, Floats], name: str) -> None:
        self._qkv, self._merge, self._up, self._down = (
            _Linear(parameters, f"{name}.{part}") for part in ("qkv", "merge", "up", "down")
        )
        self._norms = [_Norm(parameters, f"{name}.{part}") for part in ("attention_norm", "norm")]
        self._memory = self._qkv(parameters[f"{name}.memory"])

    def __call__(self, states_ND: Floats, shapes: list[tuple[int, int]]) -> Floats:
        groups = np.split(
            self._qkv(states_ND), np.cumsum([size * length for size, length in shapes[:-1]], dtype=int)
        )
        attended = [self._attend(qkv.reshape(*shape, -1)) for qkv, shape in zip(groups, shapes, strict=True)]
        states_ND = self._norms[0](states_ND + self._merge(np.concatenate(attended)))
        hidden = self._up(states_ND)
        hidden /= 2
        gate = hidden * GELU_SLOPE
        np.tanh(gate, out=gate)
        gate += 1
        gate *= hidden
        return self._norms[1](states_ND + self._down(gate))

    def _attend(self, qkv_BTD: Floats) -> Floats:
        size, length, _ = qkv_BTD.shape
        extended = np.concatenate(
            [qkv_BTD, np.broadcast_to(self._memory, (size, *self._memory.shape))], axis=1
        )
        queries, keys, values = extended.reshape(*extended.shape[:2], 3, -1, HEAD_WIDTH).transpose(
            2, 0, 3, 1, 4
        )
        weights = keys @ queries[:, :, :length].swapaxes(2, 3) / HEAD_WIDTH**0.5  # a column for each query
        weights = np.exp(weights - weights.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        return (weights.swapaxes(2, 3) @ values).swapaxes(1, 2).reshape(size * length, -1)


class _Linear:
    """A product that does not depend on the order of its sums, and so not on a sentence's batch mates.

    Both factors are rounded to whole-number vectors of `_LENGTH`. Every partial sum then fits float32.
    """

    def __init__(self, parameters: Mapping[str, Floats], name: str) -> None:
        self._matrix, self._steps = _whole_numbers(parameters[f"{name}.weight"])
        self.bias = parameters[f"{name}.bias"]

    def __call__(self, inputs_ND: Floats) -> Floats:
        whole_ND, steps_N = _whole_numbers(inputs_ND)
        outputs_ND = whole_ND @ self._matrix.T
        outputs_ND *= steps_N[:, None]
        outputs_ND *= self._steps
        outputs_ND += self.bias
        return outputs_ND


def _whole_numbers(rows: Floats) -> tuple[Floats, Floats]:
    steps = np.sqrt(np.einsum("nd,nd->n", rows, rows) + NORM_EPSILON) / _LENGTH
    whole = rows * (1 / steps)[:, None]
    return np.rint(whole, out=whole), steps


class _Norm:
    def __init__(self, parameters: Mapping[str, Floats], name: str) -> None:
        self._weight, self._bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]

    def __call__(self, states_ND: Floats) -> Floats:
        centred = states_ND - states_ND.mean(axis=1, keepdims=True)
        variances = np.einsum("nd,nd->n", centred, centred) / centred.shape[1]
        centred *= (1 / np.sqrt(variances + NORM_EPSILON))[:, None]
        centred *= self._weight
        centred += self._bias
        return centred
