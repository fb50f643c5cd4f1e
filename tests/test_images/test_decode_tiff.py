"""What a TIFF's tags and descriptions say about its pixels."""

import io

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.input_files import write_files
from support.sample_images import build, gradient, psnr, saved, saved_tiff

import imgparquet as ip
from imgparquet.errors import ImageError, ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("error")

RGB = gradient(32, 48)
BANDS = np.random.default_rng(0).integers(0, 4096, (32, 48, 13), np.uint16)
PLANES = BANDS.transpose(2, 0, 1)
TWO_FRAMES = np.stack([PLANES, PLANES[::-1]])
STACKS = {
    "unnamed axes": lambda: saved_tiff(BANDS),
    "unnamed axes, compressed": lambda: saved_tiff(BANDS, compression="zlib"),
    "a batch of one": lambda: saved_tiff(BANDS[np.newaxis]),
    "channels last": lambda: saved_tiff(BANDS, metadata={"axes": "YXC"}),
    "samples last": lambda: saved_tiff(BANDS, metadata={"axes": "YXS"}),
    "channels first": lambda: saved_tiff(PLANES, metadata={"axes": "CYX"}),
    "channels outermost": lambda: saved_tiff(TWO_FRAMES.swapaxes(0, 1), metadata={"axes": "CTYX"}),
    "imagej": lambda: saved_tiff(TWO_FRAMES, imagej=True, metadata={"axes": "ZCYX"}),
    "imagej with one directory": lambda: saved_tiff(PLANES, imagej=True, truncate=True, byteorder=">"),
    "ome": lambda: saved_tiff(TWO_FRAMES, ome=True, metadata={"axes": "TCYX"}),
    "ome, slices first": lambda: saved_tiff(TWO_FRAMES.swapaxes(0, 1), ome=True, metadata={"axes": "CZYX"}),
}


def native(data, **options):
    return ip.decode_image(data, color="native", **options)


@pytest.mark.parametrize("name", STACKS)
def test_recorded_axes_give_every_channel_of_the_first_frame(name):
    data = STACKS[name]()
    assert np.array_equal(native(data), BANDS)
    assert np.array_equal(ip.decode_image(data), np.rint(BANDS[..., :3] / 257))
    assert native(data, size=8).shape == (8, 8, 13)
    with pytest.raises(ImageError, match="48 wide and 32 high"):
        native(data, max_pixels=32 * 48 - 1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.permutations("TYXC"), st.lists(st.sampled_from([2, 5, 6]), min_size=4, max_size=4))
def test_axes_may_come_in_any_order(axes, lengths):
    frames = np.arange(np.prod(lengths), dtype=np.uint16).reshape(lengths)
    data = saved_tiff(frames.transpose(["TYXC".index(a) for a in axes]), metadata={"axes": "".join(axes)})
    assert np.array_equal(native(data), frames[0])


@pytest.mark.parametrize("name", ["unnamed axes", "unnamed axes, compressed", "channels first"])
def test_a_stack_that_is_cut_short_is_not_taken_for_its_first_page(name):
    data = STACKS[name]()
    for length in range(len(data) // 10, len(data) * 9 // 10, 1000):
        with pytest.raises(ImageError, match="truncated"):
            native(data[:length])


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}])
def test_slices_and_times_are_frames(options):
    assert np.array_equal(native(saved_tiff(PLANES, metadata={"axes": "ZYX"}, **options)), PLANES[0])


@pytest.mark.parametrize("name", ["channels first", "imagej", "ome"])
def test_one_page_that_an_editor_saved_with_the_stacks_description_is_whole(name):
    description = tifffile.TiffFile(io.BytesIO(STACKS[name]())).pages.first.description
    assert np.array_equal(native(saved(PLANES[0], "TIFF", description=description)), PLANES[0])


