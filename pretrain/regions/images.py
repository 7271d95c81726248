"""Photographs from disk."""

from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from pretrain.errors import InputError


def load_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # a plain conversion would clip 16-bit grey to white
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not an image in a known format") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
