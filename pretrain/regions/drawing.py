"""Labelled boxes on a photograph."""

from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont


class Outline(NamedTuple):
    box: list[float]
    label: str
    colour: str


def draw_outlines(picture: Image.Image, outlines: Iterable[Outline]) -> None:
    """In place. Later ones cover earlier ones."""
    line = max(1, min(picture.size) // 200)
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(8 + 3 * line)
    for box, label, colour in outlines:
        (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
        canvas.rectangle((left, top, right, bottom), outline=colour, width=line)
        start = max(0, min(left + 2 * line, picture.width - canvas.textlength(label, font) - line))
        canvas.text((start, top + line), label, colour, font, stroke_width=2, stroke_fill="black")
