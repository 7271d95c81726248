"""A report's examples: images with their captions, graphs and phrases, and each run's guesses for them."""

import base64
import io
import logging
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jsonargparse import Namespace
from PIL import Image

from pretrain.common.errors import InputError
from pretrain.common.model_card import with_short_places
from pretrain.common.rng import Indices
from pretrain.corpora.records import Record
from pretrain.evaluation.measures import model_for
from pretrain.model.arguments import likeliest
from pretrain.model.packing import pack_regions, pack_text
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.tokenizer import Tokens
from pretrain.objectives.config import NODE_KINDS, TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.masking import NO_TARGET, TOKEN, MaskedText, mask_regions, mask_text
from pretrain.recipes.schema import PretrainingData
from pretrain.regions.types import Regions
from pretrain.report.runs import Phrase, RunRecord, read_phrases
from pretrain.report.samples import first_synonym, found_photographs, photographs_of
from pretrain.sharding.images import ImageFiles
from pretrain.shards.reader import GraphJson, Shards

log = logging.getLogger(__name__)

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
        """Cut the caption into segments, each with the kind of node that it belongs to, or none."""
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
    """Choose the first images that have a caption. Shards are shuffled, so that is a fair choice."""
    examples, names = list[Example](), shards.extractor.class_names
    unseen = ((image, record, None) for image, record in enumerate(shards.records()))
    for image, record, photograph in photographs_of(shards, photographs) if photographs else unseen:
        if captions := shards.captions_of([image])[0]:
            regions, jpeg = shards.regions(image), _inline_jpeg(photograph) if photograph else None
            classes = [] if regions.class_ids is None else regions.likeliest_classes(names).tolist()
            labels = [first_synonym(names, number) for number in classes]
            examples.append(Example(image, record.name, jpeg, regions, labels, shards.graph(captions[0])))
        if len(examples) == count:
            break
    if not examples:
        raise InputError(f"{photographs}: holds none of the captioned photographs of {shards}")
    return examples


def _inline_jpeg(photograph: Image.Image) -> str:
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
    """One model's predictions for one example."""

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


class Gallery:
    """A report's examples and phrases, each run's guesses, and notes on what is missing."""

    def __init__(self, runs: Sequence[RunRecord], photographs: ImageFiles | None, options: Namespace) -> None:
        self.source = self.role = ""
        """The examples' shards, and what they were to a run, if they are its own."""
        self.examples: list[Example] = []
        self.guesses: list[tuple[RunRecord, list[Guesses]]] = []
        self.notes: list[str] = []
        pretrained = [run for run in runs if run.kind == "Pretraining"]
        if pretrained and options.examples:
            self._add_examples(pretrained, photographs, options)
        self.phrases = _phrases(runs, photographs, options.examples)
        if options.examples and (options.shards or photographs) and not (pretrained or self.phrases):
            log.warning("no examples: only pretraining runs, and grounding runs with a validation, have them")

    def _add_examples(
        self, runs: list[RunRecord], photographs: ImageFiles | None, options: Namespace
    ) -> None:
        """Choose examples and run each model on them. A fault is an error only in the shards of --shards."""
        try:
            shards, self.role = (Shards(options.shards), "") if options.shards else _own_shards(runs[0])
            shards.check_fit_for_pretraining()
        except InputError as error:
            if options.shards:
                raise
            self._note(f"no examples: {error}; name shards with --shards")
            return
        self.source = with_short_places(str(shards))
        self.examples = choose_examples(shards, photographs, options.examples)

        for run in runs:
            if not (folder := run.newest_model()):
                self._note(f"no guesses of {run.name}: it has saved no checkpoint yet")
                continue
            try:
                model = model_for(folder, shards, options.allow_other_extractor)
            except InputError as error:
                if options.shards and folder.exists():  # a live run may just have replaced that checkpoint
                    raise
                self._note(f"no guesses of {run.name}: {error}")
                continue
            objectives = run.section("objectives", ObjectivesConfig)
            self.guesses.append((run, [guess(model, objectives, example) for example in self.examples]))

    def _note(self, text: str) -> None:
        log.warning(text)
        self.notes.append(with_short_places(text))


def _phrases(
    runs: Sequence[RunRecord], photographs: ImageFiles | None, count: int
) -> dict[int, list[tuple[Phrase, str | None]]]:
    """Read each run's phrases, by its number, each with its image in base 64 if that was found."""
    found = {run.number: own for run in runs if (own := read_phrases(run.folder, count))}
    records = [Record(phrase.image) for own in found.values() for phrase in own]
    pictures = found_photographs(records, photographs) if records and photographs else []
    jpegs = {record.id: _inline_jpeg(picture) for _, record, picture in pictures}
    return {number: [(phrase, jpegs.get(phrase.image)) for phrase in own] for number, own in found.items()}


def _own_shards(run: RunRecord) -> tuple[Shards, str]:
    """Open a run's local shards, and say what they were to it. Only `--shards` may contact a server."""
    data = run.section("data", PretrainingData)
    folders = data.validation_shards or data.shards
    if not all(isinstance(folder, Path) for folder in folders):
        raise InputError(f"the shards of {run.name} are remote")
    role = "validation" if data.validation_shards else "training"
    return Shards(folders), f", the {role} data of {run.name}"
