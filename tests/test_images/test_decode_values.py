"""Files give the values and the orientation that they store, and valid ones are never called damaged."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin
from support.sample_images import gradient, netpbm, psnr, saved, saved_tiff, xmp

import imgparquet as ip
from imgparquet.errors import ImageError

pytestmark = pytest.mark.filterwarnings("error")

RGB = gradient(32, 48)


def values_up_to(white, channels):
    shape = (33, 34, channels) if channels > 1 else (33, 34)
    values = np.random.default_rng(white).integers(0, white + 1, shape, np.min_scalar_type(white))
    values[0, :2] = white
    return values


def check_stored_and_scaled(data, values, white):
    native = ip.decode_image(data, color="native")
    assert native.dtype == values.dtype
    assert np.array_equal(native, values)
    assert np.abs(ip.decode_image(data) - np.atleast_3d(values)[..., :3] / white * 255).max() <= 0.501


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from([1, 20, 255, 256, 4095, 65535]) | st.integers(1, 65535), st.booleans(), st.booleans())
def test_netpbm_gives_its_stored_values(white, is_color, as_text):
    values = values_up_to(white, 3 if is_color else 1)
    data = netpbm(values, white, as_text=as_text)
    check_stored_and_scaled(data, values, white)
    with pytest.raises(ImageError, match="truncated"):
        ip.decode_image(data[:-20])


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("bits", [1, 4, 8, 12, 16, 20])
def test_jpeg_2000_gives_its_stored_values(bits, channels, container):
    values = values_up_to(2**bits - 1, channels)
    data = imagecodecs.jpeg2k_encode(values, bitspersample=bits, codecformat=container, reversible=True)
    check_stored_and_scaled(data, values, 2**bits - 1)
    for length in range(5, len(data) - 8, len(data) // 9):
        with pytest.raises(ImageError):
            ip.decode_image(data[:length])


def test_signed_jpeg_2000_keeps_its_sign_and_shows_zero_as_grey():
    values = np.tile(np.array([-32768, 0, 32767], np.int16), (40, 20))
    data = imagecodecs.jpeg2k_encode(values)
    assert np.array_equal(ip.decode_image(data, color="native"), values)
    assert ip.decode_image(data, color="gray")[0, :3].tolist() == [0, 128, 255]


@pytest.mark.parametrize(("mode", "scale"), [("RGBa", 1), ("RGBa;16", 257)])
def test_premultiplied_heic_is_made_straight(mode, scale):
    pillow_heif = pytest.importorskip("pillow_heif")
    pixels = np.full((16, 16, 4), (100, 50, 20, 128), np.min_scalar_type(scale * 255)) * scale
    file = io.BytesIO()
    pillow_heif.encode(mode, (16, 16), pixels.tobytes(), file, quality=-1, chroma=444)
    assert np.allclose(ip.decode_image(file.getvalue(), color="rgba"), (199, 100, 40, 128), atol=3)
    assert np.allclose(ip.decode_image(file.getvalue()), (227, 177, 147), atol=3)


def png_with_text(keyword, text, *, international=False, compressed=False):
    info = PngImagePlugin.PngInfo()
    (info.add_itxt if international else info.add_text)(keyword, text, zip=compressed)
    return saved(RGB, "PNG", pnginfo=info)


def exif_block(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


def hexadecimal_exif(orientation):
    return f"\nexif\n{len(exif_block(orientation)):8}\n{exif_block(orientation).hex()}\n"


TURNED = {
    "jpeg": lambda n: saved(RGB, "JPEG", xmp=xmp(n)),
    "jpeg, as an element": lambda n: saved(RGB, "JPEG", xmp=b"<tiff:Orientation>%d</tiff:Orientation>" % n),
    "jpeg with other exif": lambda n: saved(RGB, "JPEG", xmp=xmp(n), exif=Image.Exif().tobytes()),
    "jpeg whose exif wins": lambda n: saved(RGB, "JPEG", xmp=xmp(6), orientation=n),
    "webp": lambda n: saved(RGB, "WEBP", xmp=xmp(n), lossless=True),
    "avif": lambda n: saved(RGB, "AVIF", xmp=xmp(n), speed=10),
    "tiff": lambda n: saved(RGB, "TIFF", tiffinfo={700: xmp(n)}),
    "png xmp": lambda n: png_with_text("XML:com.adobe.xmp", xmp(n).decode(), international=True),
    "png zipped xmp": lambda n: png_with_text(
        "XML:com.adobe.xmp", xmp(n).decode(), international=True, compressed=True
    ),
    "png exif text": lambda n: png_with_text("exif", exif_block(n)),
    "png profile": lambda n: png_with_text("Raw profile type exif", hexadecimal_exif(n)),
    "png zipped profile": lambda n: png_with_text(
        "Raw profile type exif", hexadecimal_exif(n), compressed=True
    ),
    "tiff ycbcr": lambda n: saved(Image.fromarray(RGB).convert("YCbCr"), "TIFF", tiffinfo={700: xmp(n)}),
}


@pytest.mark.parametrize("name", TURNED)
def test_orientation_in_xmp_or_text_is_applied(name):
    for orientation in range(1, 9):
        data = TURNED[name](orientation)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(RGB, "PNG", orientation=orientation))))
        assert psnr(ip.decode_image(data), upright) > 33
        assert psnr(ip.decode_image(data, exif=False), RGB) > 33


@pytest.mark.parametrize("text", ["", "\nexif\n4\nnot hexadecimal", "\n\n\n4"])
def test_malformed_text_in_a_png_is_ignored(text):
    assert np.array_equal(ip.decode_image(png_with_text("Raw profile type exif", text)), RGB)


@pytest.mark.parametrize("mode", ["RGB", "LA"])
def test_a_whole_png_needs_no_end_chunk(mode):
    data = saved(Image.fromarray(RGB).convert(mode), "PNG")
    for ending in (b"", data[-12:-5], bytes(50)):
        assert np.array_equal(ip.decode_image(data[:-12] + ending), ip.decode_image(data))
    start = data.index(b"IDAT")
    half = data[start : start + 50]
    with pytest.raises(ImageError, match="truncated"):
        ip.decode_image(data[: start - 4] + (46).to_bytes(4) + half + zlib.crc32(half).to_bytes(4))


@pytest.mark.parametrize("widths", [(4, 4, 4, 4), (2, 3, 1, 0), (10, 10, 10, 2), (11, 11, 10, 0)])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_bmp_may_have_any_bit_fields(widths, direction):
    whites, shifts = 2 ** np.array(widths) - 1, np.cumsum([0, *widths[:3]])
    values = np.random.default_rng(0).integers(0, whites + 1, (5, 7, 4))
    size = 2 if sum(widths) <= 16 else 4
    rows = [row.astype(f"<u{size}").tobytes() for row in (values << shifts).sum(2)[::-direction]]
    header = struct.pack(
        "<2s8xIIiiHHI20x4I", b"BM", 70, 56, 7, 5 * direction, 1, 8 * size, 3, *whites << shifts
    )
    data = header + b"".join(row + bytes(-len(row) % 4) for row in rows)
    used = whites > 0
    assert np.array_equal(
        ip.decode_image(data, color="native"), np.rint(values[..., used] / whites[used] * 255)
    )
    with pytest.raises(ImageError, match="truncated"):
        ip.decode_image(data[:-5])


def apple_png():
    data, chunk = saved(RGB, "PNG"), b"CgBI\x50\0\x20\6"
    return data[:8] + (4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + data[8:]


UNSUPPORTED = {
    "JPEG-LS": lambda: imagecodecs.jpegls_encode(RGB),
    "Apple's PNG": apple_png,
    "YCbCr with alpha": lambda: saved_tiff(np.zeros((4, 6, 4), "u1"), photometric="ycbcr", extrasamples=[2]),
    "16-bit YCbCr": lambda: saved_tiff(RGB.astype("u2"), photometric="ycbcr"),
    "Lab in floats": lambda: saved_tiff(RGB.astype("f4"), photometric="cielab"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_valid_file_that_no_decoder_reads_is_called_unsupported(name):
    with pytest.raises(ImageError, match=r"^this kind of \w+ file is unsupported"):
        ip.decode_image(UNSUPPORTED[name]())


def test_real_files_of_rare_kinds(shared_data):
    files = {path.name: path.read_bytes() for path in (shared_data / "more-images").iterdir()}
    for name in ("extra-channels.tif", "exif_imagemagick_orientation.png"):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(files[name]))).convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        assert psnr(ip.decode_image(files[name]), on_white) > 50
    is_transparent = ip.decode_image(files["cmyk-4c-8b.tiff"], color="native")[..., 4] == 0
    assert is_transparent.any()
    assert (ip.decode_image(files["cmyk-4c-8b.tiff"])[is_transparent] == 255).all()
    assert np.array_equal(ip.decode_image(files["rgb32bf.bmp"]), imagecodecs.bmp_decode(files["rgb32bf.bmp"]))
    assert np.array_equal(ip.decode_image(files["24_ls.jpg"]), imagecodecs.ljpeg_decode(files["24_ls.jpg"]))
    assert ip.decode_image(files["lab-a-8.tiff"], color="native").shape == (340, 589, 4)
    assert ip.decode_image(files["logluv-3c-16b.tiff"]).tolist() == [[[0, 0, 0]]]
    with pytest.raises(ImageError, match=r"^this kind of TIFF file is unsupported"):
        ip.decode_image(files["planar-yuv420-jpeg-lzw.tif"])
