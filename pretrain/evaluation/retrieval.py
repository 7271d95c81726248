"""Image and text retrieval: the recall at 1, 5 and 10 in pools of images with their captions.

A model with vectors ranks by their cosine, as `search` does. Any other needs a pass for every pair of a pool.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jsonargparse import Namespace
from torch import Tensor

from pretrain.common.accuracy import accuracy, chance_of_hit, count_ahead
from pretrain.common.errors import InputError
from pretrain.common.rng import Indices
from pretrain.common.tensors import require_finite
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Forward, Task
from pretrain.model.backbone import ErnieVil
from pretrain.model.packing import PackedIndex, pack_regions, pack_text, usual_grid_step
from pretrain.model.pairs import odds_of
from pretrain.model.tokenizer import Tokenizer
from pretrain.model.vectors import VectorHead, image_vectors, text_vectors
from pretrain.shards.format import caption_vectors, text_hash
from pretrain.shards.order import PairOrder
from pretrain.shards.reader import GraphJson, Shards

CAPTIONS_PER_IMAGE = 5
_TOPS = (1, 5, 10)
_DIRECTIONS = ("image_retrieval", "text_retrieval")


class Matcher(Protocol):
    """A model that scores how well a caption fits an image: pretrained, or fine-tuned for retrieval."""

    config: Any
    tokenizer: Tokenizer
    backbone: ErnieVil
    matching_decoder: Any
    vector_head: VectorHead | None

    def on_device(self, inputs: Any) -> Any: ...


class Pool(NamedTuple):
    """Images that compete with each other, and their captions."""

    images: Indices
    graphs: list[GraphJson]
    owners: Indices  # [captions], the image of each
    relevant: Tensor  # [captions, images]

    @property
    def texts(self) -> list[str]:
        return [graph["text"] for graph in self.graphs]


Scores = tuple[Tensor, Tensor]
"""A pool's scores for image retrieval, [captions, images], and for text retrieval, [images, captions]."""


def retrieval_settings(model: Matcher, options: Namespace) -> dict[str, int]:
    """The arguments of `retrieve` that a command's flags ask for."""
    if options.rerank and not model.vector_head:
        raise InputError(f"--rerank: {options.model} has no vectors, and ranks by its matching head already")
    pools = {"pool": options.retrieval_images, "pools": options.retrieval_pools or 1}
    return pools | {"rerank": options.rerank or 0, "seed": options.seed, "batch_size": options.batch_size}


def retrieve(
    model: Matcher,
    shards: Shards,
    ranks: Ranks,
    *,
    pool: int,
    seed: int,
    batch_size: int,
    pools: int = 1,
    rerank: int = 0,
) -> dict[str, Any]:
    """Compute the model's recalls over at most `pools` disjoint pools, and those of the shards' encoder.

    With `rerank`, that many of the vectors' best are ranked again with the matching head's help, and the
    recalls without that are given too.
    """
    chosen = choose_pools(shards, pool, seed, pools)
    captions = sum(len(each.graphs) for each in chosen) // len(chosen)
    sizes = {"images": len(chosen[0].images), "captions": captions}
    metrics = recalls(chosen, (_scores(model, shards, each, ranks, batch_size, rerank) for each in chosen))
    if rerank:
        sizes["reranked"] = rerank
        plain = recalls(chosen, (_scores(model, shards, each, ranks, batch_size, 0) for each in chosen))
        metrics |= {f"vectors_{direction}": own for direction, own in plain.items()}
    if shards.extractor.vector_width:
        of_encoder = recalls(chosen, (_encoder_scores(shards, each) for each in chosen))
        metrics |= {f"encoder_{direction}": own for direction, own in of_encoder.items()}
    return {"retrieval_pool": sizes | ({"pools": len(chosen)} if pools > 1 else {}), **metrics}


