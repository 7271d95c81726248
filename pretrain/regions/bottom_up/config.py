"""The detector's architecture. The defaults are the paper's."""

from dataclasses import dataclass, field

from pydantic import PositiveFloat, PositiveInt


@dataclass
class DetectorConfig:
    """The sizes of the detector's ResNet, anchors and proposals."""

    blocks: list[PositiveInt] = field(default_factory=lambda: [3, 4, 23, 3])
    """The blocks in each of the ResNet's four stages. ResNet-50 has 3 4 6 3."""
    width: PositiveInt = 64
    """The channels of the ResNet's first convolution. A region has 32 times as many features."""
    caffe_strides: bool = False
    """Stride in the 1x1 convolutions and pool without padding, as the published detector does."""
    image_size: PositiveInt = 600
    """The short side. The long one is at most 5/3 of it."""
    anchor_sides: list[PositiveFloat] = field(default_factory=lambda: [64, 128, 256, 512])
    anchor_ratios: list[PositiveFloat] = field(default_factory=lambda: [0.5, 1, 2])
    """Height over width."""
    proposer_width: PositiveInt = 512
    candidates: PositiveInt = 6000
    """The best anchors of an image, which NMS thins out to the proposals."""
    proposals: PositiveInt = 300
    pool_size: PositiveInt = 14
    """The side of the grid that a proposal is pooled to."""

    def __post_init__(self) -> None:
        if len(self.blocks) != 4:
            raise ValueError(f"blocks needs a number for each of 4 stages, not for {len(self.blocks)}")
        if not (self.anchor_sides and self.anchor_ratios):
            raise ValueError("anchor_sides and anchor_ratios each need a value")

    @property
    def feature_width(self) -> int:
        return 32 * self.width
