"""Boxes as x1, y1, x2, y2 in fp32, and the offsets that move one onto another."""

import math

import torch
from torch import Tensor
from torchvision.ops import box_convert

Size = tuple[int, int]  # width, height

_MAX_LOG_GROWTH = math.log(1000 / 16)


def offsets_between(boxes: Tensor, targets: Tensor) -> Tensor:
    """The centre's shift in widths and heights, and the logarithm of each side's growth."""
    (centres, sides), (target_centres, target_sides) = _centres_and_sides(boxes), _centres_and_sides(targets)
    return torch.cat([(target_centres - centres) / sides, (target_sides / sides).log()], -1)


def moved(boxes: Tensor, offsets: Tensor, size: Size) -> Tensor:
    """The inverse of `offsets_between`, cut off at the image's edges."""
    (centres, sides), (shifts, growths) = _centres_and_sides(boxes), offsets.chunk(2, -1)
    result = torch.cat([centres + shifts * sides, sides * growths.clamp(max=_MAX_LOG_GROWTH).exp()], -1)
    return box_convert(result, "cxcywh", "xyxy").clamp(min=0).minimum(boxes.new_tensor(size * 2))


def whole_image(size: Size, device: torch.device) -> Tensor:
    return torch.tensor([[0, 0, *size]], dtype=torch.float32, device=device)


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, ...]:
    return box_convert(boxes, "xyxy", "cxcywh").chunk(2, -1)