def add_recalls_to_validation(task: Task, model: Matcher, shards: Shards, batch_size: int) -> None:
    """Make a task's validation also give R@1 among 200 by the vectors, with its baselines."""
    mean_losses: Any = task.validate

    def validate(forward: Forward, ranks: Ranks) -> dict[str, float]:
        metrics = mean_losses(forward, ranks)
        # Every rank embeds the same pools, so all call the same layers, as ZeRO-3 needs.
        found = retrieve(model, shards, ranks, pool=200, seed=0, batch_size=batch_size, pools=5)
        metrics |= {f"{name}_r1": own["r1"] for name, own in found.items() if "r1" in own}
        return metrics | {f"{name}_r1_chance": found[name]["r1_chance"] for name in _DIRECTIONS}

    task.validate = validate


def choose_pools(shards: Shards, size: int, seed: int, most: int = 1) -> list[Pool]:
    """Draw disjoint pools of `size` captioned images: as many as are full, or else one of all there are."""
    found = list(islice(_captioned_images(shards, seed, size), size * most))
    starts = range(0, max(1, len(found) - size + 1), size)
    return [_pool(shards, found[start : start + size]) for start in starts]


def recalls(pools: Sequence[Pool], scores: Iterator[Scores]) -> dict[str, dict[str, Any]]:
    """Compute, in each direction, the share of queries with a relevant candidate among their best few."""
    by_text, by_image = [], []
    for pool, (of_texts, of_images) in zip(pools, scores, strict=True):
        by_text.append(_queries(of_texts, pool.relevant, pool.owners))
        by_image.append(_queries(of_images, pool.relevant.T, pool.images))
    metrics: dict[str, dict[str, Any]] = {direction: {} for direction in _DIRECTIONS}
    for own, queries in zip(metrics.values(), (by_text, by_image), strict=True):
        ahead, right, candidates, images = np.hstack(queries)
        for top in _TOPS:
            own |= accuracy(f"r{top}", ahead < top, chance_of_hit(right, candidates, top), images)
    return metrics


def _queries(scores: Tensor, relevant: Tensor, images: Indices) -> Indices:
    """For each query: its wrong candidates that are ahead, its right ones, all of them, and its image."""
    candidates = np.full(len(images), relevant.shape[1])
    table = np.stack([count_ahead(scores, relevant), relevant.sum(1), candidates, images])
    return table[:, table[1] < candidates]  # a query for which every candidate is right has no score


def _encoder_scores(shards: Shards, pool: Pool) -> Scores:
    """The cosines of the vectors that the shards store."""
    images = np.stack([shards.regions(image).vector for image in pool.images])  # type: ignore[misc]
    texts, seen = (F.normalize(torch.tensor(rows).float()) for rows in (caption_vectors(pool.graphs), images))
    cosines = texts @ seen.T
    return cosines, cosines.T


def _scores(model: Matcher, shards: Shards, pool: Pool, ranks: Ranks, batch_size: int, rerank: int) -> Scores:
    if not model.vector_head:
        odds = score_all(model, pool.texts, shards, pool.images, ranks, batch_size)
        return odds, odds.T
    cosines = _cosines(model, shards, pool, batch_size)
    if not rerank:
        return cosines, cosines.T
    logits = model.vector_head.scale().item() * cosines
    odds = score_all(model, pool.texts, shards, pool.images, ranks, batch_size)
    return _reranked(logits, odds, rerank), _reranked(logits.T, odds.T, rerank)


def _cosines(model: Matcher, shards: Shards, pool: Pool, batch_size: int) -> Tensor:
    images, texts = [], []
    for start in range(0, len(pool.images), batch_size):
        images.append(image_vectors(model, shards.regions_of(pool.images[start : start + batch_size])))
    for start in range(0, len(pool.graphs), batch_size):
        graphs = pool.graphs[start : start + batch_size]
        stored = caption_vectors(graphs) if shards.extractor.vector_width else None
        texts.append(text_vectors(model, [graph["text"] for graph in graphs], stored))
    return require_finite(torch.cat(texts).cpu() @ torch.cat(images).cpu().T)


