"""Batches of phrases, whose candidates are the regions of their images."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from finetune.batches import ExampleBatches, scan_regions
from finetune.data import Examples
from finetune.grounding.files import CORNERS, IMAGE_SIZE, Expression
from finetune.model import is_hit
from pretrain.common.accuracy import Metrics, percent
from pretrain.common.errors import CommandError, InputError
from pretrain.common.migrations import is_legacy_run
from pretrain.common.rng import Indices
from pretrain.common.tensors import nan_unless_finite
from pretrain.corpora.layouts.coco_boxes import Corners, ignores_exif, lies_within, upright_boxes
from pretrain.corpora.records import MAX_DAMAGED_SHARE, too_many
from pretrain.engine.task import Forward
from pretrain.inference.outputs import write_table
from pretrain.model.filler import filled_inputs, input_sizes
from pretrain.model.packing import Packer, RegionInput, TextInput
from pretrain.report.runs import Phrase, write_phrases
from pretrain.shards.damage import DAMAGE_COUNTER
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

HIT = 0.5
"""A box is right if its intersection over union with the true one is at least this."""
_COCO_TRAINING = re.compile("train201[47]")

Size = tuple[int, int]


class Candidates(NamedTuple):
    """The boxes that an expression chooses among, and the true one, in an upright image of `size`."""

    size: Size
    boxes: NDArray[np.float64]  # [K, 4]
    truth: Corners
    overlaps: NDArray[np.float64]  # [K], with the true box

    def box(self, candidate: Tensor) -> Corners:
        left, top, right, bottom = self.boxes[int(candidate)].round(2).tolist()
        return left, top, right, bottom


class _StoredImage(NamedTuple):
    size: Size
    boxes: NDArray[np.float32]
    orientation: int


class GroundingBatch(NamedTuple):
    """B phrases with their images, each of which has up to K candidate boxes."""

    text: TextInput
    regions: RegionInput
    numbers: Tensor  # [B], of the examples
    targets: Tensor  # [B, K]: a candidate's overlap with the true box, or 0 if that is no hit
    counts: dict[str, int]

    def sizes(self) -> dict[str, int]:
        return input_sizes(self.text, self.regions)

    def filled(self, capacity: Mapping[str, int]) -> Self:
        text, regions = filled_inputs(self.text, self.regions, capacity)
        targets = F.pad(self.targets, (0, _candidate_cells(regions) - self.targets.shape[1]))
        return self._replace(text=text, regions=regions, targets=targets)


class GroundingBatches(ExampleBatches[Expression]):
    """Expressions with their candidates. Creating it reads each image once, and checks the true boxes."""

    run: Path | None = None
    """The run whose report shows a few of the choices."""

    def __init__(
        self, shards: Shards, packer: Packer, examples: Examples[Expression], seed: int | None = None
    ) -> None:
        found = list(_candidates_of(examples, shards))
        if errors := [each for each in found if isinstance(each, InputError)]:
            if len(errors) == len(found):
                raise errors[0]
            if excess := too_many(len(errors), len(found), MAX_DAMAGED_SHARE):
                raise InputError(f"{errors[0]} ({len(errors):,} such expressions {excess})")
            log.warning(f"leaving out {len(errors):,} expressions whose box cannot be placed: {errors[0]}")
        is_kept = [isinstance(each, Candidates) for each in found]
        super().__init__(shards, packer, examples.where(is_kept), seed)
        self.candidates = [each for each in found if isinstance(each, Candidates)]
        self.left_out = len(errors)

    def __getitem__(self, positions: Indices) -> GroundingBatch:
        numbers, images, replaced = self.read(positions)
        text, regions = self.packer.pack([self.items[n].text for n in numbers], images, all_regions=True)
        targets = np.zeros((len(numbers), _candidate_cells(regions)), np.float32)
        for row, number in zip(targets, numbers, strict=True):
            overlap = self.candidates[number].overlaps
            row[: len(overlap)] = overlap * (overlap >= HIT)
        counts = {"grounding": len(numbers), DAMAGE_COUNTER: replaced}
        return GroundingBatch(text, regions, torch.from_numpy(numbers), torch.from_numpy(targets), counts)

    def predict_batch(self, model: Forward, batch: GroundingBatch) -> Tensor:
        """Choose a candidate for each phrase. A row is its probability, its number, and whether it hits."""
        scores = model(batch.text, batch.regions)
        columns = [*scores.softmax(1).max(1), is_hit(scores, batch.targets > 0)]
        return nan_unless_finite(torch.stack(columns, 1), scores)

    def score(self, predictions: Tensor) -> Metrics:
        if self.run:
            with suppress(CommandError, OSError):  # a run that may only be read is scored all the same
                write_phrases(self.run, map(self._phrase, range(len(self)), predictions[:, 1]))
        metrics = percent("accuracy", predictions[:, 2], self.chances, self.examples.originals)
        metrics |= {"ceiling": self.ceiling, "expressions": len(self)}
        if self.left_out:
            metrics["expressions_left_out"] = self.left_out
        if self.detector_saw_boxes():
            metrics["detector_saw_the_boxes"] = True
        return metrics

    def write(self, predictions: Tensor, path: Path) -> None:
        """Write a table that `read_expressions` takes. A lone candidate has no probability."""
        rows = []
        for item, own, (share, chosen, _) in zip(self.items, self.candidates, predictions, strict=True):
            probability = round(float(share), 4) if len(own.boxes) > 1 else None
            rows.append([item.id, item.image, item.text, *own.box(chosen), probability, *own.size])
        write_table(path, ["id", "image", "phrase", *CORNERS, "probability", *IMAGE_SIZE], rows)

    @cached_property
    def chances(self) -> NDArray[np.float64]:
        """The share of each expression's candidates that are hits."""
        return np.array([(each.overlaps >= HIT).sum() / max(1, len(each.boxes)) for each in self.candidates])

    @property
    def ceiling(self) -> float:
        """The accuracy of always choosing the best candidate, in percent."""
        return round(100 * float((self.chances > 0).mean()), 2)

    def detector_saw_boxes(self) -> bool:
        """Whether DETR found the candidates, in RefCOCO's images or any others that it was trained on."""
        extractors = (manifest.extractor for manifest in self.shards.manifests)
        if not any(each.name == "detr" and not each.given_boxes for each in extractors):
            return False
        names = (self.examples.resolver.lookup.records[image].name for image in set(self.images.tolist()))
        return any(item.from_instances for item in self.items) or any(map(_COCO_TRAINING.search, names))

    def _phrase(self, row: int, chosen: Tensor) -> Phrase:
        name, own = self.examples.resolver.lookup.records[self.images[row]].name, self.candidates[row]
        return Phrase(name, own.size, self.items[row].text, own.truth, own.box(chosen))


