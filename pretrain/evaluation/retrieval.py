"""Image and text retrieval. The model reads both at once, so every pair of a pool needs its own pass."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pretrain.common.tensors import require_finite
from pretrain.engine.ranks import Ranks
from pretrain.model.backbone import ErnieVil
from pretrain.model.packing import Indices, PackedIndex, pack_regions, pack_text, usual_grid_step
from pretrain.model.tokenizer import Tokenizer
from pretrain.shards.format import text_hash
from pretrain.shards.order import PairOrder
from pretrain.shards.reader import Shards

CAPTIONS_PER_IMAGE = 5
_TOPS = (1, 5, 10)


class Matcher(Protocol):
    """A pretrained model, or one fine-tuned for retrieval."""

    config: Any
    tokenizer: Tokenizer
    backbone: ErnieVil

    def on_device(self, inputs: Any) -> Any: ...

    def matching_odds(
        self, words: Tensor, visual: Tensor, text_layout: PackedIndex, visual_layout: PackedIndex
    ) -> Tensor: ...


def retrieve(
    model: Matcher, shards: Shards, ranks: Ranks, *, pool: int, seed: int, batch_size: int
) -> dict[str, Any]:
    images, captions = _choose_pool(shards, pool, seed)
    texts_of = [[graph["text"] for graph in shards.graphs_of(numbers)] for numbers in captions]
    texts = [text for own in texts_of for text in own[:CAPTIONS_PER_IMAGE]]
    scores = score_all(model, texts, shards, images, ranks, batch_size)
    relevant = _relevance(texts, texts_of, shards.digests_of(images))
    return {
        "retrieval_pool": {"images": len(images), "captions": len(texts)},
        "image_retrieval": recalls(scores, relevant),
        "text_retrieval": recalls(scores.T, relevant.T),
    }


def recalls(scores: Tensor, relevant: Tensor) -> dict[str, float]:
    """The share of rows with a relevant column among their best few. A tie counts against it."""
    best = scores.masked_fill(~relevant, -math.inf).amax(1, keepdim=True)
    rivals = ((scores >= best) & ~relevant).sum(1)
    return {f"r{top}": (rivals < top).double().mean().item() for top in _TOPS}


@torch.no_grad()
def score_all(
    model: Matcher,
    texts: Sequence[str],
    shards: Shards,
    images: Indices,
    ranks: Ranks,
    batch_size: int,
) -> Tensor:
    """The log-odds of a match, [texts, images], on every rank. The ranks share the texts.

    A batch is one text against a block of images, so what precedes co-attention is computed once for each.
    """
    grid_step = usual_grid_step()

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
            regions = pack_regions(
                shards.regions_of(images[block]), model.config.image_token, grid_step=grid_step
            )
            features, boxes, visual_layout = model.on_device(regions)
            visual = model.backbone.region_embedding(features.float(), boxes)
            for row, words in own.items():
                scores[row, block[0] : block[-1] + 1] = model.matching_odds(
                    words.repeat(len(block), 1), visual, layout_of(len(words), len(block)), visual_layout
                )
                bar.update(len(block))
    return require_finite(ranks.sum(scores).cpu())


def _choose_pool(shards: Shards, size: int, seed: int) -> tuple[Indices, list[range]]:
    """Random images among those that have captions, and the numbers of these."""
    order, found = PairOrder(shards.image_count, seed), dict[int, range]()
    for start in range(0, shards.image_count, size):
        images = order.pairs_at(np.arange(start, min(start + size, shards.image_count))).tolist()
        found |= {image: own for image, own in zip(images, shards.captions_of(images), strict=True) if own}
        if len(found) >= size:
            break
    return np.array(list(found)[:size]), list(found.values())[:size]


def _relevance(texts: Sequence[str], texts_of: Sequence[Sequence[str]], digests: Sequence[int]) -> Tensor:
    """[texts, images]: whether the image, or a copy of its photograph, has a caption like the text."""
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
