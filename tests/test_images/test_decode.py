"""`decode_image` on real files of every kind, checked against Pillow."""

import csv
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.sample_images import FITS, gradient, odd_images, psnr, saved

import imgparquet as ip
from imgparquet.errors import OptionError

pytestmark = pytest.mark.filterwarnings("error")

CHANNELS = {"rgb": (3,), "gray": (), "rgba": (4,)}
# Pillow clips or cannot open these.
DEEP_OR_HEIC = ("-16", "float32", ".heic")


def upright_on_white(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def fitted_by_pillow(image, size, fit):
    width_height, bilinear = size[::-1], Image.Resampling.BILINEAR
    if fit == "crop":
        return ImageOps.fit(image, width_height, bilinear)
    if fit == "stretch":
        return image.resize(width_height, bilinear)
    if fit == "cover":
        return ImageOps.cover(image, width_height, bilinear)
    inside = ImageOps.contain(image, width_height, bilinear)
    if fit == "inside":
        return inside
    canvas = Image.new(image.mode, width_height)
    canvas.paste(inside, ((canvas.width - inside.width) // 2, (canvas.height - inside.height) // 2))
    return canvas


def test_native_color_keeps_size_depth_and_channels(shared_data):
    files = odd_images(shared_data)
    with open(shared_data / "odd-images" / "SOURCES.tsv") as table:
        for facts in csv.DictReader(table, delimiter="\t"):
            pixels = np.atleast_3d(ip.decode_image(files[facts["file"]], color="native"))
            channels = int(facts["native_channels"])
            if "palette" in facts["kind"]:
                channels = 4 if "transparency" in facts["kind"] else 3
            assert pixels.shape == (int(facts["upright_height"]), int(facts["upright_width"]), channels)
            assert pixels.dtype == facts["native_dtype"], facts["file"]


def test_eight_bit_files_match_pillow_in_every_color(shared_data):
    for name, data in odd_images(shared_data).items():
        if not any(part in name for part in DEEP_OR_HEIC):
            expected = upright_on_white(data)
            rgba = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
            assert psnr(ip.decode_image(data), expected) > 50, name
            assert psnr(ip.decode_image(data, color="gray"), expected.convert("L")) > 45, name
            assert psnr(ip.decode_image(data, color="rgba"), rgba) > 50, name


@pytest.mark.parametrize("fit", FITS)
def test_every_odd_image_fits_as_pillow_fits_it(shared_data, fit):
    for name, data in odd_images(shared_data).items():
        expected = fitted_by_pillow(Image.fromarray(ip.decode_image(data)), (60, 75), fit)
        results = {
            color: ip.decode_image(data, size=(60, 75), fit=fit, color=color)
            for color in (*CHANNELS, "native")
        }
        assert psnr(results["rgb"], expected) > 33, name
        assert psnr(results["gray"], expected.convert("L")) > 33, name
        for color, pixels in results.items():
            assert pixels.shape[:2] == expected.size[::-1], name
            assert pixels.flags.writeable and pixels.flags.c_contiguous and pixels.dtype.isnative
            if color != "native":
                assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, CHANNELS[color]), name


@pytest.mark.parametrize("size", [224, 160])
def test_resized_photos_stay_within_35_db_of_a_full_size_decode(shared_data, size):
    scores = []
    for path in (shared_data / "photos").iterdir():
        with Image.open(path) as image:
            expected = fitted_by_pillow(ImageOps.exif_transpose(image).convert("RGB"), (size, size), "crop")
        scores.append(psnr(ip.decode_image(path.read_bytes(), size=size), expected))
    assert np.percentile(scores, 5) >= 35


@settings(max_examples=150)
@given(
    source=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    size=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    fit=st.sampled_from(["crop", "stretch"]),
    image_format=st.sampled_from(["PNG", "JPEG"]),
    orientation=st.integers(1, 8),
)
def test_any_size_resizes_without_a_shift(source, size, fit, image_format, orientation):
    data = saved(gradient(*source), image_format, orientation=orientation, quality=100, subsampling=0)
    expected = fitted_by_pillow(upright_on_white(data), size, fit)
    assert psnr(ip.decode_image(data, size=size, fit=fit), expected) > 40


@pytest.mark.parametrize(("fit", "shape"), [("inside", (1, 8, 3)), ("pad", (8, 8, 3)), ("crop", (8, 8, 3))])
def test_a_sliver_keeps_at_least_one_row(fit, shape):
    pixels = ip.decode_image(saved(np.full((1, 5000), 200, np.uint8), "PNG"), size=8, fit=fit)
    assert (pixels.shape, pixels.max()) == (shape, 200)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_all_eight_orientations_come_out_upright_unless_exif_is_off(image_format, mode):
    stored = Image.fromarray(gradient(24, 40)).convert(mode)
    for orientation in range(1, 9):
        data = saved(stored, image_format, orientation=orientation)
        assert psnr(ip.decode_image(data), upright_on_white(data)) > 50, orientation
        assert psnr(ip.decode_image(data, exif=False), stored.convert("RGB")) > 30, orientation


def test_the_color_under_transparent_pixels_never_shows():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:, :4], pixels[:, 4:] = (255, 0, 0, 255), (0, 255, 0, 0)
    data = saved(pixels, "PNG")
    assert ip.decode_image(data)[0, 3:5].tolist() == [[255, 0, 0], [255, 255, 255]]
    red, green, _, alpha = ip.decode_image(data, size=1, color="rgba")[0, 0]
    assert (red, green) == (255, 0) and alpha in (127, 128)


def test_padding_is_transparent_in_rgba():
    alpha = ip.decode_image(saved(gradient(4, 8), "PNG"), size=8, fit="pad", color="rgba")[:, 0, 3]
    assert alpha.tolist() == [0, 0, 255, 255, 255, 255, 0, 0]


def test_threads_get_the_same_pixels(shared_data):
    files = [data for data in odd_images(shared_data).values() if len(data) < 100_000]
    expected = [ip.decode_image(data, size=40) for data in files]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda data: ip.decode_image(data, size=40), files * 3))
    assert np.array_equal(results, expected * 3)


