"""Foil benchmarks: the model must score a caption above a foil that differs in a word or two."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, AliasPath, Field, StringConstraints, TypeAdapter

from pretrain.common.accuracy import accuracy, is_ahead
from pretrain.common.errors import InputError
from pretrain.common.files import validating
from pretrain.common.rng import Indices, Stream, derange
from pretrain.corpora.text import head_of, read_document
from pretrain.engine.ranks import Ranks
from pretrain.inference.loop import with_progress
from pretrain.inference.scorer import Scorer
from pretrain.inference.table import log_odds_of
from pretrain.model.embedder import Embedder, Siglip
from pretrain.model.stored import StoredModel
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

_FEWEST_VOTES = 2  # of VALSE's three annotators; its authors call the other items invalid
# By the key that tells each from the later ones.
_BENCHMARKS = {"caption2": "sugarcrepe_pp", "negative_caption": "sugarcrepe", "foil": "valse"}

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass
class Item:
    """An image, its caption, and a foil of that caption."""

    image: Annotated[_Text, Field(validation_alias=AliasChoices("filename", "image_file"))]
    foil: Annotated[_Text, Field(validation_alias=AliasChoices("negative_caption", "foil"))]
    caption: _Text
    caption2: _Text | None = None
    """SugarCrepe++'s paraphrase, which must score above the foil too."""
    votes: Annotated[int, Field(validation_alias=AliasPath("mturk", "caption"))] = _FEWEST_VOTES


Categories = dict[tuple[str, str], list[Item]]
"""The items, by benchmark and category."""


def read_foils(paths: Sequence[Path]) -> Categories:
    """Read files, and all the JSON files under folders."""
    categories: Categories = {}
    for path in paths:
        if not (files := sorted(path.rglob("[!.]*.json")) if path.is_dir() else [path]):
            raise InputError(f"{path}: holds no .json files")
        for file in files:
            benchmark, items = _read_category(file)
            if categories.setdefault((benchmark, file.stem), items) != items:
                raise InputError(f"{file}: another file of {benchmark} has this name")
    return categories


def _read_category(path: Path) -> tuple[str, list[Item]]:
    content = read_document(path, "utf-8") if head_of(path, "utf-8").lstrip()[:1] in "[{" else None
    entries: Any = dict(enumerate(content)) if isinstance(content, list) else content
    first = next(iter(entries.values()), None) if isinstance(entries, dict) else None
    for key, benchmark in _BENCHMARKS.items():
        if isinstance(first, dict) and key in first:
            with validating(path):
                items = TypeAdapter(dict[int | str, Item]).validate_python(entries)
            if key == "caption2" and (lacking := [name for name in items if not items[name].caption2]):
                raise InputError(f"{path}: {lacking[0]}: has no caption2")
            return benchmark, [item for item in items.values() if item.votes >= _FEWEST_VOTES]
    raise InputError(
        f"{path}: is not of SugarCrepe, SugarCrepe++ or VALSE: it is no JSON with negative_caption or foil"
    )


def score_foils(
    model: Scorer, shards: Shards, categories: Categories, ranks: Ranks, *, seed: int, batch_size: int
) -> dict[str, Any]:
    """Score each benchmark as a whole and by category, on the images of `shards`.

    `foils` is by the matching head, and `vectors_foils` and `encoder_foils` are by a cosine.
    """
    names = list(dict.fromkeys(item.image for items in categories.values() for item in items))
    resolver = ImageResolver(shards)
    image_of = dict(zip(names, resolver.find(names, "--foils", missing_ok=True).tolist(), strict=True))
    kept = [(key, item) for key in categories for item in categories[key] if image_of[item.image] >= 0]
    images = np.array([image_of[item.image] for _, item in kept])
    if len(set(images)) < 2:
        raise InputError(f"--foils: {shards} has only one of its images, and shuffling them takes two")

    shown = np.stack([images, derange(images, seed, Stream.SHUFFLED_IMAGE)], 1).tolist()
    texts = [(item.foil, item.caption, item.caption2 or item.caption) for _, item in kept]
    pairs = [(image, text) for both, own in zip(shown, texts, strict=True) for image in both for text in own]
    scores = {"foils": _odds(model, shards, pairs, ranks, batch_size).reshape(len(kept), 2, 3)}
    if model.has_vectors:
        scores |= _cosines(model, shards, shown, texts, ranks, batch_size)
    chances = np.array([1 / 3 if item.caption2 else 1 / 2 for _, item in kept])

    places: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, ((benchmark, category), _) in enumerate(kept):
        for name in dict.fromkeys(["overall", category]):
            places[benchmark][name].append(place)

    def by_benchmark(scores: NDArray[np.float32]) -> dict[str, Any]:
        hits = is_ahead(scores[..., 1:].min(2), scores[..., 0])
        return {
            benchmark: {name: _metrics(hits[own], chances[own], images[own]) for name, own in groups.items()}
            for benchmark, groups in places.items()
        }

    return {
        **{key: by_benchmark(each) for key, each in scores.items()},
        **model.training_images.overlap(resolver, images),
        "missing_images": list(image_of.values()).count(-1),
        "cut_texts": model.tokenizer.count_cut({text for _, text in pairs}, model.config.max_tokens),
    }