@pytest.mark.parametrize(
    ("shape", "expected", "assumed"),
    [((13, 32, 48), (32, 48), "only its first page"), ((20, 20, 200), (20, 20, 200), "its last axis")],
)
def test_a_guess_at_unnamed_axes_is_spoken(shape, expected, assumed, tmp_path):
    data = saved_tiff(np.zeros(shape, np.uint16))
    with pytest.warns(ImgParquetWarning, match=assumed):
        assert native(data).shape == expected
    with pytest.warns(ImgParquetWarning, match=rf"\.tif and 1 more: .*{assumed}.*axes"):
        build(write_files(tmp_path / "in", {"a.tif": data, "b.tif": data}), color="native")


@pytest.mark.parametrize("subifds", [None, 1])
@pytest.mark.parametrize("photometric", ["rgb", "ycbcr"])
def test_a_thumbnail_is_not_the_image(subifds, photometric):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1, subifds=subifds, metadata=None)
        pixels = np.asarray(Image.fromarray(RGB).convert("YCbCr")) if photometric == "ycbcr" else RGB
        writer.write(pixels, photometric=photometric, metadata=None)
    assert psnr(ip.decode_image(file.getvalue()), RGB) > 40
    with pytest.raises(ImageError, match="truncated"):
        ip.decode_image(file.getvalue()[:500])
    assert ip.decode_image(saved_tiff(RGB, subfiletype=1)).shape == RGB.shape


def heights(dtype, mark, declared):
    values = np.linspace(100, 900, 120).reshape(10, 12).astype(dtype)
    values[:4, :4] = mark
    return saved_tiff(values, extratags=[(42113, "s", 0, declared, True)] if declared else [])


