"""Decoding images as a viewer shows them (upright, in RGB, on white), resizing them, and drawing boxes."""

import io
import unicodedata
import warnings
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pi_heif  # type: ignore[import-untyped]
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps, ImageStat, UnidentifiedImageError

from pretrain.common.errors import InputError
from pretrain.common.files import reading
from sgparse.safe_text import printable

MAX_PIXELS = 150_000_000
MAX_BYTES = 2**29
ORIENTATION = "applied_orientation"
"""The key in a decoded image's `info` for the EXIF orientation that it was turned by."""

# Pillow hands these to a program that runs them, or recognises them without being able to decode them.
_UNREAD_FORMATS = {"EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
# What white may be in an image of 16-bit, 32-bit or floating-point values. 12-bit sensors fill 16-bit files.
_FULL_SCALES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1)
_DARKEST_SHARE = 1 / 32
# Padding is white, but for JPEG's ringing within a block of the image, whose edge may be a pixel off.
_DARKEST_PADDING, _DARKEST_RINGING, _JPEG_BLOCK = 235, 128, 8

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS decides


def read_bytes(path: Path, offset: int = 0, length: int | None = None) -> bytes:
    """Read a whole file, or a range of its bytes."""
    with reading(path), path.open("rb") as file:
        length = path.stat().st_size if length is None else length
        if length > MAX_BYTES:
            raise InputError(
                f"{path}: {length:,} bytes for one image are more than the limit of {MAX_BYTES:,}"
            )
        file.seek(offset)
        return file.read(length)


@cache
def _formats() -> list[str]:
    Image.init()
    pi_heif.register_heif_opener()
    return [name for name in Image.ID if name not in _UNREAD_FORMATS]


def is_image(file: Path | BinaryIO) -> bool:
    """Whether the file begins like an image, whatever its name."""
    try:
        with Image.open(file, formats=_formats()):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:  # a decoder that tries a file of another kind may raise anything
        return False


def upright_size(content: bytes) -> tuple[tuple[int, int], int]:
    """A JPEG's size once it is upright, and its EXIF orientation, from its first bytes."""
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return image.size[::-1] if orientation in (5, 6, 7, 8) else image.size, orientation


def load_image(path: Path) -> Image.Image:
    return decode_image(read_bytes(path), str(path))


def decode_image(
    content: bytes, place: str, original_size: tuple[int, int] | None = None, orientation: int = 1
) -> Image.Image:
    """Decode an image. `original_size` and `orientation` are from before a downloader padded and saved it."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A TIFF turns itself while it loads, and forgets its tag.
        tagged = image.format == "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        image.load()
        if original_size:
            image = _without_padding(image, original_size)
        orientation = tagged or image.getexif().setdefault(ExifTags.Base.Orientation, orientation)
        ImageOps.exif_transpose(image, in_place=True)
        image = in_rgb(image)
        image.info[ORIENTATION] = orientation if orientation in range(2, 9) else 1
        return image
    except UnidentifiedImageError as error:
        raise InputError(f"{place}: not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{place}: has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # on damaged bytes, Pillow's decoders raise errors of a dozen types
        raise InputError(f"{place}: {error}") from error


def in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # a plain conversion would clip these values to black or white
        image = _in_eight_bits(np.asarray(image, np.float32))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_eight_bits(values: np.ndarray) -> Image.Image:
    """Map the smallest usual range that holds the values, or else their own, to that from black to white."""
    finite = values[np.isfinite(values)]
    black, brightest = float(finite.min(initial=0)), float(finite.max(initial=0))
    white = next((scale for scale in _FULL_SCALES if brightest <= scale), brightest)
    if black < 0 or 0 < brightest < _DARKEST_SHARE * white:
        white = brightest
    shares = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
    return Image.fromarray(np.rint(255 * shares).astype(np.uint8))


def _without_padding(image: Image.Image, original_size: tuple[int, int]) -> Image.Image:
    """Crop the white bars that made it a square. Only they tell padding from other ways of resizing."""
    side = image.width
    width, height = (max(1, round(length * side / max(original_size))) for length in original_size)
    if image.height != side or width == height:
        return image
    left, top = (side - width) // 2, (side - height) // 2
    box = (left, top, left + width, top + height)
    grey, bars = in_rgb(image).convert("L"), Image.new("1", image.size, 1)
    bars.paste(0, box)
    if ImageStat.Stat(grey, bars).mean[0] < _DARKEST_PADDING:
        return image
    # A thin object on a white ground hardly moves the mean.
    for margin, darkest in ((1, _DARKEST_RINGING), (_JPEG_BLOCK, _DARKEST_PADDING)):
        bars.paste(0, (left - margin, top - margin, box[2] + margin, box[3] + margin))
        if any(grey.histogram(bars)[:darkest]):
            return image
    return image.crop(box)


def with_short_side(
    image: Image.Image, pixels: int, long_side_ratio: float, narrowest: int = 1
) -> Image.Image:
    """Resize to a short side of `pixels`, or less if the long one would pass `long_side_ratio` times that."""
    scale = pixels / max(min(image.size), max(image.size) / long_side_ratio)
    width, height = (max(narrowest, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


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