def _odds(
    model: StoredModel, shards: Shards, pairs: list[tuple[int, str]], ranks: Ranks, batch_size: int
) -> NDArray[np.float32]:
    """Compute each pair's log-odds. Texts with equal tokens share one, so that rounding picks no winner."""
    texts = list(dict.fromkeys(text for _, text in pairs))
    ids, lengths, _ = model.tokenizer.encode(texts, model.config.max_tokens)
    firsts: dict[bytes, str] = {}
    tokens = np.split(ids, np.cumsum(lengths)[:-1])
    alike = {text: firsts.setdefault(own.tobytes(), text) for text, own in zip(texts, tokens, strict=True)}
    distinct = list(dict.fromkeys((image, alike[text]) for image, text in pairs))
    found, unreadable = log_odds_of(model, distinct, shards, ranks, batch_size)
    if unreadable:
        raise InputError(f"{shards}: is damaged at images of --foils, and figures without them would mislead")
    odds = dict(zip(distinct, found, strict=True))
    return np.array([odds[image, alike[text]] if ranks.is_main else 0 for image, text in pairs], np.float32)


def _cosines(
    model: Scorer,
    shards: Shards,
    shown: list[list[int]],
    texts: Sequence[Sequence[str]],
    ranks: Ranks,
    batch_size: int,
) -> dict[str, NDArray[np.float32]]:
    """Compare each item's two images with its three texts, by the model's vectors and by its encoder's."""
    embedders: dict[str, Embedder] = {"vectors_foils": model}
    if model.extractor.vector_width:
        embedders["encoder_foils"] = Siglip(model.extractor)
    own = np.array_split(np.arange(len(texts)), ranks.count)[ranks.rank]
    found: dict[str, list[NDArray[np.float32]]] = {key: [] for key in embedders}
    starts = range(0, len(own), batch_size)
    for start in with_progress(starts, len(starts), "batch", ranks):
        items = own[start : start + batch_size]
        images = shards.regions_of([image for item in items for image in shown[item]])
        words = [text for item in items for text in texts[item]]
        stored = model.encoder_vectors(words, shards.caption_vectors_of([shown[item][0] for item in items]))
        for key, embedder in embedders.items():
            seen = embedder.vectors_of_regions(images).unflatten(0, (-1, 2)).numpy()
            read = embedder.vectors_of_texts(words, stored).unflatten(0, (-1, 3)).numpy()
            found[key] += list(seen @ read.swapaxes(1, 2))  # in NumPy, which autocast does not round
    return {
        key: np.array([item for part in ranks.gather(each) for item in part]) for key, each in found.items()
    }


def _metrics(hits: NDArray[np.bool_], chances: NDArray[np.float64], images: Indices) -> dict[str, Any]:
    metrics: dict[str, Any] = {"items": len(hits), "images": len(set(images))}
    for suffix, own in zip(("", "_shuffled"), hits.T, strict=True):
        metrics |= accuracy(f"accuracy{suffix}", own, chances, images)
        metrics[f"interval{suffix}"] = metrics[f"accuracy{suffix}_interval"]
    return metrics
