"""A dataset gives back what `decode_image` gives, under every `store`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.input_files import write_files
from support.sample_images import build, gradient, odd_images, psnr, saved

import imgparquet as ip

pytestmark = pytest.mark.filterwarnings("ignore:Rejected")

STORES = ["array", "original", "png", "jpeg"]
GOOD = saved(gradient(20, 30), "JPEG")


@pytest.mark.parametrize(
    ("store", "color", "fit"),
    [
        *((store, "rgb", "crop") for store in STORES),
        *((store, "gray", "inside") for store in STORES),
        *((store, "rgba", "pad") for store in ("array", "original", "png")),
    ],
)
def test_every_odd_image_reads_back_as_it_decodes(shared_data, tmp_path, store, color, fit):
    files, options = odd_images(shared_data), {"size": (96, 80), "fit": fit, "color": color}
    batch = build(write_files(tmp_path / "images", files), store=store, **options)[:]
    assert sorted(batch["path"]) == sorted(files)
    for name, pixels in zip(batch["path"], batch["image"], strict=True):
        expected = ip.decode_image(files[name], **options)
        if store == "jpeg":
            assert psnr(pixels, expected) > 22, name
        else:
            assert np.array_equal(pixels, expected), name


@pytest.mark.parametrize(
    ("name", "store"),
    [
        *((name, "png") for name in ("grey-16.png", "grey-alpha-16.png", "rgb-16.tiff", "cmyk-words.jpg")),
        *((name, store) for name in ("bilevel.png", "rgb-float32.tiff") for store in ("array", "original")),
    ],
)
def test_native_pixels_are_stored_without_loss(shared_data, tmp_path, name, store):
    data = (shared_data / "odd-images" / name).read_bytes()
    pixels = build(write_files(tmp_path / "images", {name: data}), color="native", store=store)[0]["image"]
    expected = ip.decode_image(data, color="native")
    assert pixels.dtype == expected.dtype and np.array_equal(pixels, expected)


@pytest.mark.parametrize("store", STORES)
def test_bad_files_are_rejected_by_name_with_a_reason(tmp_path, store):
    bad = {
        "cut.jpg": (GOOD[:-40], "truncated"),
        "cut.png": (saved(gradient(20, 30), "PNG")[:-40], "truncated"),
        "empty.jpg": (b"", "empty"),
        "page.JPG": (b"<html>Not found</html>", "not an image"),
        "large.png": (saved(gradient(21, 30), "PNG"), "max_pixels"),
    }
    files = {"really-a-jpeg.png": GOOD} | {name: data for name, (data, _) in bad.items()}
    ds = build(write_files(tmp_path / "images", files), store=store, max_pixels=600)
    reasons = {rejection["path"]: rejection["reason"] for rejection in ds.rejected()}
    assert list(ds[:]["path"]) == ["really-a-jpeg.png"]
    assert reasons.keys() == bad.keys()
    for name, (_, reason) in bad.items():
        assert reason in reasons[name]


@pytest.mark.parametrize("store", STORES)
def test_exif_off_keeps_the_stored_pixels(tmp_path, store):
    folder = write_files(tmp_path / "images", {"a.jpg": saved(gradient(20, 30), "JPEG", orientation=6)})
    row = build(folder, store=store, exif=False, geometry=True)[0]
    assert psnr(row["image"], gradient(20, 30)) > 30
    assert tuple(row["original_size"]) == (20, 30)
    assert row["affine"].tolist() == [[1, 0, 0], [0, 1, 0]]


@settings(max_examples=20)
@given(
    pixels=arrays(
        st.sampled_from([np.uint8, np.uint16]),
        st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    )
)
def test_a_png_cell_is_lossless(tmp_path_factory, pixels):
    field = ip.UnischemaField("image", pixels.dtype.type, pixels.shape, ip.CompressedImageCodec("png"))
    ds = ip.write_dataset([{"image": pixels}], tmp_path_factory.mktemp("png"), [field], scheduler="sync")
    assert np.array_equal(ds[0]["image"], pixels)
