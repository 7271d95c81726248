"""Searching and classifying images: by their vectors, or pair by pair with the matching head."""

import heapq
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.engine.ranks import Ranks
from pretrain.inference.images import ImageFolderRegions, Images, claim_name, folder_names
from pretrain.inference.index import VECTORS_FILE, Index
from pretrain.inference.indexing import embed_in_parts
from pretrain.inference.scorer import Scorer
from pretrain.inference.table import log_odds_of
from pretrain.model.embedder import Embedder
from pretrain.sharding.images import ImageFolder
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

log = logging.getLogger(__name__)

# Few enough that their fp32 copy stays in a CPU's cache.
_ROWS_AT_ONCE = 512


@dataclass
class Hit:
    """An image that a query found."""

    number: int
    name: str = ""
    similarity: float | None = None
    odds: float | None = None
    """The matching head's log-odds."""

    @property
    def score(self) -> str:
        """What it was ranked by, as text."""
        return f"{self.as_row()['match']:.2%}" if self.similarity is None else f"{self.similarity:.4f}"

    def as_row(self) -> dict[str, Any]:
        row: dict[str, Any] = {"image": self.name}
        if self.similarity is not None:
            row["similarity"] = round(self.similarity, 6)
        if self.odds is not None:
            row["match"] = torch.tensor(self.odds).sigmoid().item()
        return row


