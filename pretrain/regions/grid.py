"""The cheap extractor: an image classifier's last feature map, pooled to a grid."""

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor

from pretrain.files import sha256_of
from pretrain.hub import loading, weights_folder
from pretrain.regions.extractor import Extractor
from pretrain.regions.folding import fold_batch_norms
from pretrain.regions.pooling import CELL_BOXES, GRID_SIDE, pool_boxes, pooled_regions
from pretrain.regions.types import ExtractorInfo, Regions, top_classes
from pretrain.tensor_files import WEIGHTS_FILE


class GridExtractor(Extractor):
    """Each cell is a region, and the classifier applied to it gives its class distribution."""

    def __init__(self, weights: str = "timm/resnet18.a1_in1k", image_size: int = 224) -> None:
        super().__init__()
        with loading(weights):
            folder = weights_folder(weights)
            network = timm.create_model(f"local-dir:{folder}", pretrained=True)
        fold_batch_norms(network)
        self.network = network.eval().to(self.device, memory_format=torch.channels_last)
        self.mean, self.std = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
        self.image_size = image_size
        self.batch_size = 64 if self.device.type == "cuda" else 8
        subset = infer_imagenet_subset(network)
        describe = ImageNetInfo(subset).index_to_description if subset else str
        self.info = ExtractorInfo(
            name="grid",
            identity=sha256_of(folder / WEIGHTS_FILE),
            feature_width=network.num_features,
            class_count=network.num_classes,
            class_scores="distribution",
            has_pooled=True,
            settings={"weights": weights, "image_size": image_size},
            class_names=[describe(index) for index in range(network.num_classes)],
        )

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC)

    def regions_of(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> list[Regions]:
        maps = self.network.forward_features(pixels).float()
        cells = F.adaptive_avg_pool2d(maps, GRID_SIDE).flatten(2).transpose(1, 2)
        probabilities = self._classify(cells).cpu().numpy()
        features, pooled = (tensor.half().cpu().numpy() for tensor in (cells, maps.mean((2, 3))))
        return [
            Regions(
                np.array(size, np.int32),
                (CELL_BOXES * (*size, *size)).astype(np.float32),
                features[number],
                *top_classes(probabilities[number]),
                pooled=pooled[number],
            )
            for number, size in enumerate(original_sizes)
        ]

    def regions_at(
        self, pixels: Tensor, original_sizes: list[tuple[int, int]], boxes: list[Tensor]
    ) -> list[Regions]:
        maps = self.network.forward_features(pixels).float()
        return [
            pooled_regions(feature_map, given, self._classify(pool_boxes(feature_map, given)), size)
            for feature_map, given, size in zip(maps, boxes, original_sizes, strict=True)
        ]

    def _classify(self, features: Tensor) -> Tensor:
        return self.network.get_classifier()(features).float().softmax(-1)
