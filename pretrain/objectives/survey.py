"""What pretraining would make of a corpus, judged from a sample of it."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pretrain.model.packing import starts_of
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.config import TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.masking import NO_TARGET, mask_text
from pretrain.shards.order import Indices, PairOrder
from pretrain.shards.reader import GraphJson, Shards

SAMPLED_CAPTIONS, SAMPLED_IMAGES = 10_000, 1_000

_NODE_LISTS = ("objects", "attributes", "relationships")
_UNCUT = 2**20
_IMAGES_READ_TOGETHER = 100


def sample_graphs(shards: Shards, most: int = SAMPLED_CAPTIONS) -> list[GraphJson]:
    return shards.graphs_of(_sample(shards.caption_count, most))


def region_figures(shards: Shards) -> dict[str, Any]:
    images = np.sort(_sample(shards.image_count, SAMPLED_IMAGES))
    parts = np.split(images, range(_IMAGES_READ_TOGETHER, len(images), _IMAGES_READ_TOGETHER))
    counts = [len(regions.boxes) for part in parts for regions in shards.regions_of(part)]
    return {"sampled_images": len(counts), "regions_per_image": _spread(counts)}


def graph_figures(graphs: Sequence[GraphJson]) -> dict[str, Any]:
    nodes = np.array([[len(graph[kind]) for kind in _NODE_LISTS] for graph in graphs])
    return {
        "sampled_captions": len(graphs),
        "words_per_caption": _spread([len(graph["text"].split()) for graph in graphs]),
        "nodes_per_caption": dict(zip(_NODE_LISTS, nodes.mean(0).round(2).tolist(), strict=True)),
        "empty_graph_share": round(float((nodes.sum(1) == 0).mean()), 4),
    }


def token_figures(graphs: Sequence[GraphJson], tokenizer: Tokenizer, max_tokens: int) -> dict[str, Any]:
    lengths = tokenizer.encode([graph["text"] for graph in graphs], _UNCUT).lengths
    return {
        "tokens_per_caption": _spread(lengths),
        "max_tokens": max_tokens,
        "cut_caption_share": round(float((lengths > max_tokens).mean()), 4),
    }


def masked_examples(
    graphs: Sequence[GraphJson], tokenizer: Tokenizer, max_tokens: int
) -> list[dict[str, Any]]:
    """Each caption, what the model would see of it at the paper's rates, and what it must predict."""
    tokens = tokenizer.encode([graph["text"] for graph in graphs], max_tokens)
    masked = mask_text(graphs, tokens, np.arange(len(graphs)), 0, ObjectivesConfig(), tokenizer)
    examples = []
    for graph, first, length in zip(graphs, starts_of(tokens.lengths), tokens.lengths, strict=True):
        text, rows = graph["text"], range(first + 1, first + length - 1)  # without [CLS] and [SEP]
        seen, done = "", 0
        for row in rows:
            start, end = tokens.spans[row]
            stand_in = tokenizer.mask_token if masked.ids[row] == tokenizer.mask_id else "[RANDOM]"
            seen += text[done:end] if masked.ids[row] == tokens.ids[row] else text[done:start] + stand_in
            done = end
        targets = []
        for objective, run in groupby(rows, key=lambda row: masked.objectives[row]):
            if objective != NO_TARGET:
                spans = tokens.spans[list(run)]
                targets.append({TEXT_OBJECTIVES[objective]: text[spans[0, 0] : spans[-1, 1]]})
        examples.append({"caption": text, "masked": seen, "targets": targets})
    return examples


def _sample(count: int, most: int) -> Indices:
    """From all over the corpus, but from few enough shards that their indexes load in moments."""
    order = PairOrder(count, seed=0, block_pairs=64, window_pairs=256 * 64)
    return order.pairs_at(np.arange(min(count, most))) if count else np.empty(0, np.int64)


def _spread(values: ArrayLike) -> dict[str, float]:
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    quantiles = np.quantile(np.asarray(values), list(shares.values()), method="inverted_cdf").tolist()
    return {"mean": round(float(np.mean(np.asarray(values))), 2), **dict(zip(shares, quantiles, strict=True))}
