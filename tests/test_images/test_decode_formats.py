"""The variants of each format that people really have."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from support.sample_images import gradient, odd_images, psnr, saved, saved_tiff

import imgparquet as ip

pytestmark = pytest.mark.filterwarnings("error")

RGB = gradient(32, 48)
GRAY = RGB[..., 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)
IMAGE = Image.fromarray(RGB)
BILEVEL = GRAY > 100
BILEVEL_AS_RGB = np.dstack([BILEVEL * 255] * 3)
PALETTED = IMAGE.quantize(200)
PALETTED_AS_RGB = PALETTED.convert("RGB")
JPEG = saved(RGB, "JPEG", quality=95)
TWO_FRAMES = {"save_all": True, "append_images": [Image.new("RGB", IMAGE.size, "blue")]}
HALF_ALPHA = np.full_like(GRAY, 128)


def deepened(pixels, bits):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def jpeg_with_exif(exif):
    return JPEG[:2] + b"\xff\xe1" + (len(exif) + 8).to_bytes(2) + b"Exif\0\0" + exif + JPEG[2:]


# Name: a function that makes the file, and the RGB pixels that it shows.
VARIANTS = {
    "jpeg cmyk": (lambda: saved(IMAGE.convert("CMYK"), "JPEG", quality=95), RGB),
    "jpeg cmyk subsampled": (lambda: saved(IMAGE.convert("CMYK"), "JPEG", quality=95, subsampling=2), RGB),
    "jpeg without ycbcr": (lambda: saved(RGB, "JPEG", keep_rgb=True), RGB),
    "jpeg restart markers": (lambda: saved(RGB, "JPEG", quality=95, restart_marker_blocks=1), RGB),
    "jpeg 12-bit": (lambda: imagecodecs.jpeg8_encode(deepened(RGB, 12), 95, bitspersample=12), RGB),
    "jpeg lossless": (lambda: imagecodecs.jpeg8_encode(GRAY.copy(), lossless=True), GRAY_AS_RGB),
    "jpeg trailing video": (lambda: JPEG + b"\0\0\0\x18ftypmp42" + bytes(range(256)), RGB),
    "jpeg stray bytes": (lambda: JPEG.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1), RGB),
    "jpeg fill bytes": (lambda: JPEG.replace(b"\xff\xc0", b"\xff\xff\xff\xc0", 1), RGB),
    "jpeg samsung scan header": (lambda: JPEG.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1), RGB),
    "jpeg exif cut short": (lambda: jpeg_with_exif(b"MM\0*\0\0\0\x08\0\x09\x01"), RGB),
    "jpeg exif pointing outside": (lambda: jpeg_with_exif(b"II*\0\xff\xff\xff\x7f"), RGB),
    "jpeg orientation 9": (lambda: saved(RGB, "JPEG", quality=95, orientation=9), RGB),
    "png 16-bit": (lambda: imagecodecs.png_encode(deepened(RGB, 16)), RGB),
    "png animated": (lambda: saved(RGB, "PNG", **TWO_FRAMES), RGB),
    "png trailing bytes": (lambda: saved(RGB, "PNG") + b"\r\n", RGB),
    "png color key": (lambda: saved(GRAY, "PNG", transparency=0), np.where(GRAY_AS_RGB, GRAY_AS_RGB, 255)),
    "webp lossless": (lambda: saved(RGB, "WEBP", lossless=True), RGB),
    "webp animated": (lambda: saved(RGB, "WEBP", lossless=True, **TWO_FRAMES), RGB),
    "avif animated": (lambda: saved(RGB, "AVIF", quality=95, **TWO_FRAMES), RGB),
    "avif 10-bit": (lambda: imagecodecs.avif_encode(deepened(RGB, 10), bitspersample=10, speed=10), RGB),
    "gif": (lambda: saved(PALETTED, "GIF"), PALETTED_AS_RGB),
    "gif gray": (lambda: saved(GRAY, "GIF"), GRAY_AS_RGB),
    "gif without trailer": (lambda: saved(PALETTED, "GIF", **TWO_FRAMES)[:-1], PALETTED_AS_RGB),
    "bmp": (lambda: saved(RGB, "BMP"), RGB),
    "bmp bilevel": (lambda: saved(BILEVEL, "BMP"), BILEVEL_AS_RGB),
    "ppm": (lambda: saved(RGB, "PPM"), RGB),
    "pgm 16-bit": (lambda: saved(deepened(GRAY, 16), "PPM"), GRAY_AS_RGB),
    "pbm": (lambda: saved(BILEVEL, "PPM"), BILEVEL_AS_RGB),
    "jpeg 2000": (lambda: saved(RGB, "JPEG2000"), RGB),
    "jpeg 2000 16-bit": (lambda: saved(deepened(GRAY, 16), "JPEG2000"), GRAY_AS_RGB),
    "tiff lzw": (lambda: saved(RGB, "TIFF", compression="tiff_lzw"), RGB),
    "tiff jpeg": (lambda: saved(RGB, "TIFF", compression="jpeg", quality=95), RGB),
    "tiff jpeg ycbcr": (lambda: saved_tiff(RGB, compression="jpeg"), RGB),
    "tiff ycbcr": (lambda: saved(IMAGE.convert("YCbCr"), "TIFF", compression="tiff_lzw"), RGB),
    "tiff lab": (lambda: saved(IMAGE.convert("LAB"), "TIFF"), RGB),
    "tiff cmyk": (lambda: saved(IMAGE.convert("CMYK"), "TIFF"), RGB),
    "tiff palette": (lambda: saved(PALETTED, "TIFF"), PALETTED_AS_RGB),
    "tiff group 3": (lambda: saved(BILEVEL, "TIFF", compression="group3"), BILEVEL_AS_RGB),
    "tiff group 4": (lambda: saved(BILEVEL, "TIFF", compression="group4"), BILEVEL_AS_RGB),
    "tiff white is zero": (lambda: saved_tiff(255 - GRAY, photometric="miniswhite"), GRAY_AS_RGB),
    "tiff 12-bit": (lambda: saved_tiff(deepened(GRAY, 12), bitspersample=12), GRAY_AS_RGB),
    "tiff big tiled": (lambda: saved_tiff(RGB, bigtiff=True, tile=(32, 32), byteorder=">"), RGB),
    "tiff planar": (lambda: saved_tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig=2), RGB),
    "tiff five bands": (
        lambda: saved_tiff(np.dstack([RGB, GRAY, GRAY]), photometric="minisblack", planarconfig=1),
        RGB,
    ),
    "tiff infrared band": (lambda: saved_tiff(np.dstack([RGB, GRAY]), extrasamples=["unspecified"]), RGB),
    "tiff premultiplied": (
        lambda: saved_tiff(np.dstack([RGB // 2, HALF_ALPHA]), extrasamples=["assocalpha"]),
        RGB // 2 + 127,
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_shows_its_picture(name, capfd):
    make, expected = VARIANTS[name]
    data = make()
    small = Image.fromarray(np.asarray(expected, np.uint8)).resize((12, 8), Image.Resampling.BILINEAR)
    assert psnr(ip.decode_image(data), expected) > 36
    assert psnr(ip.decode_image(data, size=(8, 12), color="gray"), small.convert("L")) > 36
    assert ip.decode_image(data, color="rgba").shape == (32, 48, 4)
    assert ip.decode_image(data, size=9, fit="pad", color="native").shape[:2] == (9, 9)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("name", "bits"), [("png 16-bit", 16), ("jpeg 12-bit", 12), ("avif 10-bit", 10)])
def test_native_color_keeps_deep_values(name, bits):
    pixels = ip.decode_image(VARIANTS[name][0](), color="native")
    assert pixels.dtype == np.uint16
    assert psnr(pixels / (2**bits - 1) * 255, RGB) > 36


def test_a_deep_heic_is_rescaled_or_kept(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.encode("RGB;16", IMAGE.size, deepened(RGB, 16).tobytes(), tmp_path / "a.heic", quality=95)
    data = (tmp_path / "a.heic").read_bytes()
    assert psnr(ip.decode_image(data), RGB) > 35
    assert psnr(ip.decode_image(data, color="native") / 1023 * 255, RGB) > 35


def test_sixteen_bits_are_rescaled_not_clipped(shared_data):
    files = odd_images(shared_data)
    for name in ("grey-16.png", "rgb-16.png", "grey-16-bigendian.tif", "rgb-16.tiff"):
        native = ip.decode_image(files[name], color="native")
        assert native.max() > 255
        assert (ip.decode_image(files[name]) == np.atleast_3d(np.rint(native / 257))).all(), name


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0.2, 0.4, 0.6], "f4", [51, 102, 153]),
        ([0, 0.2, 1], "f2", [0, 51, 255]),
        ([0, 100, 255], "f8", [0, 100, 255]),
        ([-1, -0.6, 1], "f4", [0, 51, 255]),
        ([np.nan, -np.inf, np.inf, 0.2], "f4", [0, 0, 255, 51]),
        ([-3e38, 3e38], "f4", [0, 255]),
        ([-1000, 0, 4000], "i2", [0, 51, 255]),
        ([0, 20_000, 100_000], "u4", [0, 51, 255]),
    ],
)
def test_floats_and_wide_integers_span_0_to_1_widened_to_hold_every_value(values, dtype, expected):
    assert ip.decode_image(saved_tiff(np.array([values], dtype)), color="gray").tolist() == [expected]


@pytest.mark.parametrize(
    ("dtype", "value"), [("?", True), ("i2", -300), ("u2", 65535), ("u4", 2**32 - 1), ("f8", 2.5)]
)
def test_a_native_resize_keeps_dtype_and_level(dtype, value):
    data = saved_tiff(np.full((9, 9), value, dtype), photometric="minisblack")
    pixels = ip.decode_image(data, size=4, color="native")
    assert pixels.dtype == dtype
    assert np.allclose(pixels, value)
