"""Statistics of a sample of a corpus for `inspect`, and the checks for cut texts and missing negatives."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pretrain.common.errors import InputError
from pretrain.common.migrations import refuse
from pretrain.common.rng import Indices
from pretrain.engine.run.folder import Run
from pretrain.model.packing import starts_of
from pretrain.model.stored import StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.config import TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.masking import NO_TARGET, Mask, mask_text
from pretrain.regions.types import Regions, cosines
from pretrain.shards.format import caption_vectors
from pretrain.shards.order import PairOrder
from pretrain.shards.reader import GraphJson, Shards

log = logging.getLogger(__name__)

_SAMPLE = 512
_MANY_CUT = 0.1
_FEW_NEGATIVES = 0.5

SAMPLED_CAPTIONS, SAMPLED_IMAGES = 10_000, 1_000
KEPT_SHARE = 0.95
"""Of the true pairs, at the suggested `--min_similarity`."""

_NODE_LISTS = ("objects", "attributes", "relationships")
_UNCUT = 2**20
_IMAGES_READ_TOGETHER = 100


def sample_graphs(shards: Shards, most: int = SAMPLED_CAPTIONS) -> list[GraphJson]:
    return shards.graphs_of(_sample(shards.caption_count, most))


def region_figures(shards: Shards) -> dict[str, Any]:
    images = np.sort(_sample(shards.image_count, SAMPLED_IMAGES))
    counts = [len(regions.boxes) for regions in _regions_of(shards, images)]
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


def similarity_figures(shards: Shards) -> dict[str, Any]:
    """Compare the stored vectors of true pairs and of shuffled ones, and suggest a `--min_similarity`."""
    captions = _sample(shards.caption_count, SAMPLED_CAPTIONS)
    images = np.array(shards.images_of(captions))
    text_vectors = caption_vectors(shards.graphs_of(captions))
    distinct, places = np.unique(images, return_inverse=True)
    image_vectors = np.array([np.array(regions.vector) for regions in _regions_of(shards, distinct)])[places]
    others = np.random.default_rng(0).permutation(len(images))
    is_false = ~np.array(shards.have_text_of(images[others], captions))
    true = cosines(image_vectors, text_vectors)
    shuffled = cosines(image_vectors[others], text_vectors)[is_false]

    threshold = round(float(np.quantile(true, 1 - KEPT_SHARE)), 4)
    pairs = {"true": true, "shuffled": shuffled} if len(shuffled) else {"true": true}
    return {
        **{f"{kind}_similarity": _percentiles(values) for kind, values in pairs.items()},
        "min_similarity": threshold,
        "kept_at_min_similarity": {
            kind: round(float((own >= threshold).mean()), 4) for kind, own in pairs.items()
        },
    }


def masked_examples(
    graphs: Sequence[GraphJson], tokenizer: Tokenizer, max_tokens: int
) -> list[dict[str, Any]]:
    """Show each caption, what the model would see of it at the paper's rates, and what it must predict."""
    tokens = tokenizer.encode([graph["text"] for graph in graphs], max_tokens)
    masked = mask_text(graphs, tokens, np.arange(len(graphs)), 0, ObjectivesConfig(), tokenizer)
    examples = []
    for graph, first, length in zip(graphs, starts_of(tokens.lengths), tokens.lengths, strict=True):
        text, rows = graph["text"], range(first + 1, first + length - 1)  # without [CLS] and [SEP]
        seen, done = "", 0
        for row in rows:
            start, end = tokens.spans[row]
            replacement = tokenizer.mask_token if masked.ids[row] == tokenizer.mask_id else "[RANDOM]"
            seen += text[done:end] if masked.ids[row] == tokens.ids[row] else text[done:start] + replacement
            done = end
        targets = []
        for objective, run in groupby(rows, key=lambda row: masked.objectives[row]):
            if objective != NO_TARGET:
                spans = tokens.spans[list(run)]
                targets.append({TEXT_OBJECTIVES[objective]: text[spans[0, 0] : spans[-1, 1]]})
        examples.append({"caption": text, "masked": seen, "targets": targets})
    return examples


def _sample(count: int, most: int) -> Indices:
    """Draw from all over the corpus, but from few enough shards that their indexes load in moments."""
    order = PairOrder(count, seed=0, block_pairs=64, window_pairs=256 * 64)
    return order.pairs_at(np.arange(min(count, most))) if count else np.empty(0, np.int64)


def _regions_of(shards: Shards, images: Indices) -> Iterator[Regions]:
    for start in range(0, len(images), _IMAGES_READ_TOGETHER):
        yield from shards.regions_of(images[start : start + _IMAGES_READ_TOGETHER])


def _percentiles(values: ArrayLike) -> dict[str, float]:
    shares = {"p1": 0.01, "p5": 0.05, "median": 0.5, "p95": 0.95, "p99": 0.99}
    return {name: round(float(np.quantile(np.asarray(values), share)), 4) for name, share in shares.items()}


def _spread(values: ArrayLike) -> dict[str, float]:
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    quantiles = np.quantile(np.asarray(values), list(shares.values()), method="inverted_cdf").tolist()
    return {"mean": round(float(np.mean(np.asarray(values))), 2), **dict(zip(shares, quantiles, strict=True))}


def check_cut_texts(texts: Sequence[str], model: StoredModel, run: Run, what: str) -> None:
    """Refuse to cut a tenth of the texts, unless the user chose the limit. `what` is such as "questions"."""
    sample, limit = texts[:: 1 + len(texts) // (_SAMPLE + 1)], model.config.max_tokens
    if (share := model.tokenizer.count_cut(sample, limit) / max(1, len(sample))) >= _MANY_CUT:
        problem = f"about {share:.0%} of the {what} are cut at model.max_tokens = {limit}"
        if run.checkpoint or "model.max_tokens" in run.user_keys:
            log.warning(problem)
        else:
            enough = np.quantile(model.tokenizer.encode(sample, _UNCUT).lengths, 0.99, method="higher")
            refuse(f"{problem}; give --model.max_tokens {enough} to keep nearly all, or {limit} to cut them")


def check_pairs(
    model: StoredModel, run: Run, shards: Shards, negatives_at: Callable[[Indices], Mask], key: str
) -> None:
    """Refuse many cut captions, and too few negatives if any are wanted. `key` is the shards' setting."""
    try:
        texts = [graph["text"] for graph in sample_graphs(shards, _SAMPLE)]
    except InputError:  # damage is for the run to count or report, when it gets there
        texts = []
    check_cut_texts(texts, model, run, f"captions of {key}")
    found = negatives_at(np.arange(_SAMPLE))
    if found.sum() < _FEW_NEGATIVES * found.size:
        refuse(
            f"{key} has {'too few' if found.any() else 'no'} negatives, as its captions read alike or are"
            " of one image, so matching can be neither learnt nor measured on it"
        )
