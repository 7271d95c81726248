import base64
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pretrain.common.errors import InputError
from pretrain.regions.images import ORIENTATION, decode_image, load_image

# 64 x 32 pixels, red on the left and blue on the right, to be turned clockwise. The library only decodes.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAA"
    "ADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAAEMAAgAAAAACLwABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAA"
    "AAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADmaXBjbwAAAHZodmNDAQNwAAAA"
    "kAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq"
    "5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xh"
    "cAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBpeGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEA"
    "AQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAG9tZGF0AAAAPygBr1jm9Oq//+c7v/8qPSH2JRfX/+Kr1X9RO0/8"
    "YSVJLUGhOEOoU1kV9AH/X9IQtIF+6STPHCOH8N3q7MGiFAAAAAZFeGlmAABNTQAqAAAACAABARIAAwAAAAEABgAAAAAAAA=="
)
RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def encoded(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def test_heic_is_read_upright():
    image = decode_image(HEIC, "a.heic")
    assert image.size == (32, 64)
    np.testing.assert_allclose(np.asarray(image)[[8, 56], 16], [(255, 0, 0), (0, 0, 255)], atol=8)


@pytest.mark.parametrize(
    ("kind", "dtype", "black", "white"),
    [
        ("PNG", "<u2", 0, 65535),
        ("PNG", "<u2", 0, 4095),
        ("TIFF", ">u2", 0, 65535),
        ("PPM", "<i4", 0, 65535),
        ("TIFF", "<i4", 0, 255),
        ("TIFF", "<i4", 0, 2**31 - 1),
        ("TIFF", "<i4", -1000, 3000),
        ("TIFF", "<f4", 0, 1),
        ("TIFF", "<f4", 0, 2.5),
        ("TIFF", "<f4", -1, 1),
        ("PPM", "<f4", 0, 255),
    ],
)
def test_deep_images_keep_their_range_of_values(kind, dtype, black, white):
    image = Image.fromarray((black + (white - black) * RAMP).astype(dtype))
    np.testing.assert_allclose(
        np.asarray(decode_image(encoded(image, kind), "a"))[..., 1], 255 * RAMP, atol=1
    )


def test_a_gap_in_floating_point_values_is_black():
    image = Image.fromarray(np.array([[np.nan, 0.5, np.inf]], np.float32))
    assert np.asarray(decode_image(encoded(image, "TIFF"), "a"))[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("kind", "mode"), [("TGA", "RGB"), ("JPEG2000", "RGBA"), ("PCX", "P"), ("TIFF", "CMYK"), ("TIFF", "LAB")]
)
def test_what_pillow_opens_is_read(kind, mode):
    content = encoded(Image.new("RGB", (8, 8), (204, 51, 0)).convert(mode), kind)
    np.testing.assert_allclose(decode_image(content, "a").getpixel((0, 0)), (204, 51, 0), atol=10)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_the_turn_that_was_made_is_known(kind):
    (exif := Image.Exif())[0x0112] = 6
    image = decode_image(encoded(Image.new("RGB", (30, 20)), kind, exif=exif), "a")
    assert (image.size, image.info[ORIENTATION]) == ((20, 30), 6)


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    Image.new("CMYK", (30, 20), (0, 255, 255, 0)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (4, 4), 128 * 257).save(tmp_path / "deep.png")
    turned = load_image(tmp_path / "turned.jpg")
    assert (turned.size, turned.getpixel((0, 0))) == ((20, 30), (255, 0, 0))
    assert load_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert load_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)


def size_once_unpadded(square, original_size, quality=95):
    square.save(content := io.BytesIO(), "JPEG", quality=quality)
    return decode_image(content.getvalue(), "image", original_size).size


@given(st.integers(8, 120), st.sampled_from([75, 95]), st.booleans())
def test_padding_is_cropped_however_its_edge_rings(height, quality, upright):
    square = np.full((128, 128, 3), 255, np.uint8)
    square[(128 - height) // 2 :][:height] = (
        np.random.default_rng(height).integers(0, 2, (height, 128, 3)) * 255
    )
    size = (height, 128) if upright else (128, height)
    image = Image.fromarray(square.transpose(1, 0, 2) if upright else square)
    assert size_once_unpadded(image, (5 * size[0], 5 * size[1]), quality) == size


@pytest.mark.parametrize(("colour", "top"), [("black", 5), ("silver", 5), ("black", 39)])
def test_a_white_ground_is_not_taken_for_padding(colour, top):
    square = Image.new("RGB", (256, 256), "white")
    square.paste(colour, (127, top, 129, 200))
    assert size_once_unpadded(square, (600, 400)) == (256, 256)


def test_a_truncated_image_is_an_error(tmp_path):
    (path := tmp_path / "cut.jpg").write_bytes(encoded(Image.effect_noise((64, 64), 99), "JPEG")[:1200])
    with pytest.raises(InputError, match=r"cut\.jpg: .*truncated"):
        load_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_absurd_size_is_refused_from_the_header_alone(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 13000 13000 255 ")
    with pytest.raises(InputError, match="more than the limit of 150,000,000 pixels"):
        load_image(tmp_path / "huge.ppm")


def test_postscript_under_an_images_name_is_not_run(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "program.jpg", "EPS")
    with pytest.raises(InputError, match="not an image in a known format"):
        load_image(tmp_path / "program.jpg")