def _candidate_cells(regions: RegionInput) -> int:
    return regions.layout.output_grid.occupied.shape[1] - 1


def _candidates_of(examples: Examples[Expression], shards: Shards) -> Iterator[Candidates | InputError]:
    """Yield each expression's candidates, or an error if it is unclear how its box turns with its image."""
    stored = dict(_stored_images(shards, np.unique(examples.images)))
    pairs = [(item, stored.get(image)) for item, image in zip(examples.items, examples.images, strict=True)]
    ignores = ignores_exif(
        (item.image_size, image.size, image.orientation) for item, image in pairs if image and item.image_size
    )
    for item, image in pairs:
        if not image:  # damaged, and the run may skip it
            yield Candidates((1, 1), np.empty((0, 4)), (0, 0, 0, 0), np.empty(0))
            continue
        size = drawn_size = item.image_size or image.size
        truth = _checked_box(item, size) if examples.labelled else (0, 0, 0, 0)
        if item.from_instances and not is_legacy_run():
            if (size[0] - size[1]) * (image.size[0] - image.size[1]) < 0:
                size = size[1], size[0]
            try:
                shares = [tuple(np.divide(truth, drawn_size * 2))]
                [turned] = upright_boxes(
                    shares, drawn_size, image.size, image.orientation, item.place, ignores
                )
                truth = truth if [turned] == shares else tuple(np.multiply(turned, size * 2).tolist())
            except InputError as error:
                if examples.labelled:
                    yield error
                    continue
        boxes = image.boxes * np.tile(np.divide(size, image.size), 2)
        yield Candidates(size, boxes, truth, overlaps(boxes, truth))


def _stored_images(shards: Shards, images: Indices) -> Iterator[tuple[int, _StoredImage]]:
    for image, regions in zip(images, scan_regions(shards, images, "reading candidates"), strict=True):
        if regions:
            width, height = regions.image_size.tolist()
            orientation = 1 if regions.orientation is None else regions.orientation.item()
            # Copied, or the view would keep the image's features in memory.
            yield image, _StoredImage((width, height), regions.boxes.copy(), orientation)


def _checked_box(expression: Expression, size: Size) -> Corners:
    box = expression.box
    assert box
    start = f"{expression.place}: the box with the corners {', '.join(f'{value:g}' for value in box)}"
    if box[2] <= box[0] or box[3] <= box[1]:
        raise InputError(f"{start} is empty")
    if max(box) < 2 and not expression.from_instances:
        raise InputError(f"{start} is in shares; give pixels")
    if not lies_within(box, size):
        hint = "" if expression.from_instances else "; one `box` cell is x, y, width, height, in those pixels"
        raise InputError(f"{start} lies outside its image of {size[0]} x {size[1]} pixels{hint}")
    return box


def overlaps(boxes: ArrayLike, others: ArrayLike) -> NDArray[np.float64]:
    """The intersection over union of boxes [..., 4], given as corners, with no pixel added to a side."""
    first, second = np.asarray(boxes, np.float64), np.asarray(others, np.float64)
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (first, second)) - shared
    return shared / np.where(union > 0, union, 1)
