"""What all extractors share: their weights, their input, and running over many photographs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from torch import Tensor

from pretrain.errors import InputError
from pretrain.regions.images import load_image
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.tensor_files import WEIGHTS_FILE

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_CHUNK_IMAGES = 64

# A file, or a function that decodes a photograph from elsewhere, such as a tar.
Photograph = Path | Callable[[], Image.Image]


class _Resized(NamedTuple):
    pixels: np.ndarray  # [H, W, 3], uint8
    original_size: tuple[int, int]


def weights_folder(weights: str) -> Path:
    if Path(weights).is_dir():
        return Path(weights)
    return Path(snapshot_download(weights, allow_patterns=["config.json", WEIGHTS_FILE]))


class Extractor(ABC):
    info: ExtractorInfo
    batch_size: int
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def __init__(self) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @abstractmethod
    def resize(self, image: Image.Image) -> Image.Image: ...

    @abstractmethod
    def regions_of(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> list[Regions]:
        """Run the network on normalised pixels, [images, 3, height, width]."""

    def extract(self, photographs: Sequence[Photograph]) -> Iterator[Regions | InputError]:
        """For each photograph in order, its regions or the reason why it cannot be read."""
        with ThreadPoolExecutor() as decoders:
            upcoming = decoders.map(self._load, photographs[:_CHUNK_IMAGES])
            for end in range(_CHUNK_IMAGES, len(photographs) + _CHUNK_IMAGES, _CHUNK_IMAGES):
                chunk = list(upcoming)
                upcoming = decoders.map(self._load, photographs[end : end + _CHUNK_IMAGES])
                yield from self._extract_chunk(chunk)

    def _load(self, photograph: Photograph) -> _Resized | InputError:
        try:
            image = load_image(photograph) if isinstance(photograph, Path) else photograph()
        except InputError as error:
            return error
        return _Resized(np.asarray(self.resize(image)), image.size)

    def _extract_chunk(self, chunk: list[_Resized | InputError]) -> list[Regions | InputError]:
        results: dict[int, Regions | InputError] = {}
        # Padding would make an image's regions depend on its batch mates, so only equal shapes meet.
        by_shape = defaultdict(list)
        for number, item in enumerate(chunk):
            if isinstance(item, InputError):
                results[number] = item
            else:
                by_shape[item.pixels.shape].append((number, item))
        for group in by_shape.values():
            for start in range(0, len(group), self.batch_size):
                numbers, images = zip(*group[start : start + self.batch_size], strict=True)
                results.update(zip(numbers, self._extract_batch(images), strict=True))
        return [results[number] for number in range(len(chunk))]

    @torch.inference_mode()
    def _extract_batch(self, images: Sequence[_Resized]) -> list[Regions]:
        pixels = torch.from_numpy(np.stack([image.pixels for image in images])).to(self.device)
        mean, std = torch.tensor([self.mean, self.std], device=self.device)
        channels_last = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
        return self.regions_of(channels_last, [image.original_size for image in images])
