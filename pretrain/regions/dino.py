"""A grid of DINOv2's patch features: the best regions for their cost, but without classes."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pretrain.errors import InputError
from pretrain.files import sha256_of
from pretrain.hub import loading, quiet_transformers, weights_folder
from pretrain.regions.extractor import Extractor
from pretrain.regions.pooling import CELL_BOXES, pool_boxes
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.tensor_files import WEIGHTS_FILE


class DinoExtractor(Extractor):
    """A region is the mean of the patches under it. The class token stands for the whole image."""

    def __init__(self, weights: str = "facebook/dinov2-small", image_size: int = 168) -> None:
        super().__init__()
        with loading(weights):
            folder = weights_folder(weights)
            network, report = quiet_transformers().Dinov2Model.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
        if report["missing_keys"]:
            raise InputError(f"{weights}: not a DINOv2 model: it lacks {min(report['missing_keys'])}")
        if any(key.endswith("register_tokens") for key in report["unexpected_keys"]):
            raise InputError(f"{weights}: is a DINOv2 with registers; name one without")
        self.patches, rest = divmod(image_size, network.config.patch_size)
        if rest:
            raise InputError(
                f"--image_size {image_size} is not a multiple of {network.config.patch_size},"
                f" the patch size of {weights}"
            )
        self.network = network.eval().to(self.device)
        self.image_size = image_size
        self.batch_size = 64 if self.device.type == "cuda" else 8
        self.info = ExtractorInfo(
            name="dino",
            identity=sha256_of(folder / WEIGHTS_FILE),
            feature_width=network.config.hidden_size,
            has_pooled=True,
            settings={"weights": weights, "image_size": image_size},
        )

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC)

    def regions_of(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> list[Regions]:
        return self.regions_at(pixels, original_sizes, [pixels.new_tensor(CELL_BOXES)] * len(pixels))

    def regions_at(
        self, pixels: Tensor, original_sizes: list[tuple[int, int]], boxes: list[Tensor]
    ) -> list[Regions]:
        tokens = self.network(pixel_values=pixels).last_hidden_state.float()
        maps = tokens[:, 1:].mT.unflatten(2, (self.patches, self.patches))
        return [
            Regions(
                np.array(size, np.int32),
                (given.cpu().numpy() * (*size, *size)).astype(np.float32),
                pool_boxes(feature_map, given).half().cpu().numpy(),
                pooled=whole.half().cpu().numpy(),
            )
            for feature_map, whole, given, size in zip(maps, tokens[:, 0], boxes, original_sizes, strict=True)
        ]
