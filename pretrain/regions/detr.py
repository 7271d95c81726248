"""The default extractor: DETR's boxes, with features pooled from its ResNet's last map."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou

from pretrain.common.errors import InputError
from pretrain.common.files import sha256_of
from pretrain.common.hub import loading, quiet_transformers, weights_folder
from pretrain.common.tensors import WEIGHTS_FILE
from pretrain.regions.extractor import DetectingExtractor, fold_batch_norms, pool_boxes, regions_from
from pretrain.regions.images import with_short_side
from pretrain.regions.types import ExtractorInfo, Regions

MIN_CONFIDENCE = 0.2
LONG_SIDE_RATIO = 1333 / 800


class _Detections(NamedTuple):
    """DETR's output for one image, with Q queries."""

    image_size: tuple[int, int]
    feature_map: Tensor  # [D, H, W]
    logits: Tensor  # [Q, classes + 1]
    boxes: Tensor  # [Q, 4], in [0, 1]

    def regions(self, boxes: Tensor, queries: Tensor) -> Regions:
        # The last class is "no object". It lowers a box's confidence, but is left out of the
        # distribution: it is the top class of most boxes, and would teach nothing.
        probabilities = self.logits[queries, :-1].softmax(-1)
        features, whole = pool_boxes(self.feature_map, boxes), self.feature_map.mean((1, 2))
        return regions_from(self.image_size, boxes, features, probabilities, whole)


class DetrExtractor(DetectingExtractor):
    """Extracts DETR's most confident boxes, with features from its backbone."""

    def __init__(
        self,
        weights: str = "facebook/detr-resnet-50",
        image_size: int = 800,
        min_boxes: int = 10,
        max_boxes: int = 36,
    ) -> None:
        super().__init__(min_boxes, max_boxes)
        with loading(weights):
            folder = weights_folder(weights)
            network, report = quiet_transformers().DetrForObjectDetection.from_pretrained(
                folder, output_loading_info=True
            )
        if report["missing_keys"]:
            raise InputError(f"{weights}: not a DETR detector: it lacks {min(report['missing_keys'])}")
        fold_batch_norms(network)
        self.network = network.eval().to(self.device, memory_format=torch.channels_last)
        self.image_size = image_size
        self.info = ExtractorInfo(
            name="detr",
            identity=sha256_of(folder / WEIGHTS_FILE),
            feature_width=network.model.input_projection.in_channels,
            class_count=network.config.num_labels,
            class_scores="distribution",
            has_pooled=True,
            settings=self.settings(weights, image_size),
            class_names=[network.config.id2label[index] for index in range(network.config.num_labels)],
        )

    def resize(self, image: Image.Image) -> Image.Image:
        return with_short_side(image, self.image_size, LONG_SIDE_RATIO)

    def regions_of(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> list[Regions]:
        results = []
        for detections in self._detect(pixels, original_sizes):
            confidence = detections.logits.softmax(-1)[:, :-1].amax(-1)
            count = int((confidence > MIN_CONFIDENCE).sum().clamp(self.min_boxes, self.max_boxes))
            kept = confidence.argsort(descending=True, stable=True)[:count]
            results.append(detections.regions(detections.boxes[kept], kept))
        return results

    def regions_at(
        self, pixels: Tensor, original_sizes: list[tuple[int, int]], boxes: list[Tensor]
    ) -> list[Regions]:
        """Pool features at given boxes. Each takes the classes of the closest box that DETR finds."""
        return [
            detections.regions(given, generalized_box_iou(given, detections.boxes).argmax(1))
            for detections, given in zip(self._detect(pixels, original_sizes), boxes, strict=True)
        ]

    def _detect(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> Iterator[_Detections]:
        # DETR does not return its backbone's map, so it is caught on its way into the Transformer.
        maps: list[Tensor] = []
        with self.network.model.input_projection.register_forward_pre_hook(
            lambda _, inputs: maps.extend(inputs[0].float())
        ):
            output = self.network(pixel_values=pixels)
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy").clamp(0, 1)
        return map(_Detections, original_sizes, maps, output.logits.float(), boxes)
