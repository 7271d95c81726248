"""Batches of resized images, with their true objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretrain.common.rng import Stream, below, hash_keys, permute
from pretrain.corpora.layouts.coco_boxes import upright_boxes
from pretrain.detector.examples import Example
from pretrain.regions.bottom_up.network import PIXEL_MEAN, PIXEL_STD, resized
from pretrain.regions.bottom_up.proposals import Size
from pretrain.regions.images import ORIENTATION, load_image

LOSSES = ("anchor", "anchor_box", "class", "box", "attribute")


class GroundTruth(NamedTuple):
    """The ground truth of one or more images: N objects."""

    boxes: Tensor  # [N, 4], in the resized image's pixels
    classes: Tensor  # [N]
    attributes: Tensor  # [N, A], whether it has each


class DetectorBatch(NamedTuple):
    """B padded images, with their true objects."""

    pixels: Tensor  # [B, H, W, 3], uint8, padded below and on the right
    sizes: list[Size]
    objects: GroundTruth
    """The objects of all images, end to end."""
    object_counts: list[int]
    keys: list[int]
    """The seed of each image's random draws."""
    counts: dict[str, int]

    def normalised(self) -> Tensor:
        mean = torch.tensor(PIXEL_MEAN, device=self.pixels.device)
        return ((self.pixels / 255 - mean) / PIXEL_STD).permute(0, 3, 1, 2)

    def truths(self) -> Iterator[GroundTruth]:
        return map(GroundTruth, *(part.split(self.object_counts) for part in self.objects))


@dataclass
class DetectorBatches:
    """Makes the batch for some positions of the stream of examples."""

    examples: Sequence[Example]
    image_size: int
    attribute_count: int
    seed: int | None = None
    """For training: shuffles each epoch. Without it, the images come in order."""
    flip: bool = False

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, positions: NDArray[np.int64]) -> DetectorBatch:
        epochs, numbers = np.divmod(positions, len(self))
        if self.seed is not None:
            numbers = permute(numbers, len(self), self.seed, Stream.IMAGE_ORDER, epochs)
        keys = hash_keys(self.seed or 0, positions)
        flips = self.flip & (below(2, keys, Stream.FLIP) == 1)
        images, truths = zip(*map(self._load, numbers, flips), strict=True)

        pixels = np.zeros((len(images), *np.max([image.shape for image in images], 0)), np.uint8)
        for padded, image in zip(pixels, images, strict=True):
            padded[: image.shape[0], : image.shape[1]] = image
        return DetectorBatch(
            torch.from_numpy(pixels),
            [(image.shape[1], image.shape[0]) for image in images],
            GroundTruth(*map(torch.cat, zip(*truths, strict=True))),
            [len(truth.classes) for truth in truths],
            keys.tolist(),
            dict.fromkeys(LOSSES, len(images)),
        )

    def _load(self, number: int, flip: bool) -> tuple[NDArray[np.uint8], GroundTruth]:
        example = self.examples[number]
        image, boxes = load_image(example.file), torch.tensor(example.boxes)
        if example.drawn_size and (orientation := image.info[ORIENTATION]) != 1:
            sizes = example.drawn_size, image.size
            # Where the sizes do not tell, the boxes are taken to be in the stored pixels.
            boxes = torch.tensor(upright_boxes(boxes.tolist(), *sizes, orientation, str(example.file), True))
        pixels = np.asarray(image := resized(image, self.image_size))
        if flip:
            pixels, boxes[:, [0, 2]] = pixels[:, ::-1], 1 - boxes[:, [2, 0]]
        attributes = torch.zeros(len(boxes), self.attribute_count, dtype=torch.bool)
        attributes[*torch.tensor(example.attributes).T] = True
        classes = torch.tensor(example.classes).long()
        return pixels, GroundTruth(boxes * torch.tensor(image.size * 2), classes, attributes)
