"""Regions whose features are means over one feature map."""

import numpy as np
import torch
from torch import Tensor

from pretrain.regions.types import Regions, top_classes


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


def regions_from(
    image_size: tuple[int, int], boxes: Tensor, features: Tensor, probabilities: Tensor | None, whole: Tensor
) -> Regions:
    """As they are stored, from what a network gave for boxes in [0, 1]."""
    ids, shares = (None, None) if probabilities is None else top_classes(probabilities.cpu().numpy())
    return Regions(
        np.array(image_size, np.int32),
        (boxes.cpu().numpy() * (*image_size, *image_size)).astype(np.float32),
        features.half().cpu().numpy(),
        ids,
        shares,
        pooled=whole.half().cpu().numpy(),
    )
