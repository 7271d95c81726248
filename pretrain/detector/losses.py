"""Faster R-CNN's four losses and the attributes'. Each is a mean within an image, summed over the images."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from pretrain.common.rng import Stream, uniform
from pretrain.detector.batches import LOSSES, DetectorBatch, GroundTruth
from pretrain.detector.spec import LossConfig
from pretrain.engine.task import Forward, Term
from pretrain.regions.bottom_up.network import OFFSET_UNITS, ImageOutput
from pretrain.regions.bottom_up.proposals import Anchors, offsets_between, propose

_POSITIVE_ANCHOR_IOU, _NEGATIVE_ANCHOR_IOU = 0.7, 0.3
_POSITIVE_REGION_IOU = 0.5


@dataclass
class DetectorLosses:
    """Computes Faster R-CNN's four losses and that of the attributes."""

    config: LossConfig
    class_count: int

    @property
    def weights(self) -> dict[str, float]:
        return dict.fromkeys(LOSSES, 1.0) | {"attribute": self.config.attribute_weight}

    def __call__(self, model: Forward, batch: DetectorBatch) -> dict[str, Term]:
        images = model(batch.normalised(), batch.sizes, partial(self._sample_regions, batch)).images()
        each_image = [
            self._anchor_losses(image.anchors, truth, key) | self._region_losses(image, truth)
            for image, truth, key in zip(images, batch.truths(), batch.keys, strict=True)
        ]
        return {name: Term(torch.stack([losses[name] for losses in each_image]).sum()) for name in LOSSES}

    def _sample_regions(self, batch: DetectorBatch, anchors: list[Anchors]) -> tuple[list[Tensor], Tensor]:
        sampled, classes = [], []
        for own, size, truth, key in zip(anchors, batch.sizes, batch.truths(), batch.keys, strict=True):
            proposals = propose(own, size, self.config.candidates, self.config.proposals)
            boxes = torch.cat([truth.boxes, proposals])
            _, labels = self._match(boxes, truth)
            is_object = labels < self.class_count
            rows = torch.cat(_sample(is_object, ~is_object, self.config.regions, key, Stream.REGION_SAMPLE))
            sampled.append(boxes[rows])
            classes.append(labels[rows])
        return sampled, torch.cat(classes)

    def _match(self, boxes: Tensor, truth: GroundTruth) -> tuple[Tensor, Tensor]:
        """Match each box to its closest object. Its class is the background if that is too far."""
        overlaps, objects = box_iou(boxes, truth.boxes).max(1)
        return objects, truth.classes[objects].where(overlaps >= _POSITIVE_REGION_IOU, self.class_count)

    def _anchor_losses(self, anchors: Anchors, truth: GroundTruth, key: int) -> dict[str, Tensor]:
        table = box_iou(anchors.boxes, truth.boxes)
        overlaps, objects = table.max(1)
        # However odd an object's shape, its closest anchors count as on it.
        is_closest = ((table == table.amax(0)) & (table > 0)).any(1)
        is_positive = is_closest | (overlaps >= _POSITIVE_ANCHOR_IOU)
        is_negative = ~is_closest & (overlaps < _NEGATIVE_ANCHOR_IOU)
        positive, negative = _sample(is_positive, is_negative, self.config.anchors, key, Stream.ANCHOR_SAMPLE)
        rows = torch.cat([positive, negative])
        wanted = offsets_between(anchors.boxes[positive], truth.boxes[objects[positive]])
        errors = F.smooth_l1_loss(anchors.offsets[positive], wanted, reduction="sum", beta=1 / 9)
        return {
            "anchor": F.binary_cross_entropy_with_logits(anchors.logits[rows], is_positive[rows].float()),
            "anchor_box": errors / len(rows),
        }

    def _region_losses(self, image: ImageOutput, truth: GroundTruth) -> dict[str, Tensor]:
        predicted, (objects, labels) = image.predictions, self._match(image.boxes, truth)
        rows = (labels < self.class_count).nonzero().flatten()
        wanted = offsets_between(image.boxes[rows], truth.boxes[objects[rows]])
        wanted /= wanted.new_tensor(OFFSET_UNITS)
        errors = F.smooth_l1_loss(predicted.offsets[rows, labels[rows]], wanted, reduction="sum")
        has = truth.attributes[objects[rows]]
        has = torch.cat([has, ~has.any(1, keepdim=True)], 1)
        return {
            "class": F.cross_entropy(predicted.class_logits, labels),
            "box": errors / len(labels),
            "attribute": F.cross_entropy(predicted.attribute_logits[rows], has / has.sum(1, keepdim=True)),
        }


def _sample(
    is_positive: Tensor, is_negative: Tensor, count: int, key: int, stream: Stream
) -> tuple[Tensor, Tensor]:
    """Sample positive rows, up to half of `count`, and negative ones to make up the rest."""
    draws = uniform(np.uint64(key), stream, np.arange(len(is_positive)))
    order = torch.from_numpy(draws).to(is_positive.device).argsort()
    positive = order[is_positive[order]][: (count + 1) // 2]
    return positive, order[is_negative[order]][: count - len(positive)]
