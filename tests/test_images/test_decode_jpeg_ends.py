"""A JPEG without its end marker is accepted exactly when it has all of its pixels."""

import re

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from support.sample_images import saved

import imgparquet as ip
from imgparquet.errors import ImageError

pytestmark = pytest.mark.filterwarnings("error")

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
KINDS = {
    "baseline": lambda: saved(NOISE, "JPEG"),
    "flat, so that its data ends in a zero": lambda: saved(np.full_like(NOISE, 128), "JPEG"),
    "gray": lambda: saved(NOISE[..., 0], "JPEG", optimize=True),
    "cmyk": lambda: saved(Image.fromarray(NOISE).convert("CMYK"), "JPEG"),
    "progressive": lambda: saved(NOISE, "JPEG", progressive=True),
    "restart markers": lambda: saved(NOISE, "JPEG", restart_marker_blocks=1),
    "stray bytes": lambda: saved(NOISE, "JPEG", restart_marker_blocks=1).replace(b"\xff\xdb", b"\0\xff\xdb"),
    "thumbnail": lambda: saved(NOISE, "JPEG", comment=saved(NOISE[:8, :8], "JPEG")),
    "12-bit": lambda: imagecodecs.jpeg8_encode(NOISE * np.uint16(16), 90, bitspersample=12),
    "lossless": lambda: imagecodecs.jpeg8_encode(NOISE, lossless=True),
}


@pytest.mark.parametrize("tail", [b"", b"\xff", b"\r\n", bytes(64), b"\xff" * 64, b" " * 5000], ids=len)
@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_jpeg_needs_no_end_marker(kind, tail):
    data = KINDS[kind]()
    for color in ("rgb", "gray"):
        pixels = ip.decode_image(data[:-2] + tail, color=color)
        assert np.array_equal(pixels, ip.decode_image(data, color=color))


@pytest.mark.parametrize("padding", [b"", b"\0", b"\xff"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_jpeg_that_lacks_pixels_is_refused_even_if_cut_at_a_marker(kind, padding):
    data = KINDS[kind]()
    markers = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for length in [*markers, *range(20, len(data) - 8, 37)]:
        with pytest.raises(ImageError, match="truncated"):
            ip.decode_image(data[:length] + padding * (len(data) - length))


def test_half_a_jpeg_followed_by_an_error_page_is_refused():
    data = KINDS["baseline"]()
    with pytest.raises(ImageError, match="truncated"):
        ip.decode_image(data[:-200] + b"<html>The connection was lost.</html>" * 99)