@dataclass
class ImageVectors:
    """The vectors of the images to search: read from an index, or else computed on the way."""

    model: Embedder
    source: Index | Images
    ranks: Ranks
    batch_size: int
    unreadable: int = 0

    def similarities(self, queries: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the numbers of a few images at a time, [N], and their cosines with the queries, [Q, N]."""
        source, queries = self.source, queries.to(self.ranks.device)
        for numbers, vectors in self._read(source) if isinstance(source, Index) else self._compute(source):
            with torch.autocast(queries.device.type, enabled=False):  # bf16's few values would tie
                cosines = queries @ vectors.to(queries.device).T
            if isinstance(source, Index) and not cosines.sum().isfinite():  # computed vectors were checked
                raise source.damaged(VECTORS_FILE)
            yield numbers.to(queries.device), cosines

    def nearest(self, queries: Tensor, top: int) -> list[list[Hit]]:
        """Find the `top` most similar images of each query, best first, in one pass over the vectors."""
        top = min(top, self.source.image_count)
        best = torch.full((len(queries), top), -torch.inf, device=self.ranks.device)
        found = torch.full_like(best, -1, dtype=torch.long)
        for numbers, cosines in self.similarities(queries):
            if len(improved := (cosines > best[:, -1:]).any(1).nonzero()[:, 0]):
                # A stable sort keeps equal images in their order, however the rows were cut into parts.
                scores = torch.cat([best[improved], cosines[improved]], 1)
                images = torch.cat([found[improved], numbers.expand(len(scores), -1)], 1)
                order = scores.argsort(dim=1, descending=True, stable=True)[:, :top]
                best[improved], found[improved] = scores.gather(1, order), images.gather(1, order)
        names = _names_at(self.source, set(found.flatten().tolist()))
        return [
            [Hit(number, names[number], cosine) for number, cosine in zip(*own, strict=True) if number >= 0]
            for own in zip(found.tolist(), best.clamp(-1, 1).tolist(), strict=True)
        ]

    def classify(self, labels: Sequence[str], template: str) -> Iterator[tuple[str, str, float]]:
        """Give each image's name, its likeliest label, and that label's share of the softmax."""
        prompts = [template.replace("{}", label.replace("_", " ")) for label in labels]
        queries, scale = torch.from_numpy(self.model.embed_texts(prompts)), self.model.logit_scale
        _check_distinct(labels, queries)
        names = enumerate(_names_of(self.source))
        for numbers, cosines in self.similarities(queries):
            shares, winners = (scale * cosines).softmax(0).max(0)
            for image, winner, share in zip(numbers.tolist(), winners.tolist(), shares.tolist(), strict=True):
                yield next(name for number, name in names if number == image), labels[winner], share

    def _read(self, index: Index) -> Iterator[tuple[Tensor, Tensor]]:
        with warnings.catch_warnings(action="ignore"):  # that the mapped file is read-only
            vectors = torch.from_numpy(index.vectors())
        # One buffer for all, as the pages of a new one can cost ten times the product.
        buffer = torch.empty(_ROWS_AT_ONCE, vectors.shape[1], device=self.ranks.device)
        is_missing = np.zeros(len(vectors), bool)
        is_missing[index.manifest.missing_rows] = True
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = vectors[start : start + _ROWS_AT_ONCE]
            numbers = torch.arange(start, start + len(rows))
            if (missing := is_missing[start : start + len(rows)]).any():
                numbers, rows = numbers[~missing], rows[~missing]
            yield numbers, buffer[: len(rows)].copy_(rows)

    def _compute(self, images: Images) -> Iterator[tuple[Tensor, Tensor]]:
        self.unreadable = count = images.image_count
        for part in embed_in_parts(self.model, images, np.arange(count), self.ranks, self.batch_size):
            self.unreadable -= len(part.images)
            yield torch.from_numpy(part.images), torch.from_numpy(part.vectors)
        if self.unreadable == count:
            raise InputError(f"{images}: none of its {count:,} images could be read")
        _warn_of_unreadable(self.unreadable, count)


def search_by_matching(
    model: Scorer, texts: Sequence[str], images: Images, ranks: Ranks, batch_size: int, top: int
) -> list[list[Hit]]:
    """Find each text's best images by the matching head alone, which takes a pass for every pair."""
    count = images.image_count
    pairs = ((image, text) for text in texts for image in range(count))
    results, unreadable = log_odds_of(model, pairs, images, ranks, batch_size)
    _warn_of_unreadable(unreadable, count)
    found = []
    for _ in texts:
        own = enumerate(islice(results, count))
        hits = (Hit(image, odds=odds) for image, odds in own if odds is not None)
        found.append(heapq.nlargest(top, hits, key=attrgetter("odds")))
    names = _names_at(images, {hit.number for own in found for hit in own})
    return [[replace(hit, name=names[hit.number]) for hit in own] for own in found]


def add_matches(
    model: Scorer,
    texts: Sequence[str],
    found: Sequence[Sequence[Hit]],
    images: Images,
    ranks: Ranks,
    batch_size: int,
    index: Index | None,
) -> None:
    """Give each text's hits their `odds`, on the main rank. They were found in `index`, or in `images`."""
    if not (hits := [hit for own in found for hit in own]):
        return
    numbers = _numbers_among(images, hits, index) if index else [hit.number for hit in hits]
    pairs = zip(numbers, (text for text, own in zip(texts, found, strict=True) for _ in own), strict=True)
    results, unreadable = log_odds_of(model, pairs, images, ranks, batch_size)
    if unreadable:
        raise InputError(f"{images}: has no regions for {unreadable:,} of the images that were found")
    for hit, odds in zip(hits, results, strict=True):
        hit.odds = odds


def check_namesakes(model: Embedder, hits: Sequence[Hit], index: Index, folder: Path) -> None:
    """Refuse to show `folder`'s image for a hit that only shares its name."""
    names = index.keys()["name"]
    if namesakes := [hit for hit in hits if np.count_nonzero(names == names[hit.number]) > 1]:
        _numbers_among(ImageFolderRegions(ImageFolder(folder, True), model.lazy_extractor), namesakes, index)


def _numbers_among(images: Images, hits: Sequence[Hit], index: Index) -> list[int]:
    """Find an index's hits by name, and check their bytes, as two folders may use one name."""
    numbers = ImageResolver(images).find([hit.name for hit in hits], index).tolist()
    stored = index.keys()["content"]
    for hit, digest in zip(hits, images.digests_of(numbers), strict=True):
        if digest != stored.item(hit.number):
            raise InputError(f"{images}: its {hit.name} is another image than the one in {index}")
    return numbers


def rerank(hits: list[Hit], count: int, logit_scale: float) -> list[Hit]:
    """Order the first `count` hits by the sum of both logits, as `evaluate --rerank` does."""
    best = sorted(hits[:count], key=lambda hit: -logit_scale * (hit.similarity or 0) - (hit.odds or 0))
    return best + hits[count:]


def _warn_of_unreadable(unreadable: int, count: int) -> None:
    if unreadable:
        log.warning(f"{unreadable:,} of the {count:,} images cannot be read, and are left out")


def _check_distinct(labels: Sequence[str], vectors: Tensor) -> None:
    """Refuse two labels that the tokenizer reads alike, as the first would always win."""
    alike = (vectors.double() @ vectors.double().T > 1 - 1e-6).triu(1).nonzero().tolist()
    for first, second in alike[:1]:
        raise InputError(f"the labels {labels[first]!r} and {labels[second]!r} read the same to this model")


def _names_of(source: Index | Images) -> Iterator[str]:
    if isinstance(source, Index):
        return source.names()
    names = (record.name for record in source.records())
    may_repeat = isinstance(source, Shards) and len(source.folders) > 1
    return map(claim_name, names, folder_names(source), repeat(set())) if may_repeat else names


def _names_at(source: Index | Images, numbers: set[int]) -> dict[int, str]:
    if isinstance(source, Index):
        return source.names_at(numbers)
    return {number: name for number, name in enumerate(_names_of(source)) if number in numbers}
