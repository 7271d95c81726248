"""A photograph as the detector takes it."""

from PIL import Image

from pretrain.regions.bottom_up.resnet import STRIDE

# The published detector's mean, in RGB. With one deviation for all channels, this is so near to
# ImageNet's normalisation that a classifier's weights fit as they are.
PIXEL_MEAN = (122.7717 / 255, 115.9465 / 255, 102.9801 / 255)
PIXEL_STD = 0.225

_LONG_SIDE_RATIO = 1000 / 600


def resized(image: Image.Image, short_side: int) -> Image.Image:
    """A sliver is stretched to one cell of the feature map."""
    scale = short_side / max(min(image.size), max(image.size) / _LONG_SIDE_RATIO)
    width, height = (max(STRIDE, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
