"""Extractors without detection: a vision encoder's last feature map, pooled to a grid."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.files import sha256_of
from pretrain.common.hub import loading
from pretrain.regions.encoders import Encoder, Preprocessing, load_encoder
from pretrain.regions.extractor import IMAGENET_MEAN, IMAGENET_STD, Extractor, pool_boxes, regions_from
from pretrain.regions.types import ExtractorInfo, Regions

DEFAULT_GRID = 4
MAX_GRID_SIDE = 64


def grid_shape(grid: int | str) -> tuple[int, int]:
    """Read rows and columns from 7 or "6x8"."""
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x\u00d7]\s*(\d{1,9}))?", str(grid).strip().lower())
    rows, columns = map(int, match.groups(match[1])) if match else (0, 0)
    if not (1 <= rows <= MAX_GRID_SIDE and 1 <= columns <= MAX_GRID_SIDE):
        raise InputError(
            f"grid {grid} is not a side such as 7, or rows x columns such as 6x8, up to {MAX_GRID_SIDE}"
        )
    return rows, columns


class EncoderExtractor(Extractor):
    """Extracts a grid of regions with any vision model of timm or transformers: the map's mean in each cell.

    The image is squashed and never cropped, so that the regions cover it all.
    """

    name = "encoder"

    def __init__(
        self, weights: str | None = None, image_size: int | None = None, grid: int | str = DEFAULT_GRID
    ) -> None:
        super().__init__()
        rows, columns = self.grid = grid_shape(grid)
        if not weights:
            raise InputError("the encoder extractor needs --weights, such as google/vit-base-patch16-224")
        corners = [(x, y, x + 1, y + 1) for y in range(rows) for x in range(columns)]
        self.cells = (torch.tensor(corners) / torch.tensor((columns, rows) * 2)).to(self.device)
        with loading(weights), torch.no_grad():
            self.encoder = self._load_encoder(weights, image_size)
            own_size, self.resampling, self.mean, self.std = self._preprocessing()
            self.image_size = size = image_size or own_size
            if size != own_size and (patch := self.encoder.patch_size) and size % patch:
                raise InputError(
                    f"--image_size {size} is not a multiple of {patch}, the patch size of {weights}"
                )
            blank = self.encoder.encode(torch.zeros(1, 3, size, size))
        self.encoder.network.to(self.device)
        for part in self.encoder.network.modules():
            if isinstance(part, torch.nn.Conv2d):
                part.to(memory_format=torch.channels_last)
        self.batch_size = 64 if self.device.type == "cuda" else 8
        names = list(self.encoder.class_names)
        shape = {} if rows == columns == DEFAULT_GRID else {"grid": f"{rows}x{columns}"}
        self.info = ExtractorInfo(
            name=self.name,
            identity=sha256_of(self.encoder.weights_file),
            feature_width=blank.maps.shape[1],
            class_count=len(names),
            class_scores="distribution" if names else "none",
            has_pooled=True,
            settings={"weights": weights, "image_size": size, **shape},
            class_names=names,
            vector_width=0 if blank.vectors is None else blank.vectors.shape[1],
        )

    def _load_encoder(self, weights: str, image_size: int | None) -> Encoder:
        return load_encoder(weights, image_size)

    def _preprocessing(self) -> Preprocessing:
        return self.encoder.preprocessing()

    def _pool(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        return pool_boxes(feature_map, boxes)

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize((self.image_size, self.image_size), self.resampling)

    def regions_of(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> list[Regions]:
        return self.regions_at(pixels, original_sizes, [self.cells] * len(pixels))

    def regions_at(
        self, pixels: Tensor, original_sizes: list[tuple[int, int]], boxes: list[Tensor]
    ) -> list[Regions]:
        maps, class_tokens, vectors = self.encoder.encode(pixels)
        maps = maps.float()
        wholes = maps.mean((2, 3)) if class_tokens is None else class_tokens
        features = [self._pool(*pair) for pair in zip(maps, boxes, strict=True)]
        probabilities: Sequence[Tensor | None] = [None] * len(boxes)
        if self.info.class_count:
            logits = self.encoder.classify(torch.cat(features))
            probabilities = logits.float().softmax(-1).cpu().split(list(map(len, boxes)))
        results = list(map(regions_from, original_sizes, boxes, features, probabilities, wholes))
        if vectors is not None:
            for regions, vector in zip(results, vectors.half().cpu().numpy(), strict=True):
                regions.vector = vector
        return results


class GridExtractor(EncoderExtractor):
    """The cheapest extractor: a small classifier, which also gives each cell a class distribution."""

    name = "grid"

    def __init__(
        self, weights: str = "timm/resnet18.a1_in1k", image_size: int = 224, grid: int | str = DEFAULT_GRID
    ) -> None:
        super().__init__(weights, image_size, grid)

    def _preprocessing(self) -> Preprocessing:
        return super()._preprocessing()._replace(resampling=Image.Resampling.BICUBIC)

    def _pool(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        """Pool the map. A cell of the grid takes in whole every place that it touches."""
        if boxes is self.cells:
            return F.adaptive_avg_pool2d(feature_map, self.grid).flatten(1).T.contiguous()
        return super()._pool(feature_map, boxes)


class DinoExtractor(EncoderExtractor):
    """Extracts a grid with DINOv2 at a small size: the best regions for their cost, but without classes."""

    name = "dino"

    def __init__(
        self, weights: str = "facebook/dinov2-small", image_size: int = 168, grid: int | str = DEFAULT_GRID
    ) -> None:
        super().__init__(weights, image_size, grid)

    def _preprocessing(self) -> Preprocessing:
        """The preprocessing of every DINOv2, so its folder needs no file that says so."""
        if not type(self.encoder.network).__name__.startswith("Dinov2"):
            raise InputError(
                f"{self.encoder.name}: not a DINOv2 model of transformers; use --extractor encoder"
            )
        return Preprocessing(224, Image.Resampling.BICUBIC, IMAGENET_MEAN, IMAGENET_STD)
