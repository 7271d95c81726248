"""A photograph with the regions that a model attended to."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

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

    line = max(1, min(photograph.size) // 150)
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(8 + 4 * line)
    for region in order[-_OUTLINED:]:
        left, top, *_ = box = boxes[region].tolist()
        canvas.rectangle(box, outline="red" if region == order[-1] else "yellow", width=line)
        corner = (left + 2 * line, top + line)
        canvas.text(corner, f"{attention[region]:.0%}", "white", font, stroke_width=1, stroke_fill="black")
    return picture
