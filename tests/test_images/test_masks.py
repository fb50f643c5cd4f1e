"""Masks and the affine matrix follow their image through every fit."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from support.input_files import write_files
from support.sample_images import FITS, build, gradient, netpbm, saved

from imgparquet.errors import ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("ignore:Rejected")

CLASSES = np.kron(np.array([[0, 1, 2], [3, 2, 1]], np.uint8), np.ones((20, 20), np.uint8))
PHOTO = saved(gradient(40, 60), "JPEG")


def paletted(indices):
    image = Image.fromarray(indices).convert("P")
    image.putpalette([9, 9, 9, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    return image


def build_pairs(tmp_path, masks, *, image=PHOTO, **options):
    """Build one copy of `image` for each mask's stem; a mask of None is missing."""
    write_files(tmp_path / "images", {name.split(".")[0] + ".jpg": image for name in masks})
    write_files(tmp_path / "masks", {name: data for name, data in masks.items() if data is not None})
    return build(tmp_path / "images", masks=tmp_path / "masks", **options)


def test_a_mask_keeps_its_class_numbers_however_it_was_saved(tmp_path):
    masks = {
        "palette.png": saved(paletted(CLASSES), "PNG"),
        "transparent.png": saved(paletted(CLASSES), "PNG", transparency=0),
        "gray.png": saved(CLASSES, "PNG"),
        "gray-as-rgb.png": saved(np.dstack([CLASSES] * 3), "PNG"),
        "gray-with-alpha.png": saved(Image.fromarray(CLASSES).convert("LA"), "PNG"),
        "gif.gif": saved(paletted(CLASSES), "GIF", optimize=False),
        "bmp.bmp": saved(paletted(CLASSES), "BMP"),
        "tiff.tif": saved(paletted(CLASSES), "TIFF"),
        "webp.webp": saved(CLASSES, "WEBP", lossless=True),
    }
    result = build_pairs(tmp_path, masks)[:]["mask"]
    assert result.dtype == np.uint8
    assert np.array_equal(result, [CLASSES] * len(masks))


def test_a_mask_keeps_its_class_numbers_whatever_depth_its_header_states(tmp_path):
    masks = {
        "binary.pgm": netpbm(CLASSES, 20),
        "text.pgm": netpbm(CLASSES, 3, as_text=True),
        "deep.pgm": netpbm(CLASSES, 4095),
        "shallow.jp2": imagecodecs.jpeg2k_encode(CLASSES, bitspersample=2),
        "deeper.jp2": imagecodecs.jpeg2k_encode(CLASSES.astype(np.uint16), bitspersample=12),
    }
    ds = build_pairs(tmp_path, masks)
    assert np.array_equal(ds[:]["mask"], [CLASSES] * len(masks))


def test_masks_that_were_saved_with_loss_are_counted_in_one_warning(tmp_path):
    mask = np.where(np.roll(CLASSES, 3) > 1, 255, 0).astype(np.uint8)
    lossy = {
        "a.jpg": saved(mask, "JPEG"),
        "misnamed.png": saved(mask, "JPEG"),
        "b.webp": saved(np.zeros_like(mask), "WEBP"),
        "c.tif": saved(mask, "TIFF", compression="jpeg"),
        "d.jp2": saved(mask, "JPEG2000", irreversible=True),
        "e.avif": saved(mask, "AVIF", speed=10),
    }
    exact = {"f.png": saved(mask, "PNG"), "g.jp2": saved(mask, "JPEG2000")}
    exact["h.webp"] = saved(mask, "WEBP", lossless=True)
    with pytest.warns(ImgParquetWarning, match=r"\.jpg and 5 more: its mask is in a lossy format.*PNG"):
        assert len(build_pairs(tmp_path, lossy | exact)) == 9


