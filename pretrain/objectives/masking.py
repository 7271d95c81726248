"""Which tokens and regions are predicted, and what the model sees in their place.

Every draw is keyed by the seed and the sample's position in the stream, so batch mates play no part.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.common.rng import Indices, Stream, below, uniform
from pretrain.model.packing import places_of
from pretrain.model.tokenizer import Tokenizer, Tokens
from pretrain.objectives.config import NODE_KINDS, TEXT_OBJECTIVES, ObjectivesConfig

Mask = NDArray[np.bool_]

NO_TARGET = -1
OBJECT, TOKEN = TEXT_OBJECTIVES.index("object"), TEXT_OBJECTIVES.index("token")

_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1  # the other tenth stays as it is
_ZEROED_REGION_SHARE = 0.9
_ROLES = {"objects": (), "attributes": ("object",), "relationships": ("subject", "object")}

# Added to offsets once per caption, this lines all the captions of a batch up on one axis.
_CAPTION_STRIDE = 2**32


class Nodes(NamedTuple):
    """The scene-graph nodes of a batch, as arrays. Within a caption, objects come first."""

    samples: Indices  # [nodes]
    places: Indices  # [nodes], within the caption
    kinds: Indices  # [nodes]
    cover: Indices  # [2, pairs]: a node, and a token of it
    anchors: Indices  # [2, pairs]: an attribute or a relationship, and an object that it is about


def align_nodes(graphs: Sequence[dict[str, Any]], tokens: Tokens) -> Nodes:
    """Find the tokens of every node, from its character spans."""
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
    anchor_pairs = np.array(anchors, np.int64).reshape(-1, 2).T
    return Nodes(samples, places, np.array(kinds, np.int64), cover, anchor_pairs)


class MaskedText(NamedTuple):
    """A batch's tokens after masking, and the objective that each one is a target of."""

    ids: Indices  # [T], as the model sees them
    objectives: Indices  # [T], an index into TEXT_OBJECTIVES, or NO_TARGET
    nodes: Nodes
    chosen: Mask  # [nodes]


def mask_text(
    graphs: Sequence[dict[str, Any]],
    tokens: Tokens,
    positions: Indices,
    seed: int,
    config: ObjectivesConfig,
    tokenizer: Tokenizer,
) -> MaskedText:
    """Mask whole scene-graph nodes, and then random ones among the other tokens.

    The objects that a masked attribute or relationship is about stay visible, as in the paper.
    """
    samples, places = places_of(tokens.lengths)
    token_keys = positions[samples], places
    nodes = align_nodes(graphs, tokens)
    node_keys = positions[nodes.samples], nodes.places
    rates = np.array([config.rate(kind) for kind in NODE_KINDS])
    node_draws = uniform(seed, Stream.NODE_CHOICE, *node_keys)
    leaders, chosen = _choose_nodes(nodes, len(tokens.ids), rates, node_draws)

    covering, covered = nodes.cover
    is_anchor = np.zeros(len(chosen), bool)
    is_anchor[nodes.anchors[1, chosen[nodes.anchors[0]]]] = True
    free = (places > 0) & (places < tokens.lengths[samples] - 1)
    free[covered[is_anchor[covering]]] = False
    picked = free & (uniform(seed, Stream.TOKEN_CHOICE, *token_keys) < config.rate("token"))
    objectives = np.where(picked, TOKEN, NO_TARGET)
    corruption_draws = uniform(seed, Stream.CORRUPTION, *token_keys, 0)

    # All the tokens of a node are corrupted alike.
    covering, covered = nodes.cover[:, chosen[covering]]
    objectives[covered] = nodes.kinds[covering]
    corruption_draws[covered] = uniform(seed, Stream.CORRUPTION, *node_keys, 1)[leaders[covering]]

    ordinary = tokenizer.ordinary_ids
    random_ids = ordinary[below(len(ordinary), seed, Stream.RANDOM_TOKEN, *token_keys)]
    corrupted = np.where(corruption_draws < _MASKED_SHARE, tokenizer.mask_id, random_ids)
    is_corrupted = (objectives != NO_TARGET) & (corruption_draws < _MASKED_SHARE + _RANDOM_SHARE)
    return MaskedText(np.where(is_corrupted, corrupted, tokens.ids), objectives, nodes, chosen)


def _choose_nodes(
    nodes: Nodes, token_count: int, rates: NDArray[np.float64], draws: NDArray[np.float64]
) -> tuple[Indices, Mask]:
    """Choose each node at its kind's rate, but never together with an object that it is about.

    Objects are drawn first. That rules some attributes and relationships out, so the others are
    drawn at a rate raised by the chance of getting that far: 0.3 / 0.7 for one object, 0.3 / 0.49 for two.
    """
    node_count = len(nodes.kinds)
    is_object = nodes.kinds == OBJECT
    covering, covered = nodes.cover
    in_object = np.zeros(token_count, bool)
    in_object[covered[is_object[covering]]] = True
    # Implied nodes have no tokens to mask, and one that reaches into an object cannot leave it visible.
    maskable = np.bincount(covering, minlength=node_count) > 0
    maskable[covering[in_object[covered] & ~is_object[covering]]] = False
    maskable &= rates[nodes.kinds] > 0
    leaders = _group_leaders(nodes.cover[:, maskable[covering]], node_count, token_count)

    chosen_object = is_object & maskable & (draws[leaders] < rates[OBJECT])
    links = leaders[nodes.anchors[:, maskable[nodes.anchors].all(0)]]
    groups, objects = np.divmod(np.unique(links[0] * node_count + links[1]), max(node_count, 1))
    ruled_out = np.bincount(groups[chosen_object[objects]], minlength=node_count) > 0
    chance_of_staying = (1 - rates[OBJECT]) ** np.bincount(groups, minlength=node_count)
    drawn = ~ruled_out & (draws * chance_of_staying < rates[nodes.kinds])
    return leaders, maskable & drawn[leaders]


def _group_leaders(cover: Indices, node_count: int, token_count: int) -> Indices:
    """Map each node to the first that it shares a token with, as in "red cups and plates"."""
    covering, covered = cover
    leaders = np.arange(node_count)
    while True:
        token_leaders = np.full(token_count, node_count)
        np.minimum.at(token_leaders, covered, leaders[covering])
        if (token_leaders[covered] == leaders[covering]).all():
            return leaders
        np.minimum.at(leaders, covering, token_leaders[covered])


def mask_regions(counts: Indices, positions: Indices, seed: int, rate: float) -> tuple[Mask, Mask]:
    """Choose the regions to predict, and those of them to zero: two masks over all images' regions."""
    samples, places = places_of(counts)
    chosen = uniform(seed, Stream.REGION_CHOICE, positions[samples], places) < rate
    corruption_draws = uniform(seed, Stream.REGION_CORRUPTION, positions[samples], places)
    return chosen, chosen & (corruption_draws < _ZEROED_REGION_SHARE)
