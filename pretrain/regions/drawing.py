"""Labelled boxes on an image."""

import unicodedata
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from sgparse.safe_text import printable


class Outline(NamedTuple):
    """A box to draw, in pixels."""

    box: list[float]
    label: str
    colour: str


def font_of_size(size: int) -> ImageFont.FreeTypeFont:
    """Roboto, which has the Latin, Greek and Cyrillic letters."""
    return ImageFont.truetype(str(files("font_roboto") / "files" / "Roboto-Regular.ttf"), size)


def drawable(text: str) -> str:
    """The text with each accent joined to its letter, as Pillow may not place a separate one."""
    return unicodedata.normalize("NFC", printable(text))


def draw_outlines(image: Image.Image, outlines: Iterable[Outline]) -> None:
    """Draw labelled boxes on the image itself. Later ones cover earlier ones."""
    line = max(1, min(image.size) // 200)
    canvas, font = ImageDraw.Draw(image), font_of_size(8 + 3 * line)
    for box, text, colour in outlines:
        label = drawable(text)
        (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
        canvas.rectangle((left, top, right, bottom), outline=colour, width=line)
        start = max(0, min(left + 2 * line, image.width - canvas.textlength(label, font) - line))
        canvas.text((start, top + line), label, colour, font, stroke_width=2, stroke_fill="black")