def _reranked(logits: Tensor, odds: Tensor, count: int) -> Tensor:
    """Add the log-odds to each row's best `count` logits. The others get the lowest, and so stay behind."""
    best = logits.topk(min(count, logits.shape[1])).indices
    return logits + torch.full_like(odds, odds.min().item()).scatter(1, best, odds.gather(1, best))


@torch.no_grad()
def score_all(
    model: Matcher, texts: Sequence[str], shards: Shards, images: Indices, ranks: Ranks, batch_size: int
) -> Tensor:
    """The matching head's log-odds for every pair, [texts, images], on every rank. They share the texts.

    A batch is one text against a block of images, so what precedes co-attention is computed once for each.
    """
    grid_step, image_token = usual_grid_step(), model.config.image_token

    @cache
    def layout_of(length: int, copies: int) -> PackedIndex:
        repeated = pack_text(np.zeros(length * copies, np.int64), np.full(copies, length), None, grid_step)
        return model.on_device(repeated.layout)

    own = {}
    for row in range(ranks.rank, len(texts), ranks.count):
        ids, lengths, _ = model.tokenizer.encode([texts[row]], model.config.max_tokens)
        own[row] = model.backbone.encode_text(model.on_device(pack_text(ids, lengths, None, grid_step)))

    scores = torch.zeros(len(texts), len(images), device=ranks.device)
    with ranks.progress_bar(len(own) * len(images), "pair", desc="retrieval", leave=False) as bar:
        for block in np.array_split(np.arange(len(images)), math.ceil(len(images) / batch_size)):
            regions = pack_regions(shards.regions_of(images[block]), image_token, grid_step=grid_step)
            features, boxes, visual_layout = model.on_device(regions)
            visual = model.backbone.region_embedding(features.float(), boxes)
            for row, words in own.items():
                copies, text_layout = words.repeat(len(block), 1), layout_of(len(words), len(block))
                fused = model.backbone.fuse(copies, visual, text_layout, visual_layout).fused
                scores[row, block[0] : block[-1] + 1] = odds_of(model.matching_decoder, fused)
                bar.update(len(block))
    return require_finite(ranks.sum(scores).cpu())


def _captioned_images(shards: Shards, seed: int, block: int) -> Iterator[tuple[int, range]]:
    """Yield images in random order, with their captions' numbers, but none that a run skips as damaged."""
    order = PairOrder(shards.image_count, seed)
    for start in range(0, shards.image_count, block):
        images = order.pairs_at(np.arange(start, min(start + block, shards.image_count))).tolist()
        for image, own in zip(images, shards.captions_of(images), strict=True):
            if own and (not shards.allowance or all(shards.pairs_or_none([image] * len(own), own))):
                yield image, own


def _pool(shards: Shards, captioned: Sequence[tuple[int, range]]) -> Pool:
    images = np.array([image for image, _ in captioned])
    graphs_of = [shards.graphs_of(captions) for _, captions in captioned]
    queries = [graph for own in graphs_of for graph in own[:CAPTIONS_PER_IMAGE]]
    texts_of = [[graph["text"] for graph in own] for own in graphs_of]
    relevant = _relevance([graph["text"] for graph in queries], texts_of, shards.digests_of(images))
    owners = images.repeat([min(len(own), CAPTIONS_PER_IMAGE) for own in graphs_of])
    return Pool(images, queries, owners, relevant)


def _relevance(texts: Sequence[str], texts_of: Sequence[Sequence[str]], digests: Sequence[int]) -> Tensor:
    """Mark [texts, images] where the image, or a copy of it, has a caption like the text."""
    owners, copies = defaultdict[int, list[int]](list), defaultdict(list)
    for image, digest in enumerate(digests):
        copies[digest].append(image)
    for image, own in enumerate(texts_of):
        for text in own:
            owners[text_hash(text)] += copies[digests[image]] if digests[image] else [image]
    relevant = np.zeros((len(texts), len(texts_of)), bool)
    for row, text in enumerate(texts):
        relevant[row, owners[text_hash(text)]] = True
    return torch.from_numpy(relevant)
