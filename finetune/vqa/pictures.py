"""A photograph with the regions that a model attended to."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from pretrain.regions.drawing import Outline, draw_outlines

_OUTLINED = 3
_DIMMEST = 0.3


def attention_picture(
    photograph: Image.Image, boxes: NDArray[np.float32], attention: Sequence[float]
) -> Image.Image:
    """Each box is as bright as its attention is high, and the first few are outlined with their share."""
    order = np.argsort(np.negative(attention), kind="stable")[::-1]
    brightness = Image.new("L", photograph.size, round(255 * _DIMMEST))
    for region in order:
        level = _DIMMEST + (1 - _DIMMEST) * attention[region] / max(attention)
        ImageDraw.Draw(brightness).rectangle(boxes[region].tolist(), fill=round(255 * level))
    picture = Image.composite(photograph, Image.new("RGB", photograph.size), brightness)

    outlines = (
        Outline(
            boxes[region].tolist(), f"{attention[region]:.0%}", "red" if region == order[-1] else "yellow"
        )
        for region in order[-_OUTLINED:]
    )
    draw_outlines(picture, outlines)
    return picture
