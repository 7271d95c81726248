"""What all extractors share: their weights, their input, and running over many images."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from pretrain.common.devices import own_device
from pretrain.common.environment import Launch
from pretrain.common.errors import CommandError, InputError
from pretrain.regions.images import ORIENTATION, load_image
from pretrain.regions.types import ExtractorInfo, Regions, RelativeBoxes, Vector, top_classes

log = logging.getLogger(__name__)

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# In batches: how far an image looks for others of its shape, and how far the decoders run ahead.
_SEARCHED, _DECODED = 6, 8
_LARGEST_QUIET_ENLARGEMENT = 2.5
_FROZEN_EPSILON = 1e-5  # transformers' frozen norms do not say theirs

# A file, or a function that decodes an image from elsewhere, such as a tar.
ImageLoader = Path | Callable[[], Image.Image]


@dataclass
class _Pending:
    """A decoded and resized image, which waits for its regions."""

    pixels: np.ndarray  # [H, W, 3], uint8
    original_size: tuple[int, int]
    boxes: RelativeBoxes | None
    orientation: int
    regions: Regions | None = None


class Extractor(ABC):
    """A network that turns images into regions. This base class decodes, batches and normalises them.

    On a GPU, a subclass's networks run under fp16 autocast: call `float()` on what they return.
    Raise `FloatingPointError` for an overflow that the regions themselves would not show.
    """

    info: ExtractorInfo
    batch_size: int
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    logit_scale = 1.0
    """What turns the cosine of its vectors into a logit, if `info.vector_width` says that it has any."""

    def __init__(self) -> None:
        self.device = own_device(may_share=True)
        self.half_precision = self.device.type == "cuda"
        self._has_warned_of_size = False
        has_idle_gpus = torch.cuda.device_count() > 1 and not Launch.from_environment().launched
        if self.device.type == "cuda" and has_idle_gpus:
            log.info("using one GPU; `torchrun --nproc_per_node gpu -m pretrain shard ...` uses them all")

    @abstractmethod
    def resize(self, image: Image.Image) -> Image.Image: ...

    @abstractmethod
    def regions_of(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> list[Regions]:
        """Run the network on normalised pixels, [images, 3, height, width]."""

    @abstractmethod
    def regions_at(
        self, pixels: Tensor, original_sizes: list[tuple[int, int]], boxes: list[Tensor]
    ) -> list[Regions]:
        """Compute a region for each given box, in order: x1, y1, x2, y2 in [0, 1], [N, 4] an image."""

    def embed_texts(self, texts: Sequence[str]) -> Iterator[Vector]:
        """Yield the vector of each text, to be compared with `Regions.vector`."""
        raise InputError(f"the extractor {self.info} has no text tower")

    def extract(
        self, images: Sequence[ImageLoader], boxes: Sequence[RelativeBoxes] = ()
    ) -> Iterator[Regions | InputError]:
        """Yield, for each image in order, its regions or the reason why it cannot be read."""
        # Threads will do, as Pillow decodes and resizes without the interpreter's lock.
        with ThreadPoolExecutor() as decoders:
            upcoming = (
                decoders.submit(self._load, loader, boxes[number] if boxes else None)
                for number, loader in enumerate(images)
            )
            window = deque(islice(upcoming, _DECODED * self.batch_size))
            while window:
                first = window[0].result()
                yield first if isinstance(first, InputError) else self._finish(first, window)
                window.popleft()
                window.extend(islice(upcoming, 1))

    def _load(self, loader: ImageLoader, boxes: RelativeBoxes | None) -> _Pending | InputError:
        try:
            image = load_image(loader) if isinstance(loader, Path) else loader()
        except InputError as error:
            return error
        return _Pending(np.asarray(self.resize(image)), image.size, boxes, image.info.get(ORIENTATION, 1))

    def _finish(self, first: _Pending, window: deque[Future[_Pending | InputError]]) -> Regions:
        """Run `first` in a batch of nearby images of its shape: padding would change their regions."""
        while first.regions is None:
            nearby = (future.result() for future in islice(window, _SEARCHED * self.batch_size))
            waiting = (image for image in nearby if isinstance(image, _Pending) and image.regions is None)
            alike = (image for image in waiting if image.pixels.shape == first.pixels.shape)
            self._attempt(list(islice(alike, self.batch_size)))
        return first.regions

    def _attempt(self, batch: list[_Pending]) -> None:
        """Give the images their regions, or leave them waiting and change what kept them from it."""
        try:
            results = self._run(batch)
            if not all(regions.is_finite() for regions in results):
                raise FloatingPointError
        except torch.OutOfMemoryError as error:
            if len(batch) == 1:
                raise CommandError(
                    f"{self.device} has too little free memory for one image;"
                    " free some and run again to resume, or start over with a smaller --image_size"
                ) from error
            self.batch_size = len(batch) // 2
            log.warning("%s ran out of memory; going on in batches of %d", self.device, self.batch_size)
        except FloatingPointError as error:
            if not self.half_precision:
                raise InputError(
                    f"the weights of {self.info} give values that are not finite in fp16"
                ) from error
            self.half_precision = False
            log.warning("%s overflows in half precision; going on in fp32", self.info)
        else:
            for image, regions in zip(batch, results, strict=True):
                image.regions = regions
                if image.orientation != 1:
                    regions.orientation = np.array([image.orientation], np.int32)
                self._warn_if_small(image)

    @torch.inference_mode()
    def _run(self, batch: list[_Pending]) -> list[Regions]:
        stacked = torch.from_numpy(np.stack([image.pixels for image in batch])).to(self.device)
        mean, std = torch.tensor([self.mean, self.std], device=self.device)
        pixels = ((stacked / 255 - mean) / std).permute(0, 3, 1, 2)  # stays channels-last in memory
        sizes = [image.original_size for image in batch]
        # Not bf16, whose 8 bits would move a box by several pixels.
        with torch.autocast(self.device.type, torch.float16, enabled=self.half_precision):
            if batch[0].boxes is None:
                return self.regions_of(pixels, sizes)
            return self.regions_at(pixels, sizes, [pixels.new_tensor(image.boxes) for image in batch])

    def _warn_if_small(self, image: _Pending) -> None:
        (width, height), (new_height, new_width, _) = image.original_size, image.pixels.shape
        enlargement = min(new_width / width, new_height / height)
        if enlargement > _LARGEST_QUIET_ENLARGEMENT and not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning(
                f"an image of {width} x {height} pixels was enlarged to the {new_width} x {new_height} that"
                f" {self.info.name} expects, so its regions may be poor; others like it will not be reported"
            )


class DetectingExtractor(Extractor):
    """An extractor that finds its own boxes: the confident ones, but from `min_boxes` to `max_boxes`."""

    def __init__(self, min_boxes: int, max_boxes: int) -> None:
        super().__init__()
        if min_boxes > max_boxes:
            raise InputError(f"--min_boxes {min_boxes} is more than --max_boxes {max_boxes}")
        self.min_boxes, self.max_boxes = min_boxes, max_boxes
        self.batch_size = 8 if self.device.type == "cuda" else 1

    def settings(self, weights: str, image_size: int) -> dict[str, Any]:
        counts = {"min_boxes": self.min_boxes, "max_boxes": self.max_boxes}
        return {"weights": weights, "image_size": image_size, **counts}


def pool_boxes(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """Average a [D, H, W] map under each box in [0, 1], a cell counting by its area inside the box."""

    def shares(start: Tensor, end: Tensor, cells: int) -> Tensor:
        edges = torch.linspace(0, 1, cells + 1, device=boxes.device)
        # A box without extent reads the cell that it lies in.
        start = start.clamp(max=1 - 1e-4)
        end = torch.maximum(end, start + 1e-4)
        overlap = (torch.minimum(end[:, None], edges[1:]) - torch.maximum(start[:, None], edges[:-1])).relu()
        return overlap / overlap.sum(1, keepdim=True)

    _, height, width = feature_map.shape
    x1, y1, x2, y2 = boxes.unbind(1)
    weights = shares(y1, y2, height)[:, :, None] * shares(x1, x2, width)[:, None, :]
    return weights.flatten(1) @ feature_map.flatten(1).T


def regions_from(
    image_size: tuple[int, int], boxes: Tensor, features: Tensor, probabilities: Tensor | None, whole: Tensor
) -> Regions:
    """Convert what a network gave for boxes in [0, 1] to the stored form."""
    ids, shares = (None, None) if probabilities is None else top_classes(probabilities.cpu().numpy())
    return Regions(
        np.array(image_size, np.int32),
        (boxes.cpu().numpy() * (*image_size, *image_size)).astype(np.float32),
        features.half().cpu().numpy(),
        ids,
        shares,
        pooled=whole.half().cpu().numpy(),
    )


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each batch norm into the convolution registered right before it, in place, for inference."""
    for parent in list(network.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            # Not their subclasses, some of which standardise the weights or add an activation.
            is_norm = type(norm) is nn.BatchNorm2d or type(norm).__name__.endswith("FrozenBatchNorm2d")
            if type(conv) is nn.Conv2d and is_norm:
                _fold(conv, norm)
                setattr(parent, name, nn.Identity())


def _fold(conv: nn.Conv2d, norm: Any) -> None:
    epsilon = getattr(norm, "eps", _FROZEN_EPSILON)
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, epsilon, norm.weight, norm.bias
    )
