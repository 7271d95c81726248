"""The scene-graph nodes of a batch of captions, tied to their tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pretrain.model.packing import Indices, places_of
from pretrain.model.tokenizer import Tokens

OBJECT, ATTRIBUTE, RELATIONSHIP = range(3)
_ROLES = {"objects": (), "attributes": ("object",), "relationships": ("subject", "object")}

# Added to offsets once per caption, this lines all the captions of a batch up on one axis.
_CAPTION_STRIDE = 2**32


class Nodes(NamedTuple):
    """Nodes are numbered through the batch; within a caption, objects come first."""

    samples: Indices  # [nodes]
    places: Indices  # [nodes], within the caption
    kinds: Indices  # [nodes]
    cover: Indices  # [2, pairs]: a node, and a token of it
    anchors: Indices  # [2, pairs]: an attribute or a relationship, and an object that it is about


def align_nodes(graphs: Sequence[dict[str, Any]], tokens: Tokens) -> Nodes:
    kinds: list[int] = []
    spans: list[int] = []  # flat, which NumPy takes in far faster than tuples
    anchors: list[int] = []
    node_counts = []
    for graph in graphs:
        first = len(kinds)
        for kind, (key, roles) in enumerate(_ROLES.items()):
            for node in graph[key]:
                number = len(kinds)
                kinds.append(kind)
                for start, end in node["spans"]:
                    if start < end:
                        spans += number, start, end
                for role in roles:
                    anchors += number, first + node[role]
        node_counts.append(len(kinds) - first)
    samples, places = places_of(np.array(node_counts))

    # A node has every token that shares a character with one of its spans.
    span_nodes, starts, ends = np.array(spans, np.int64).reshape(-1, 3).T
    words = np.flatnonzero(tokens.spans[:, 0] < tokens.spans[:, 1])
    word_spans = tokens.spans[words] + _CAPTION_STRIDE * places_of(tokens.lengths)[0][words, None]
    shifts = _CAPTION_STRIDE * samples[span_nodes]
    firsts = np.searchsorted(word_spans[:, 1], starts + shifts, side="right")
    lasts = np.searchsorted(word_spans[:, 0], ends + shifts, side="left")
    span_of_pair, steps = places_of(lasts - firsts)
    cover = np.stack([span_nodes[span_of_pair], words[firsts[span_of_pair] + steps]])
    return Nodes(
        samples, places, np.array(kinds, np.int64), cover, np.array(anchors, np.int64).reshape(-1, 2).T
    )