def test_decoding_is_silent_and_loads_only_the_decoder_it_needs(shared_data):
    script = (
        "import sys, pathlib, imgparquet as ip;"
        "ip.decode_image(pathlib.Path(sys.argv[1]).read_bytes(), color='rgba');"
        "print(*{'PIL', 'imageio', 'tifffile', 'simplejpeg', 'dask'} & set(sys.modules), end='')"
    )
    # libpng has a remark to make about every interlaced file.
    interlaced = shared_data / "odd-images" / "interlaced-rgba.png"
    result = subprocess.run([sys.executable, "-c", script, interlaced], capture_output=True, check=True)
    assert (result.stdout, result.stderr) == (b"", b"")


@pytest.mark.parametrize("kind", [bytearray, memoryview, lambda data: np.frombuffer(data, np.uint8)])
def test_any_buffer_of_bytes_decodes(kind):
    assert np.array_equal(ip.decode_image(kind(saved(gradient(5, 7), "PNG"))), gradient(5, 7))


@pytest.mark.parametrize("data", ["cat.jpg", None, 3, gradient(4, 4)])
def test_anything_but_bytes_is_refused(data):
    with pytest.raises(OptionError, match="bytes of an image file"):
        ip.decode_image(data)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("size", size) for size in (0, -1, 2.5, "224", True, (3,), (3, 4, 5), (3, None), 10**6)),
        ("fit", "fill"),
        ("color", "RGB"),
        ("color", ["rgb"]),
        ("exif", "no"),
        ("max_pixels", 0),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises(OptionError, match=option):
        ip.decode_image(saved(gradient(4, 4), "PNG"), **{option: value})


def test_covering_a_sliver_is_refused_before_it_fills_memory():
    with pytest.raises(ip.errors.ImageError, match="to cover the size"):
        ip.decode_image(saved(np.zeros((1, 60_000), np.uint8), "PNG"), size=256, fit="cover")
