"""The default extractor: DETR's boxes, with features pooled from its ResNet's last map."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pretrain.errors import InputError
from pretrain.files import sha256_of
from pretrain.hub import loading, quiet_transformers
from pretrain.regions.extractor import Extractor, weights_folder
from pretrain.regions.types import ExtractorInfo, Regions, top_classes
from pretrain.tensor_files import WEIGHTS_FILE

MIN_CONFIDENCE = 0.2
LONG_SIDE_RATIO = 1333 / 800


def pool_boxes(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """The mean of a [D, H, W] map under each box in [0, 1], a cell counting by its area inside the box."""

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


class DetrExtractor(Extractor):
    def __init__(
        self,
        weights: str = "facebook/detr-resnet-50",
        image_size: int = 800,
        min_boxes: int = 10,
        max_boxes: int = 36,
    ) -> None:
        super().__init__()
        if min_boxes > max_boxes:
            raise InputError(f"--min_boxes {min_boxes} is more than --max_boxes {max_boxes}")
        with loading(weights):
            folder = weights_folder(weights)
            network, report = quiet_transformers().DetrForObjectDetection.from_pretrained(
                folder, output_loading_info=True
            )
        if report["missing_keys"]:
            raise InputError(f"{weights}: not a DETR detector: it lacks {min(report['missing_keys'])}")
        self.network = network.eval().to(self.device, memory_format=torch.channels_last)
        self.image_size, self.min_boxes, self.max_boxes = image_size, min_boxes, max_boxes
        self.batch_size = 8 if self.device.type == "cuda" else 1
        self.info = ExtractorInfo(
            name="detr",
            identity=sha256_of(folder / WEIGHTS_FILE),
            feature_width=network.model.input_projection.in_channels,
            class_count=network.config.num_labels,
            class_scores="distribution",
            has_pooled=True,
            settings={
                "weights": weights,
                "image_size": image_size,
                "min_boxes": min_boxes,
                "max_boxes": max_boxes,
            },
            class_names=[network.config.id2label[index] for index in range(network.config.num_labels)],
        )

    def resize(self, image: Image.Image) -> Image.Image:
        scale = self.image_size / max(min(image.size), max(image.size) / LONG_SIDE_RATIO)
        width, height = (max(1, round(side * scale)) for side in image.size)
        return image.resize((width, height), Image.Resampling.BILINEAR)

    def regions_of(self, pixels: Tensor, original_sizes: list[tuple[int, int]]) -> list[Regions]:
        # DETR does not return its backbone's map, so it is caught on its way into the Transformer.
        maps: list[Tensor] = []
        with self.network.model.input_projection.register_forward_pre_hook(
            lambda _, inputs: maps.extend(inputs[0])
        ):
            output = self.network(pixel_values=pixels)
        return list(map(self._select, maps, output.logits, output.pred_boxes, original_sizes))

    def _select(self, feature_map: Tensor, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Regions:
        # The last class is "no object". It lowers a box's confidence, but is left out of the
        # distribution: it is the top class of most boxes, and would teach nothing.
        confidence = logits.softmax(-1)[:, :-1].amax(-1)
        count = int((confidence > MIN_CONFIDENCE).sum().clamp(self.min_boxes, self.max_boxes))
        kept = confidence.argsort(descending=True, stable=True)[:count]
        centres, extents = boxes[kept].chunk(2, dim=1)
        corners = torch.cat([centres - extents / 2, centres + extents / 2], dim=1).clamp(0, 1)
        return Regions(
            np.array(size, np.int32),
            (corners.cpu().numpy() * (*size, *size)).astype(np.float32),
            pool_boxes(feature_map, corners).half().cpu().numpy(),
            *top_classes(logits[kept, :-1].softmax(-1).cpu().numpy()),
            pooled=feature_map.mean((1, 2)).half().cpu().numpy(),
        )
