"""A report's examples: an image with its caption and graph, and what a model guesses for their masks."""

import base64
import io
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from pretrain.common.errors import InputError
from pretrain.model.packing import Indices, pack_regions, pack_text
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.prompts import likeliest
from pretrain.model.tokenizer import Tokens
from pretrain.objectives.config import NODE_KINDS, TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.masking import NO_TARGET, TOKEN, MaskedText, mask_regions, mask_text
from pretrain.regions.types import Regions
from pretrain.report.samples import first_synonym, photographs_of
from pretrain.sharding.images import ImageFiles
from pretrain.shards.reader import GraphJson, Shards

_LONG_SIDE = 560

_GUESSES = 3
_SEED = 0
_DRAWS = 16


class GraphObject(NamedTuple):
    """An object of a scene graph, with its attributes."""

    name: str
    attributes: list[str]


class Example(NamedTuple):
    """An image of some shards, with its first caption."""

    number: int
    name: str
    jpeg: str | None
    """Its pixels in base 64, if its file was found."""
    regions: Regions
    labels: list[str]
    """The extractor's class of each region, if it has classes."""
    graph: GraphJson

    def marked_caption(self) -> list[tuple[str, str]]:
        """Its segments in order, each with the kind of node that it belongs to, or none."""
        text = self.graph["text"]
        kinds = [""] * len(text)
        for kind in reversed(NODE_KINDS):
            for node in self.graph[f"{kind}s"]:
                for start, end in node["spans"]:
                    kinds[start:end] = [kind] * (end - start)
        segments = groupby(zip(text, kinds, strict=True), key=lambda pair: pair[1])
        return [("".join(letter for letter, _ in segment), kind) for kind, segment in segments]

    def facts(self) -> list[tuple[GraphObject] | tuple[GraphObject, str, GraphObject]]:
        """Each relationship between its two objects, and then the objects that are in none."""
        objects = [GraphObject(node["name"], []) for node in self.graph["objects"]]
        for attribute in self.graph["attributes"]:
            objects[attribute["object"]].attributes.append(attribute["name"])
        edges = self.graph["relationships"]
        linked = {edge[role] for edge in edges for role in ("subject", "object")}
        return [
            *((objects[edge["subject"]], edge["name"], objects[edge["object"]]) for edge in edges),
            *((node,) for number, node in enumerate(objects) if number not in linked),
        ]


def choose_examples(shards: Shards, photographs: ImageFiles | None, count: int) -> list[Example]:
    """The first images that have a caption. Shards are shuffled, so that is a fair choice."""
    examples = list(islice(_examples(shards, photographs), count))
    if not examples:
        raise InputError(f"{photographs}: holds none of the captioned photographs of {shards}")
    return examples


def _examples(shards: Shards, photographs: ImageFiles | None) -> Iterator[Example]:
    unseen = ((image, record, None) for image, record in enumerate(shards.records()))
    for image, record, photograph in photographs_of(shards, photographs) if photographs else unseen:
        if captions := shards.captions_of([image])[0]:
            regions = shards.regions(image)
            names = shards.extractor.class_names
            classes = [] if regions.class_ids is None else regions.likeliest_classes(names).tolist()
            labels = [first_synonym(names, number) for number in classes]
            jpeg = inline_jpeg(photograph) if photograph else None
            yield Example(image, record.name, jpeg, regions, labels, shards.graph(captions[0]))


def inline_jpeg(photograph: Image.Image) -> str:
    """Shrink an image, and encode it for a data URL."""
    photograph.thumbnail((_LONG_SIDE, _LONG_SIDE))
    photograph.info.clear()  # a comment in the file is not the page's to pass on
    photograph.save(content := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()


class Target(NamedTuple):
    """A masked token or region, and the probabilities of the likeliest guesses."""

    objective: str
    truth: str
    guesses: dict[str, float]


class Guesses(NamedTuple):
    """What one model makes of one example."""

    match: float
    """The probability of a match, with nothing masked."""
    seen: list[tuple[str, str]]
    """The caption as the model saw it, in segments, each with the objective that it is a target of."""
    tokens: list[Target]
    regions: dict[int, Target]
    """By the region's number. Those of a model without region classes have no guesses."""


def guess(model: PretrainingModel, objectives: ObjectivesConfig, example: Example) -> Guesses:
    """Mask an example as `objectives` would in training, and run the model on it."""
    tokenizer, images, image_token = model.tokenizer, [example.regions], model.config.image_token
    tokens = tokenizer.encode([example.graph["text"]], model.config.max_tokens)
    position, masked = _informative_masks(model, objectives, example, tokens)
    targets = masked.objectives != NO_TARGET
    counts = np.array([len(example.regions.boxes)])
    chosen, hidden = mask_regions(counts, position, _SEED, objectives.rate("region"))
    predictions = model.infer(
        pack_text(masked.ids, tokens.lengths, targets), pack_regions(images, image_token, hidden, chosen)
    )

    words = [
        Target(
            TEXT_OBJECTIVES[masked.objectives[row]],
            tokenizer.spelling(tokens.ids[row]),
            likeliest(logits, tokenizer.spelling, _GUESSES),
        )
        for row, logits in zip(np.flatnonzero(targets), predictions.tokens, strict=True)
    ]
    class_name = partial(first_synonym, model.extractor.class_names)
    regions = {
        region: Target("region", example.labels[region], likeliest(logits, class_name, _GUESSES))
        if example.labels
        else Target("region", "", {})
        for region, logits in zip(np.flatnonzero(chosen).tolist(), predictions.regions, strict=True)
    }
    seen = _seen(model, example.graph["text"], tokens, masked)
    return Guesses(model.match(example.regions, example.graph["text"]), seen, words, regions)


def _informative_masks(
    model: PretrainingModel, objectives: ObjectivesConfig, example: Example, tokens: Tokens
) -> tuple[Indices, MaskedText]:
    """Draw a few masks, and pick the first that hides a node, or else any token."""

    def worth(draw: tuple[Indices, MaskedText]) -> tuple[bool, bool]:
        hidden = draw[1].objectives[draw[1].ids == model.tokenizer.mask_id]
        return bool((hidden != TOKEN).any()), bool(len(hidden))

    positions = example.number * _DRAWS + np.arange(_DRAWS)[:, None]
    draws = (
        (position, mask_text([example.graph], tokens, position, _SEED, objectives, model.tokenizer))
        for position in positions
    )
    return max(draws, key=worth)


def _seen(model: PretrainingModel, text: str, tokens: Tokens, masked: MaskedText) -> list[tuple[str, str]]:
    segments, done = [], 0
    for row in np.flatnonzero(masked.objectives != NO_TARGET):
        start, end = tokens.spans[row]
        replacement = model.tokenizer.spelling(masked.ids[row])
        segments += [(text[done:start], ""), (replacement, TEXT_OBJECTIVES[masked.objectives[row]])]
        done = end
    return [*segments, (text[done : tokens.spans[:, 1].max()], "")]