@pytest.mark.parametrize(
    ("dtype", "mark", "declared"),
    [
        ("f4", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", np.finfo("f4").min, None),
        ("f8", np.finfo("f8").min, "-1.79769313486232e+308"),
        ("f4", 9.96921e36, "9.96921e+36"),
        ("f4", -9999.9, " -9999,9"),
        ("i2", -32768, "-32768"),
        ("u4", 2**32 - 1, "4294967295"),
    ],
)
def test_no_data_is_treated_like_nan(dtype, mark, declared):
    expected = ip.decode_image(heights("f8", np.nan, "nan"), color="gray")
    assert len(np.unique(expected)) > 100
    actual = ip.decode_image(heights(dtype, mark, declared), color="gray")
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(("dtype", "mark"), [("f4", -9999), ("i2", -32768), ("u2", 65535)])
def test_a_native_resize_does_not_blend_no_data_into_measurements(dtype, mark):
    pixels = native(heights(dtype, mark, str(mark)), size=(5, 6))
    assert pixels.dtype == dtype
    assert (pixels == mark).sum() == 4
    assert ((pixels >= 100) & (pixels <= 900)).sum() == 26


def test_a_customary_no_data_value_that_is_not_declared_is_spoken():
    with pytest.warns(ImgParquetWarning, match="-9999.*GDAL_NODATA"):
        ip.decode_image(heights("f4", -9999, None))


@pytest.mark.parametrize(
    ("photometric", "pixel", "extras", "rgba"),
    [
        ("separated", [255, 0, 0, 0, 51], ["unassalpha"], [0, 255, 255, 51]),
        ("separated", [51, 0, 0, 0, 51], ["assocalpha"], [0, 255, 255, 51]),
        ("separated", [255, 0, 0, 0, 9, 51], ["unspecified", "unassalpha"], [0, 255, 255, 51]),
        ("separated", [255, 0, 0, 0, 9], ["unspecified"], [0, 255, 255, 255]),
        ("rgb", [0, 51, 20, 51, 9], ["assocalpha", "unspecified"], [0, 255, 100, 51]),
        ("rgb", [0, 255, 100, 9, 51], ["unspecified", "unassalpha"], [0, 255, 100, 51]),
        ("minisblack", [100, 51, 9], ["unassalpha", "unspecified"], [100, 100, 100, 51]),
        ("cielab", [0, 0, 0, 51], ["unassalpha"], [0, 0, 0, 51]),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_declared_alpha_counts_wherever_it_is(photometric, pixel, extras, rgba, dtype):
    samples = np.full((6, 7, len(pixel)), pixel, dtype) * dtype(np.iinfo(dtype).max // 255)
    data = saved_tiff(samples, photometric=photometric, planarconfig="contig", extrasamples=extras)
    on_white = 255 - (255 - np.array(rgba[:3])) * rgba[3] / 255
    assert np.allclose(ip.decode_image(data, color="rgba"), rgba, atol=1)
    assert np.allclose(ip.decode_image(data, color="rgba", size=3), rgba, atol=3)
    assert np.allclose(ip.decode_image(data), on_white, atol=1)
    assert np.allclose(ip.decode_image(data, color="gray"), on_white @ [0.299, 0.587, 0.114], atol=1)


def retagged(data, strip=None, **values):
    """Overwrite tags of the first page, and its only strip, with what no library here writes."""
    file = io.BytesIO(data)
    page = tifffile.TiffFile(file).pages.first
    if strip:
        values["StripByteCounts"] = len(strip)
    for name, value in values.items():
        page.tags[name].overwrite(value)
    return file.getvalue()[: page.dataoffsets[0]] + strip if strip else file.getvalue()


def test_uncompressed_pixels_are_whole_whatever_count_of_bytes_is_declared():
    data = retagged(saved_tiff(RGB), StripByteCounts=10**7)
    assert np.array_equal(ip.decode_image(data), RGB)
    with pytest.raises(ImageError, match="truncated"):
        ip.decode_image(data[:-1])


def test_a_width_that_is_not_a_whole_number_is_damage():
    file = io.BytesIO(saved_tiff(RGB))
    tifffile.TiffFile(file).pages.first.tags["ImageWidth"].overwrite(4.5, dtype="f")
    with pytest.raises(ImageError, match="damaged"):
        ip.decode_image(file.getvalue())


def test_logluv_is_shown_with_a_gamma_of_two():
    # Neutral pixels with a luminance of 1/4 and 1/16, as four runs of bytes: two of log L, then u and v.
    strip = bytes([2, 62, 60, 2, 0, 0, 2, 86, 86, 2, 194, 194])
    plain = saved_tiff(np.zeros((1, 2, 3), np.int16), photometric="rgb")
    data = retagged(plain, strip, Compression=34676, PhotometricInterpretation=32845)
    assert np.allclose(ip.decode_image(data), [[[128], [64]]], atol=2)


def subsampled_ycbcr(orientation):
    """Each 2 × 2 block is four Y, then Cb and Cr."""
    ycc = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    blocks = ycc.reshape(16, 2, 24, 2, 3).swapaxes(1, 2).reshape(16, 24, 4, 3)
    packed = np.dstack([blocks[..., 0], blocks[..., 1:].mean(2).round().astype(np.uint8)]).tobytes()
    data = saved_tiff(ycc, photometric="ycbcr", extratags=[(274, "H", 1, orientation)])
    return retagged(data, packed, YCbCrSubSampling=(2, 2))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_subsampled_ycbcr_is_decoded_upright(orientation):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(RGB, "PNG", orientation=orientation))))
    assert psnr(ip.decode_image(subsampled_ycbcr(orientation)), upright) > 36
    assert psnr(ip.decode_image(subsampled_ycbcr(orientation), exif=False), RGB) > 36


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_planar_ycbcr_is_converted(compression):
    planes = np.asarray(Image.fromarray(RGB).convert("YCbCr")).transpose(2, 0, 1)
    data = saved_tiff(
        planes, photometric="ycbcr", planarconfig=2, compression=compression, subsampling=(1, 1)
    )
    assert psnr(ip.decode_image(data), RGB) > 36
