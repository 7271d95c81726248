"""Box arithmetic, and the region proposal network: which anchors hold an object, and where."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert, nms, remove_small_boxes

from pretrain.regions.bottom_up.config import DetectorConfig
from pretrain.regions.bottom_up.resnet import STRIDE

Size = tuple[int, int]  # width, height

_MAX_LOG_GROWTH = math.log(1000 / 16)

_MIN_SIDE = 16
_NMS_IOU = 0.7


def offsets_between(boxes: Tensor, targets: Tensor) -> Tensor:
    """Encode boxes as the centre's shift in widths and heights, and the log of each side's growth."""
    (centres, sides), (target_centres, target_sides) = _centres_and_sides(boxes), _centres_and_sides(targets)
    return torch.cat([(target_centres - centres) / sides, (target_sides / sides).log()], -1)


def apply_offsets(boxes: Tensor, offsets: Tensor, size: Size) -> Tensor:
    """Apply offsets to boxes, as the inverse of `offsets_between`, and clip them to the image."""
    (centres, sides), (shifts, growths) = _centres_and_sides(boxes), offsets.chunk(2, -1)
    result = torch.cat([centres + shifts * sides, sides * growths.clamp(max=_MAX_LOG_GROWTH).exp()], -1)
    return box_convert(result, "cxcywh", "xyxy").clamp(min=0).minimum(boxes.new_tensor(size * 2))


def whole_image(size: Size, device: torch.device) -> Tensor:
    return torch.tensor([[0, 0, *size]], dtype=torch.float32, device=device)


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, ...]:
    return box_convert(boxes, "xyxy", "cxcywh").chunk(2, -1)


class Anchors(NamedTuple):
    """All A anchors of one image."""

    boxes: Tensor  # [A, 4]
    logits: Tensor  # [A]
    offsets: Tensor  # [A, 4]


class AnchorMaps(NamedTuple):
    """The scores and offsets of B images' anchors, with K anchors in each cell."""

    boxes: Tensor  # [H, W, K, 4]
    logits: Tensor  # [B, H, W, K]
    offsets: Tensor  # [B, H, W, K, 4]
    inside: Tensor  # [B, H, W]

    def images(self) -> list[Anchors]:
        return [
            Anchors(*(part[cells].flatten(0, 1) for part in (self.boxes, logits, offsets)))
            for logits, offsets, cells in zip(self.logits, self.offsets, self.inside, strict=True)
        ]


class RegionProposalNetwork(nn.Module):
    """The region proposal network, which scores and shifts anchors."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        halves = [
            (side / math.sqrt(ratio) / 2, side * math.sqrt(ratio) / 2)
            for side in config.anchor_sides
            for ratio in config.anchor_ratios
        ]
        # Not a buffer, which 16-bit training would round.
        self.cell_anchors = [[-x, -y, x, y] for x, y in halves]
        self.hidden = nn.Conv2d(config.feature_width // 2, config.proposer_width, 3, padding=1)
        self.logits = nn.Conv2d(config.proposer_width, len(halves), 1)
        self.offsets = nn.Conv2d(config.proposer_width, 4 * len(halves), 1)
        for layer in self.children():
            nn.init.normal_(layer.get_parameter("weight"), std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, maps: Tensor, inside: Tensor) -> AnchorMaps:
        hidden = self.hidden(maps).relu_()
        logits, offsets = (layer(hidden).float().permute(0, 2, 3, 1) for layer in (self.logits, self.offsets))
        rows, columns = (torch.arange(side, device=maps.device) for side in maps.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        boxes = STRIDE * torch.stack([x, y, x, y], 2)[:, :, None] + logits.new_tensor(self.cell_anchors)
        return AnchorMaps(boxes, logits, offsets.unflatten(3, (-1, 4)), inside[:, 0])


@torch.no_grad()
def propose(anchors: Anchors, size: Size, candidates: int, proposals: int) -> Tensor:
    """Propose boxes by NMS, the likeliest first. If all are too small, propose the whole image."""
    best = anchors.logits.argsort(descending=True, stable=True)[:candidates]
    boxes = apply_offsets(anchors.boxes[best], anchors.offsets[best], size)
    large = remove_small_boxes(boxes, _MIN_SIDE)
    kept = large[nms(boxes[large], anchors.logits[best[large]], _NMS_IOU)[:proposals]]
    return boxes[kept] if len(kept) else whole_image(size, boxes.device)
