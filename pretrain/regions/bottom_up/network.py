"""Faster R-CNN with a head for attributes.

B images have R regions in all, with D features each. Of C + 1 classes the last is the background, and of
A + 1 attributes the last is "none".
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import roi_pool

from pretrain.regions.bottom_up.config import DetectorConfig
from pretrain.regions.bottom_up.proposals import AnchorMaps, Anchors, RegionProposalNetwork, Size, propose
from pretrain.regions.bottom_up.resnet import STRIDE, Backbone, stage
from pretrain.regions.images import with_short_side

OFFSET_UNITS = (0.1, 0.1, 0.2, 0.2)
"""The head predicts offsets in these, their usual deviations."""

Sampler = Callable[[list[Anchors]], tuple[list[Tensor], Tensor]]
"""Picks each image's boxes to train on from its anchors, and returns them with all their true classes."""

# The published detector's mean, in RGB. With one deviation for all channels, this is so near to
# ImageNet's normalisation that a classifier's weights fit as they are.
PIXEL_MEAN = (122.7717 / 255, 115.9465 / 255, 102.9801 / 255)
PIXEL_STD = 0.225

_LONG_SIDE_RATIO = 1000 / 600


class Predictions(NamedTuple):
    """The head's output for R boxes, in fp32."""

    features: Tensor  # [R, D]
    class_logits: Tensor  # [R, C + 1]
    offsets: Tensor  # [R, C, 4]
    attribute_logits: Tensor  # [R, A + 1]


class ImageOutput(NamedTuple):
    """The detector's output for one image."""

    anchors: Anchors
    boxes: Tensor
    predictions: Predictions


class Output(NamedTuple):
    """The detector's output for a batch, with the R boxes of all images end to end."""

    anchors: AnchorMaps
    boxes: Tensor  # [R, 4]
    box_counts: list[int]
    predictions: Predictions

    def images(self) -> list[ImageOutput]:
        boxes, *parts = (part.split(self.box_counts) for part in (self.boxes, *self.predictions))
        return list(map(ImageOutput, self.anchors.images(), boxes, map(Predictions, *parts)))


class RegionHead(nn.Module):
    """Pools each box and predicts its class, its offsets and its attributes."""

    def __init__(self, config: DetectorConfig, class_count: int, attribute_count: int) -> None:
        super().__init__()
        width, self.pool_size = config.feature_width, config.pool_size
        self.res5 = stage(config, 3, dilation=2)
        self.classes = nn.Linear(width, class_count + 1)
        self.offsets = nn.Linear(width, 4 * class_count)
        self.class_embedding = nn.Embedding(class_count + 1, width // 8)
        self.attribute_hidden = nn.Linear(width + width // 8, width // 4)
        self.attributes = nn.Linear(width // 4, attribute_count + 1)
        for layer, deviation in ((self.classes, 0.01), (self.offsets, 0.001), (self.class_embedding, 0.01)):
            nn.init.normal_(layer.weight, std=deviation)

    def forward(self, maps: Tensor, boxes: list[Tensor], true_classes: Tensor | None = None) -> Predictions:
        """Predict for each box. Attributes are for its true class if given, and else for the likeliest."""
        crops = roi_pool(maps.float(), boxes, self.pool_size, 1 / STRIDE)
        crops = crops.to(maps.dtype, memory_format=torch.channels_last)
        for block in self.res5:
            crops = block(crops)
        features = crops.mean((2, 3))
        class_logits = self.classes(features)
        embedded = self.class_embedding(class_logits.argmax(1) if true_classes is None else true_classes)
        hidden = self.attribute_hidden(torch.cat([features, embedded], 1)).relu()
        return Predictions(
            features.float(),
            class_logits.float(),
            self.offsets(features).float().unflatten(1, (-1, 4)),
            self.attributes(hidden).float(),
        )


class Detector(nn.Module):
    """A Faster R-CNN with an attribute head."""

    def __init__(self, config: DetectorConfig, class_count: int, attribute_count: int) -> None:
        super().__init__()
        self.config, self.class_count, self.attribute_count = config, class_count, attribute_count
        self.backbone = Backbone(config)
        self.proposer = RegionProposalNetwork(config)
        self.head = RegionHead(config, class_count, attribute_count)

    def forward(self, pixels: Tensor, sizes: Sequence[Size], sampler: Sampler | None = None) -> Output:
        """Detect in a batch. Every rank runs each layer as often, with as many outputs, as ZeRO-3 needs."""
        maps, inside = self.feature_maps(pixels, sizes)
        anchors = self.proposer(maps, inside)
        if sampler:
            boxes, true_classes = sampler(anchors.images())
        else:
            boxes, true_classes = list(map(self.proposals, anchors.images(), sizes)), None
        predictions = self.head(maps, boxes, true_classes)
        return Output(anchors, torch.cat(boxes), [len(each) for each in boxes], predictions)

    def feature_maps(self, pixels: Tensor, sizes: Sequence[Size]) -> tuple[Tensor, Tensor]:
        """Run the backbone on normalised pixels, [B, 3, H, W], with each image in the top left corner."""
        inside = torch.zeros_like(pixels[:, :1], dtype=torch.bool)
        for image, (width, height) in zip(inside, sizes, strict=True):
            image[:, :height, :width] = True
        return self.backbone(pixels.to(self.head.classes.weight.dtype), inside)

    def proposals(self, anchors: Anchors, size: Size) -> Tensor:
        return propose(anchors, size, self.config.candidates, self.config.proposals)


def resized(image: Image.Image, short_side: int) -> Image.Image:
    """Resize an image for the detector. A sliver is stretched to one cell of the feature map."""
    return with_short_side(image, short_side, _LONG_SIDE_RATIO, narrowest=STRIDE)
