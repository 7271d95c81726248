"""Images of some shards, each with a caption, its graph and perhaps its photograph."""

import base64
import io
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from PIL import Image

from pretrain.common.errors import InputError
from pretrain.objectives.config import NODE_KINDS
from pretrain.regions.types import Regions
from pretrain.report.samples import first_synonym, photographs_of
from pretrain.sharding.photographs import Photographs
from pretrain.shards.reader import GraphJson, Shards

_LONG_SIDE = 560


class Thing(NamedTuple):
    name: str
    attributes: list[str]


class Example(NamedTuple):
    number: int
    name: str
    jpeg: str | None
    """In base 64."""
    regions: Regions
    labels: list[str]
    """The extractor's class of each region, if it has classes."""
    graph: GraphJson

    def marked_caption(self) -> list[tuple[str, str]]:
        """Its stretches in order, each with the kind of node that it belongs to, or none."""
        text = self.graph["text"]
        kinds = [""] * len(text)
        for kind in reversed(NODE_KINDS):
            for node in self.graph[f"{kind}s"]:
                for start, end in node["spans"]:
                    kinds[start:end] = [kind] * (end - start)
        stretches = groupby(zip(text, kinds, strict=True), key=lambda pair: pair[1])
        return [("".join(letter for letter, _ in stretch), kind) for kind, stretch in stretches]

    def facts(self) -> list[tuple[Thing] | tuple[Thing, str, Thing]]:
        """Each relationship between its two objects, and then the objects that are in none."""
        things = [Thing(node["name"], []) for node in self.graph["objects"]]
        for attribute in self.graph["attributes"]:
            things[attribute["object"]].attributes.append(attribute["name"])
        edges = self.graph["relationships"]
        linked = {edge[role] for edge in edges for role in ("subject", "object")}
        return [
            *((things[edge["subject"]], edge["name"], things[edge["object"]]) for edge in edges),
            *((thing,) for number, thing in enumerate(things) if number not in linked),
        ]


def choose_examples(shards: Shards, photographs: Photographs | None, count: int) -> list[Example]:
    """The first images that have a caption. Shards are shuffled, so that is a fair choice."""
    examples = list(islice(_examples(shards, photographs), count))
    if not examples:
        raise InputError(f"{photographs}: holds none of the captioned photographs of {shards}")
    return examples


def _examples(shards: Shards, photographs: Photographs | None) -> Iterator[Example]:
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
    photograph.thumbnail((_LONG_SIDE, _LONG_SIDE))
    photograph.info.clear()  # a comment in the file is not the page's to pass on
    photograph.save(content := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()
