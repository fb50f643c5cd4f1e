"""Files that must be refused, each with a reason that a person can act on."""

import gc
import random
import struct
import sys
import tracemalloc
import warnings
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from support.misread_files import misread_files
from support.sample_images import gradient, odd_images, saved, saved_tiff

import imgparquet as ip
from imgparquet.errors import ImageError, ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("error")

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM"]
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("image_format", FORMATS)
def test_a_file_cut_anywhere_is_refused(image_format, size):
    data = saved(NOISE, image_format)
    for length in [*range(1, 40, 3), *range(40, len(data) - 8, len(data) // 20)]:
        with pytest.raises(ImageError):
            ip.decode_image(data[:length], size=size)


def test_real_files_cut_short_are_refused(shared_data):
    for name, data in odd_images(shared_data).items():
        # The first frame of these two ends before the middle of the file.
        share = 5 if name in ("stereo-pond.mpo", "three-pages-grey.tiff") else 2
        with pytest.raises(ImageError, match="truncated"):
            ip.decode_image(data[: len(data) // share])


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", bytes(5000)], ids=["cut", "closed", "preallocated"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": b"thumbnail\xff\xd9"}])
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_half_downloaded_jpeg_is_refused_however_it_ends(mode, options, ending):
    data = saved(Image.fromarray(NOISE).convert(mode), "JPEG", **options)
    with pytest.raises(ImageError, match="truncated"):
        ip.decode_image(data[: len(data) * 3 // 4] + ending)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>404</title>", "not an image.*DOCTYPE"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (b"BMW owners' club, list of members", "not an image"),
        (b"\x1b[2J", r"not an image.*\\x1b"),
    ],
)
def test_a_file_that_is_no_image_says_what_it_is(data, reason):
    with pytest.raises(ImageError, match=reason):
        ip.decode_image(data)


@pytest.mark.parametrize("image_format", FORMATS)
def test_flipped_bytes_give_pixels_or_an_image_error(image_format):
    original, rng, refused = saved(gradient(16, 16), image_format), random.Random(0), 0
    for _ in range(150):
        data = bytearray(original)
        data[rng.randrange(min(len(data), 250))] = rng.randrange(256)
        try:
            assert ip.decode_image(data, size=8, max_pixels=10_000).shape == (8, 8, 3)
        except ImageError:
            refused += 1
    assert refused


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "P", "I;16"])
def test_damaged_pngs_leak_nothing(mode):
    data = bytearray(saved(Image.fromarray(NOISE[..., 0]).convert(mode), "PNG"))
    data[-100] ^= 1

    def references_to_none_after_failing(times):
        for _ in range(times):
            with pytest.raises(ImageError, match="damaged"):
                ip.decode_image(data)
        gc.collect()
        return sys.getrefcount(None)

    # The count is the whole process's, so one drop may have another cause. A leak shows in every round.
    counts = [references_to_none_after_failing(200) for _ in range(6)]
    assert np.median(np.diff(counts)) > -100


def test_heic_without_its_extra_names_the_extra(shared_data, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"imgparquet\[heif\]"):
        ip.decode_image((shared_data / "odd-images" / "rgb-8.heic").read_bytes())


@pytest.mark.parametrize(
    ("image_format", "options"), [*((name, {}) for name in FORMATS), ("WEBP", {"lossless": True})]
)
def test_the_pixel_limit_is_exact(image_format, options):
    data = saved(gradient(20, 30), image_format, **options)
    assert ip.decode_image(data, max_pixels=600).shape == (20, 30, 3)
    with pytest.raises(ImageError, match=r"30 wide and 20 high.*max_pixels"):
        ip.decode_image(data, max_pixels=599)


def claiming_60000_pixels_a_side(image_format):
    data = bytearray(saved(gradient(8, 8), image_format))
    if image_format == "PNG":
        struct.pack_into(">II", data, 16, 60_000, 60_000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif image_format == "TIFF":
        for offset in (18, 30):
            struct.pack_into("<I", data, offset, 60_000)
    else:
        fields = {"JPEG": (">HH", data.find(b"\xff\xc0") + 5), "GIF": ("<HH", 6), "BMP": ("<II", 18)}
        layout, offset = fields[image_format]
        struct.pack_into(layout, data, offset, 60_000, 60_000)
    return data


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "BMP", "TIFF"])
def test_a_bomb_is_refused_before_allocating(image_format):
    data = claiming_60000_pixels_a_side(image_format)
    tracemalloc.start()
    try:
        with pytest.raises(ImageError, match="60,000 wide and 60,000 high"):
            ip.decode_image(data, size=8)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("image_format", [name for name in FORMATS if name != "GIF"])
def test_pillows_own_pixel_limit_plays_no_part(image_format, monkeypatch):
    data = saved(NOISE, image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert ip.decode_image(data, size=16, color="gray").shape == (16, 16)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize("name", misread_files())
def test_flipped_bytes_in_rare_kinds_give_pixels_or_an_image_error(name):
    original, rng = misread_files()[name], random.Random(0)
    for _ in range(150):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        with suppress(ImageError), warnings.catch_warnings(action="ignore", category=ImgParquetWarning):
            assert ip.decode_image(data, size=8, max_pixels=10_000).shape == (8, 8, 3)


def test_a_tiff_of_complex_numbers_is_refused():
    with pytest.raises(ImageError, match="complex64"):
        ip.decode_image(saved_tiff(np.zeros((4, 5), np.complex64)))
