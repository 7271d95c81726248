"""A ResNet whose batch norms are fixed, and folded into its convolutions.

`inside` is [B, 1, H, W], and false on the padding of a batch. Zeroing that before each convolution
that looks sideways gives every image the features that it would have alone.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.regions.bottom_up.config import DetectorConfig

STRIDE = 16

_EXPANSION = 4


class FoldedConv(nn.Conv2d):
    """A convolution with a fixed batch norm. Its scale stays apart, so weights keep their learnt size."""

    scale: Tensor
    bias: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation)
        self.register_buffer("scale", torch.ones(outputs))

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")
        nn.init.zeros_(self.bias)

    def forward(self, maps: Tensor) -> Tensor:
        weight = (self.weight * self.scale.view(-1, 1, 1, 1)).to(maps.dtype)
        return F.conv2d(maps, weight, self.bias.to(maps.dtype), self.stride, self.padding, self.dilation)


class Bottleneck(nn.Module):
    """A ResNet block of three convolutions, of which the first two have these `strides`."""

    def __init__(self, inputs: int, width: int, strides: tuple[int, int], dilation: int) -> None:
        super().__init__()
        outputs = _EXPANSION * width
        self.conv1 = FoldedConv(inputs, width, 1, strides[0])
        self.conv2 = FoldedConv(width, width, 3, strides[1], dilation)
        self.conv3 = FoldedConv(width, outputs, 1)
        self.shortcut = FoldedConv(inputs, outputs, 1, max(strides)) if inputs != outputs else None
        nn.init.zeros_(self.conv3.weight)  # without a norm, nothing else keeps a new network's sums small

    def forward(self, maps: Tensor, inside: Tensor | None = None) -> Tensor:
        hidden = self.conv1(maps).relu_()
        if inside is not None:
            hidden = hidden * _strided(inside, self.conv1.stride[0])
        hidden = self.conv3(self.conv2(hidden).relu_())
        return (hidden + (self.shortcut(maps) if self.shortcut else maps)).relu_()


def stage(config: DetectorConfig, number: int, stride: int = 1, dilation: int = 1) -> nn.ModuleList:
    """Build one of the ResNet's stages, which count from 0."""
    width = config.width * 2**number
    strides = (stride, 1) if config.caffe_strides else (1, stride)
    blocks = nn.ModuleList([Bottleneck(2 * width if number else width, width, strides, dilation)])
    for _ in range(config.blocks[number] - 1):
        blocks.append(Bottleneck(_EXPANSION * width, width, (1, 1), dilation))
    return blocks


class Backbone(nn.Module):
    """The ResNet's first three stages. The fourth runs on each region."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.caffe_strides = config.caffe_strides
        self.stem = FoldedConv(3, config.width, 7, stride=2)
        self.res2 = stage(config, 0)
        self.res3 = stage(config, 1, stride=2)
        self.res4 = stage(config, 2, stride=2)

    def forward(self, pixels: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        """The feature maps, and which of their cells are inside."""
        maps, inside = self.stem(pixels * inside).relu_(), _strided(inside, 2)
        if self.caffe_strides:
            maps, inside = F.max_pool2d(maps * inside, 3, 2, ceil_mode=True), inside[..., 1::2, 1::2]
        else:
            maps, inside = F.max_pool2d(maps * inside, 3, 2, padding=1), _strided(inside, 2)
        for blocks, stride in ((self.res2, 1), (self.res3, 2), (self.res4, 2)):
            first, *further = blocks
            maps, inside = first(maps, inside), _strided(inside, stride)
            for block in further:
                maps = block(maps, inside)
        return maps * inside, inside


def _strided(inside: Tensor, stride: int) -> Tensor:
    return inside[..., ::stride, ::stride]
