"""Searching and classifying images: by their vectors, or pair by pair with the matching head."""

import heapq
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.engine.ranks import Ranks
from pretrain.inference.images import Images
from pretrain.inference.index import VECTORS_FILE, Index
from pretrain.inference.indexing import embed_in_parts
from pretrain.inference.scorer import Scorer
from pretrain.inference.table import Entry, PairTable
from pretrain.model.embedder import Embedder
from pretrain.model.pairs import match_odds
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
        queries = queries.to(self.ranks.device)
        for numbers, vectors in self._parts():
            with torch.autocast(queries.device.type, enabled=False):  # bf16's few values would tie
                cosines = queries @ vectors.to(queries.device).T
            if not cosines.sum().isfinite():
                assert isinstance(self.source, Index)  # computed vectors were checked
                raise self.source.damaged(VECTORS_FILE)
            yield numbers.to(queries.device), cosines

    def names(self) -> Iterator[str]:
        return (
            self.source.names() if isinstance(self.source, Index) else (r.name for r in self.source.records())
        )

    def nearest(self, queries: Tensor, top: int) -> list[list[Hit]]:
        """Find the `top` most similar images of each query, best first, in one pass over the vectors."""
        best = torch.full(
            (len(queries), min(top, self.source.image_count)), -torch.inf, device=self.ranks.device
        )
        found = torch.full_like(best, -1, dtype=torch.long)
        for numbers, cosines in self.similarities(queries):
            if len(improved := (cosines > best[:, -1:]).any(1).nonzero()[:, 0]):
                # A stable sort keeps equal images in their order, however the rows were cut into parts.
                both = torch.cat([best[improved], cosines[improved]], 1)
                order = both.argsort(dim=1, descending=True, stable=True)[:, : best.shape[1]]
                best[improved] = both.gather(1, order)
                found[improved] = torch.cat([found[improved], numbers.expand(len(both), -1)], 1).gather(
                    1, order
                )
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
        names = enumerate(self.names())

        def rows() -> Iterator[tuple[str, str, float]]:
            for numbers, cosines in self.similarities(queries):
                shares, winners = (scale * cosines).softmax(0).max(0)
                for image, winner, share in zip(
                    numbers.tolist(), winners.tolist(), shares.tolist(), strict=True
                ):
                    yield next(name for number, name in names if number == image), labels[winner], share

        return rows()

    def _parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(self.source, Index):
            with warnings.catch_warnings(action="ignore"):  # that the mapped file is read-only
                vectors = torch.from_numpy(self.source.vectors())
            # One buffer for all, as the pages of a new one can cost ten times the product.
            buffer = torch.empty(_ROWS_AT_ONCE, vectors.shape[1], device=self.ranks.device)
            is_missing = np.zeros(len(vectors), bool)
            is_missing[self.source.manifest.missing_rows] = True
            for start in range(0, len(vectors), _ROWS_AT_ONCE):
                rows = vectors[start : start + _ROWS_AT_ONCE]
                numbers = torch.arange(start, start + len(rows))
                if (missing := is_missing[start : start + len(rows)]).any():
                    numbers, rows = numbers[~missing], rows[~missing]
                yield numbers, buffer[: len(rows)].copy_(rows)
            return
        self.unreadable = count = self.source.image_count
        for part in embed_in_parts(self.model, self.source, np.arange(count), self.ranks, self.batch_size):
            self.unreadable -= len(part.images)
            yield torch.from_numpy(part.images), torch.from_numpy(part.vectors)
        if self.unreadable == count:
            raise InputError(f"{self.source}: none of its {count:,} images could be read")
        _warn_of_unreadable(self.unreadable, count)


def search_by_matching(
    model: Scorer, texts: Sequence[str], images: Images, ranks: Ranks, batch_size: int, top: int
) -> list[list[Hit]]:
    """Find each text's best images by the matching head alone, which takes a pass for every pair."""
    count = images.image_count
    table = PairTable(
        (Entry(image, text, {}) for text in texts for image in range(count)), images, numbered=True
    )
    _warn_of_unreadable(
        table.predict(model, match_odds, images, ranks, batch_size)["unreadable_images"], count
    )
    results, found = table.results(), []
    for _ in texts:
        own = enumerate(islice(results, count))
        hits = (Hit(image, odds=odds.item()) for image, odds in own if odds is not None)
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
    pairs = [(text, hit) for text, own in zip(texts, found, strict=True) for hit in own]
    if not pairs:
        return
    hits = [hit for _, hit in pairs]
    numbers = _numbers_among(images, hits, index) if index else [hit.number for hit in hits]
    entries = (Entry(number, text, {}) for number, (text, _) in zip(numbers, pairs, strict=True))
    table = PairTable(entries, images, numbered=True)
    if lacking := table.predict(model, match_odds, images, ranks, batch_size)["rows_without_result"]:
        raise InputError(
            f"{images}: has no regions for {lacking:,} of the {len(pairs):,} images that were found"
        )
    for hit, odds in zip(hits, table.results(), strict=True):
        hit.odds = None if odds is None else odds.item()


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


def _names_at(source: Index | Images, numbers: set[int]) -> dict[int, str]:
    if isinstance(source, Index):
        return source.names_at(numbers)
    return {number: record.name for number, record in enumerate(source.records()) if number in numbers}
