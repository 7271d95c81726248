"""A photograph as the detector takes it."""

from PIL import Image

from pretrain.regions.bottom_up.resnet import STRIDE
from pretrain.regions.images import with_short_side

# The published detector's mean, in RGB. With one deviation for all channels, this is so near to
# ImageNet's normalisation that a classifier's weights fit as they are.
PIXEL_MEAN = (122.7717 / 255, 115.9465 / 255, 102.9801 / 255)
PIXEL_STD = 0.225

_LONG_SIDE_RATIO = 1000 / 600


def resized(image: Image.Image, short_side: int) -> Image.Image:
    """A sliver is stretched to one cell of the feature map."""
    return with_short_side(image, short_side, _LONG_SIDE_RATIO, narrowest=STRIDE)