@pytest.mark.parametrize(
    ("values", "dtype"), [(CLASSES > 1, np.uint8), (CLASSES * np.uint16(1000), np.uint16)], ids=["1", "16"]
)
def test_one_bit_and_sixteen_bit_masks_keep_their_values(tmp_path, values, dtype):
    mask = build_pairs(tmp_path, {"a.png": saved(values, "PNG")}, size=(20, 30))[0]["mask"]
    assert mask.dtype == dtype
    assert np.array_equal(mask, values[::2, ::2])


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_image_mask_and_affine_agree_on_where_a_box_is(tmp_path, fit, orientation):
    left, top, right, bottom = 150, 60, 250, 130
    upright = np.zeros((201, 363), np.uint8)
    upright[top:bottom, left:right] = 1
    stored = {1: upright, 6: np.rot90(upright), 7: upright[::-1, ::-1].T}[orientation]
    image = saved(stored * 255, "JPEG", orientation=orientation, quality=100)
    options = {"size": (50, 64), "fit": fit, "color": "gray", "geometry": True}
    row = build_pairs(tmp_path, {"a.png": saved(upright, "PNG")}, image=image, **options)[0]

    assert tuple(row["original_size"]) == upright.shape
    (x0, x1), (y0, y1) = row["affine"] @ [[left, right], [top, bottom], [1, 1]]
    y, x = np.indices(row["image"].shape) + 0.5
    assert np.array_equal(row["mask"] == 1, (x0 <= x) & (x < x1) & (y0 <= y) & (y < y1))
    centre = [np.average(axis, weights=row["image"]) for axis in (x, y)]
    assert centre == pytest.approx([(x0 + x1) / 2, (y0 + y1) / 2], abs=0.05)
    assert row["image"].sum() / 255 == pytest.approx((x1 - x0) * (y1 - y0), rel=0.01)


@pytest.mark.parametrize(("options", "fill"), [({}, 255), ({"mask_fill": 0}, 0), ({"mask_fill": -1}, -1)])
def test_padding_is_the_fill_and_no_class_is_invented(tmp_path, options, fill):
    masks = {"a.png": saved(CLASSES * 50 + 10, "PNG")}
    mask = build_pairs(tmp_path, masks, size=27, fit="pad", **options)[0]["mask"]
    assert set(mask[4:22].ravel()) == {10, 60, 110, 160}
    assert set(mask[:4].ravel()) == set(mask[22:].ravel()) == {fill}


def test_a_mask_is_turned_by_its_own_tag(tmp_path):
    image = saved(gradient(40, 60), "JPEG", orientation=6)
    ds = build_pairs(tmp_path, {"a.png": saved(CLASSES, "PNG", orientation=6)}, image=image)
    assert np.array_equal(ds[0]["mask"], np.rot90(CLASSES, -1))


def test_a_mask_drawn_on_stored_pixels_needs_exif_off(tmp_path):
    image = saved(gradient(40, 60), "JPEG", orientation=6)
    masks = {"stored.png": saved(CLASSES, "PNG"), "upright.png": saved(np.rot90(CLASSES, -1), "PNG")}
    (rejection,) = build_pairs(tmp_path / "on", masks, image=image).rejected()
    assert rejection["path"] == "stored.jpg" and "exif=False" in rejection["reason"]
    row = build_pairs(tmp_path / "off", masks, image=image, exif=False)[0]
    assert row["path"] == "stored.jpg" and np.array_equal(row["mask"], CLASSES)


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (None, "mask"),
        (saved(CLASSES[1:], "PNG"), "60 wide and 39 high"),
        (saved(CLASSES, "PNG")[:60], "truncated"),
        (saved(paletted(CLASSES).convert("RGB"), "PNG"), "colours"),
        (saved(np.dstack([CLASSES * 0, CLASSES]), "PNG"), "alpha"),
    ],
    ids=["missing", "other size", "truncated", "colours", "alpha"],
)
def test_an_unusable_mask_rejects_the_pair(tmp_path, mask, reason):
    ds = build_pairs(tmp_path, {"good.png": saved(CLASSES, "PNG"), "bad.png": mask})
    (rejection,) = ds.rejected()
    assert list(ds[:]["path"]) == ["good.jpg"]
    assert rejection["path"] == "bad.jpg"
    assert reason in rejection["reason"] and "mask" in rejection["reason"]
