"""The contrastive objective: in a group of pairs, each image must pick its caption, and the reverse.

A group is a fixed run of the stream's positions, so the loss does not depend on how a step is laid out.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.rng import Indices
from pretrain.engine.config import TrainConfig
from pretrain.engine.task import Term
from pretrain.model.vectors import StoredEmbeddings, Vectors
from pretrain.objectives.masking import Mask
from pretrain.regions.types import Regions
from pretrain.shards.format import caption_vectors, text_hash
from pretrain.shards.reader import GraphJson, Numbers, Shards


def fitting_group_size(most: int, train: TrainConfig, key: str) -> int:
    """The largest group of at most `most` pairs that divides a step. `key` is the setting of `most`."""
    batch, micro_batch = train.batch_size, train.micro_batch_size

    def largest(limit: int) -> int:
        return max(size for size in range(1, limit + 1) if batch % size == 0)

    size = largest(most)
    if 2 * size < min(most, batch):
        raise InputError(
            f"train.batch_size {batch} cannot be cut into equal groups of about {key} = {most} pairs;"
            f" use --train.batch_size {round(batch / most) * most}"
        )
    if size > micro_batch:
        smaller = f", or a new run with --{key} {largest(micro_batch)}, which learns the vectors less well"
        raise InputError(
            f"train.micro_batch_size {micro_batch} cannot hold a group of {size} pairs, which the contrastive"
            f" loss compares in one pass; use --train.micro_batch_size {size}, with"
            f" --train.activation_checkpointing true if memory is short{smaller * (largest(micro_batch) > 1)}"
        )
    return size


def contrastive_inputs(
    shards: Shards, numbers: Numbers, images: Sequence[Regions], graphs: Sequence[GraphJson], group_size: int
) -> tuple[StoredEmbeddings, Mask]:
    """What the vector head and the loss need for a batch of true pairs. `numbers` are those of `images`."""
    stored = StoredEmbeddings.of(images, caption_vectors(graphs) if shards.extractor.vector_width else ())
    return stored, negatives_in_groups(shards, numbers, [graph["text"] for graph in graphs], group_size)


def negatives_in_groups(shards: Shards, images: Numbers, texts: Sequence[str], group_size: int) -> Mask:
    """[images, texts]: whether a text is in the image's group, and is really not one of its captions.

    Text i is a caption of image i. One that reads like any caption of an image, or that belongs to a copy of
    it, is no negative.
    """
    groups, digests = np.arange(len(texts)) // group_size, np.array(shards.digests_of(images), np.uint64)
    own_hashes = shards.text_hashes_of(images)
    starts = np.cumsum([0, *map(len, own_hashes[:-1])])
    hashes = np.array([text_hash(text) for text in texts], np.uint64)
    reads_alike = np.logical_or.reduceat(np.concatenate(own_hashes)[:, None] == hashes, starts)
    is_copy = (digests[:, None] == digests) & (digests != 0)
    return (groups[:, None] == groups) & ~reads_alike & ~is_copy


def false_pairs(negatives: Mask, sets: Indices, group_size: int, rate: float) -> tuple[Indices, Indices]:
    """The images and the texts of matching's false pairs, which make up the share `rate` of all pairs.

    An image takes the next negative text of its group: the stream is shuffled, so that is a random one. It
    prefers its own shard set, as another corpus gives itself away by its style. With no negative, it keeps
    its own text.
    """
    count = len(negatives)
    places = np.arange(count)
    distances = (places - places[:, None]) % count + count * (sets[:, None] != sets)
    nearest = np.where(negatives, distances, 2 * count).argmin(1)
    images = places[places % group_size < round(group_size * rate / (1 - rate))]
    return images, np.where(negatives.any(1), nearest, places)[images]


def contrastive_term(vectors: Vectors, negatives: Tensor) -> Term:
    """The cross-entropy of both directions, averaged. A hit is a caption whose own image ranks first."""
    own = torch.arange(len(negatives), device=negatives.device)
    candidates = negatives | (own[:, None] == own)
    logits = vectors.scale * vectors.images @ vectors.texts.T
    of_images = _cross_entropy(logits, candidates, vectors.label_smoothing)
    of_texts = _cross_entropy(logits.T, candidates.T, vectors.label_smoothing)
    loss = (of_images + of_texts) / 2 + len(own) * vectors.penalty
    best_negative = logits.masked_fill(~negatives, -torch.inf).amax(0)
    return Term(loss, (logits.diagonal() > best_negative).sum(dtype=torch.float32))


def _cross_entropy(logits: Tensor, candidates: Tensor, smoothing: float) -> Tensor:
    """The summed loss of each row picking the diagonal. Smoothing is spread over its candidates alone."""
    mean = (logits * candidates).sum(1) / candidates.sum(1)
    target = (1 - smoothing) * logits.diagonal() + smoothing * mean
    return (logits.masked_fill(~candidates, -torch.inf).logsumexp(1) - target).sum()
