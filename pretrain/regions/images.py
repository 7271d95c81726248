"""Photographs as a viewer shows them: upright, in RGB, on white where they are transparent."""

import io
import warnings
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from pretrain.common.errors import InputError
from pretrain.common.files import reading

MAX_PIXELS = 150_000_000
MAX_BYTES = 2**29

# Named, because Pillow would hand other formats, such as PostScript, to a program that runs them.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
    if name in Image.registered_extensions().values()
]
# Padding is white, but for JPEG's ringing within a block of the picture, whose edge may be a pixel off.
_DARKEST_PADDING, _DARKEST_RINGING, _JPEG_BLOCK = 235, 128, 8

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS decides


def read_bytes(path: Path, offset: int = 0, length: int | None = None) -> bytes:
    """A whole file, or a stretch of one."""
    with reading(path), path.open("rb") as file:
        length = path.stat().st_size if length is None else length
        if length > MAX_BYTES:
            raise InputError(
                f"{path}: {length:,} bytes for one image are more than the limit of {MAX_BYTES:,}"
            )
        file.seek(offset)
        return file.read(length)


def load_image(path: Path) -> Image.Image:
    return decode_image(read_bytes(path), str(path))


def decode_image(
    content: bytes, place: str, original_size: tuple[int, int] | None = None, orientation: int = 1
) -> Image.Image:
    """`original_size` and `orientation` are those from before a downloader padded and re-encoded it."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        if original_size:
            image = _without_padding(image, original_size)
        image.getexif().setdefault(ExifTags.Base.Orientation, orientation)
        ImageOps.exif_transpose(image, in_place=True)
        return in_rgb(image)
    except UnidentifiedImageError as error:
        raise InputError(f"{place}: not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{place}: has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # on damaged bytes, Pillow's decoders raise errors of a dozen types
        raise InputError(f"{place}: {error}") from error


def in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # a plain conversion would clip 16-bit grey to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _without_padding(image: Image.Image, original_size: tuple[int, int]) -> Image.Image:
    """Other ways of resizing also give squares, and the metadata do not say which it was: the bars do."""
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
    """Or smaller, where the long side would be more than `long_side_ratio` times `pixels`."""
    scale = pixels / max(min(image.size), max(image.size) / long_side_ratio)
    width, height = (max(narrowest, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
