"""Expressions joined to their images in the shards, whose regions are the candidates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from finetune.examples import ImageFinder
from finetune.grounding.files import Expression
from finetune.grounding.metric import overlaps, percent_hit
from pretrain.common.errors import InputError
from pretrain.corpora.layouts.coco_boxes import Corners, lies_within
from pretrain.report.phrases import Phrase
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards

_READ_TOGETHER = 256


@dataclass
class Example:
    expression: Expression
    image: int
    image_size: tuple[int, int]
    candidates: NDArray[np.float64]
    """[K, 4], in the same pixels as the expression's box. None, for a damaged image that a run skips."""

    @cached_property
    def overlaps(self) -> NDArray[np.float64]:
        """Of each candidate with the true box."""
        return overlaps(self.candidates, self.expression.box or (0, 0, 0, 0))

    def box(self, candidate: int) -> Corners:
        left, top, right, bottom = self.candidates[candidate].round(2).tolist()
        return left, top, right, bottom


def join(
    expressions: Sequence[Expression], finder: ImageFinder, source: Path, *, labelled: bool = True
) -> list[Example]:
    """Reads each image's regions once. With `labelled`, every expression needs a box inside its image."""
    images = finder.find([each.image for each in expressions], source, [each.place for each in expressions])
    frames = dict(_frames(finder.shards, np.unique(images)))
    scaled: dict[tuple[int, tuple[int, int]], NDArray[np.float64]] = {}
    examples = []
    for expression, image in zip(expressions, images.tolist(), strict=True):
        if image not in frames:
            examples.append(Example(expression, image, (1, 1), np.empty((0, 4))))
            continue
        own_size, boxes = frames[image]
        size = expression.image_size or own_size
        if labelled:
            _check_box(expression, size)
        if (image, size) not in scaled:
            scaled[image, size] = boxes * np.tile(np.divide(size, own_size), 2)
        examples.append(Example(expression, image, size, scaled[image, size]))
    return examples


def images_of(examples: Sequence[Example]) -> Indices:
    return np.array([example.image for example in examples], np.int64)


def ceiling(examples: Sequence[Example]) -> float:
    """The accuracy of always choosing the best candidate, in percent."""
    return percent_hit([example.overlaps.max(initial=0) for example in examples])


def scores_of(examples: Sequence[Example], chosen: Sequence[int]) -> dict[str, float]:
    reached = [example.overlaps[candidate] for example, candidate in zip(examples, chosen, strict=True)]
    return {"accuracy": percent_hit(reached), "ceiling": ceiling(examples)}


def phrases_of(examples: Sequence[Example], chosen: Sequence[int], finder: ImageFinder) -> Iterator[Phrase]:
    """For the report."""
    for example, candidate in zip(examples, chosen, strict=True):
        record, expression = finder.lookup.records[example.image], example.expression
        assert expression.box
        name = record.file or record.id
        yield Phrase(name, example.image_size, expression.phrase, expression.box, example.box(candidate))


def _frames(
    shards: Shards, images: Indices
) -> Iterator[tuple[int, tuple[tuple[int, int], NDArray[np.float64]]]]:
    for start in tqdm(range(0, len(images), _READ_TOGETHER), "reading candidates", leave=False, disable=None):
        some = images[start : start + _READ_TOGETHER].tolist()
        for image, regions in zip(some, shards.regions_or_none(some), strict=True):
            if regions:
                width, height = regions.image_size.tolist()
                yield image, ((width, height), regions.boxes.astype(np.float64))


def _check_box(expression: Expression, size: tuple[int, int]) -> None:
    if not (box := expression.box):
        raise InputError(
            f"{expression.place}: has no box; give the columns x1, y1, x2, y2, or x, y, width, height,"
            " or the last four in one column named box"
        )
    corners = ", ".join(f"{value:g}" for value in box)
    if box[2] <= box[0] or box[3] <= box[1]:
        raise InputError(f"{expression.place}: the box with the corners {corners} is empty")
    if max(box) < 2 and not expression.image_size:
        raise InputError(f"{expression.place}: the box with the corners {corners} is in shares; give pixels")
    if not lies_within(box, size):
        hint = "" if expression.image_size else "; one `box` cell is x, y, width, height, in those pixels"
        raise InputError(
            f"{expression.place}: the box with the corners {corners} lies outside its photograph"
            f" of {size[0]} x {size[1]} pixels{hint}"
        )
