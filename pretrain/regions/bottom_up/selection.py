"""The paper's rule for which of an image's N proposals become its regions."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

NMS_IOU = 0.3
MIN_CONFIDENCE = 0.2


def confidences(boxes: Tensor, probabilities: Tensor) -> Tensor:
    """Each box's highest probability among the classes in whose NMS it survives, or 0.

    `probabilities` is [N, C], without the background. All classes share the boxes, and so one table of
    overlaps: in each round, every class keeps its best remaining box and drops those that overlap it.
    """
    overlaps = (box_iou(boxes, boxes) >= NMS_IOU).fill_diagonal_(True)
    remaining = probabilities.T.clone(memory_format=torch.contiguous_format)
    result = probabilities.new_zeros(len(boxes))
    while (best := remaining.max(1)).values.max() > 0:
        result.scatter_reduce_(0, best.indices, best.values, "amax")
        remaining.masked_fill_(overlaps[best.indices], 0)
    return result


def select(boxes: Tensor, probabilities: Tensor, min_boxes: int, max_boxes: int) -> Tensor:
    """The confident boxes in their order; or, if those are too few or too many, the best by confidence."""
    confidence = confidences(boxes, probabilities)
    confident = (confidence >= MIN_CONFIDENCE).nonzero().flatten()
    count = min(max(len(confident), min_boxes), max_boxes)
    return confident if count == len(confident) else confidence.argsort(descending=True, stable=True)[:count]
