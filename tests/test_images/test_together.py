"""Small PNGs and photos are decoded many files at a time, and each still gets what `decode_image` gives it."""

import io
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.input_files import build, write_files

import imgparquet as ip
from imgparquet._images import together
from imgparquet.errors import ImageError


def noisy_pngs(count, shape, seed=0):
    """Smooth ramps with noise, so that the encoder uses each kind of filter."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        pixels = rng.integers(0, 9, shape).cumsum(rng.integers(2)) + rng.integers(256)
        Image.fromarray(pixels.astype(np.uint8)).save(buffer := io.BytesIO(), "png")
        yield buffer.getvalue()


def assert_built_as_decoded(files, folder, **options):
    named = {f"{number}.png": data for number, data in enumerate(files)}
    with warnings.catch_warnings(action="ignore"):
        ds = build(ip.from_images(write_files(folder / "in", named), **options), folder)
    stored = {row["path"]: row["image"] for row in ds.reader()}
    for name, data in named.items():
        try:
            expected = ip.decode_image(data, **options)
        except ImageError:
            assert name not in stored
        else:
            assert stored[name].dtype == expected.dtype
            assert np.array_equal(stored[name], expected)


@pytest.mark.parametrize("color", ["rgb", "gray", "rgba", "native"])
@pytest.mark.parametrize("shape", [(7, 5), (1, 1), (5, 7, 3), (6, 6, 4)])
def test_files_that_are_alike_take_one_decoder(tmp_path, monkeypatch, shape, color):
    calls, decode = [], together.decode
    monkeypatch.setattr(together, "decode", lambda *arguments: calls.append(decode(*arguments)) or calls[-1])
    assert_built_as_decoded(noisy_pngs(20, shape), tmp_path, color=color)
    assert len(calls) == 1


@pytest.mark.parametrize("options", [{"size": 4}, {"size": (7, 5)}, {"size": (5, 7), "fit": "pad"}])
def test_a_size_is_still_applied(tmp_path, options):
    assert_built_as_decoded(noisy_pngs(5, (7, 5)), tmp_path, **options)


def test_the_pixel_limit_holds_for_each_file(tmp_path):
    assert_built_as_decoded(noisy_pngs(5, (7, 5)), tmp_path / "fits", max_pixels=35)
    with pytest.raises(ip.ImgParquetError, match="5 rejected"):
        assert_built_as_decoded(noisy_pngs(5, (7, 5)), tmp_path / "large", max_pixels=34)


@given(st.integers(0, 3), st.integers(0, 200), st.integers(0, 255), st.booleans())
def test_one_damaged_file_changes_no_other(tmp_path_factory, victim, offset, flip, is_cut):
    files = list(noisy_pngs(4, (7, 5)))
    data = bytearray(files[victim])
    data[offset % len(data)] ^= flip
    files[victim] = bytes(data[: offset % len(data)] if is_cut else data)
    assert_built_as_decoded(files, tmp_path_factory.mktemp("damaged"))


@pytest.mark.parametrize("rows", [6, 8])
def test_a_file_with_other_rows_than_its_header_says_shifts_no_other(tmp_path, rows):
    files = list(noisy_pngs(4, (7, 5)))
    files[1] = files[1][:33] + next(noisy_pngs(1, (rows, 5)))[33:]
    assert_built_as_decoded(files, tmp_path)


def jpeg(rng, height, width, mode="RGB", orientation=1, **saving):
    image = Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize((width, height)).convert(mode)
    (exif := Image.Exif())[0x112] = orientation
    image.save(buffer := io.BytesIO(), "jpeg", exif=exif, **saving)
    return buffer.getvalue()


@pytest.mark.parametrize("fit", ["crop", "stretch"])
@pytest.mark.parametrize("size", [8, 96, (100, 131)])
def test_photos_of_any_size_and_kind(tmp_path, size, fit):
    rng = np.random.default_rng(0)
    files = [jpeg(rng, *rng.integers(1, 700, 2), subsampling=n % 3) for n in range(30)]
    files += [jpeg(rng, 96, 96), jpeg(rng, 96, 200), jpeg(rng, 97, 96), jpeg(rng, 300, 200, progressive=True)]
    files += [jpeg(rng, 200, 300, "L"), jpeg(rng, 200, 300, "CMYK"), jpeg(rng, 200, 300, orientation=6)]
    tall = jpeg(rng, 600, 100)
    files += [tall[:-400], tall[:-400] + tall[-2:], *noisy_pngs(1, (7, 5))]  # damaged below the crop
    assert_built_as_decoded(files, tmp_path, size=size, fit=fit)


@pytest.mark.parametrize("size", [64, 224])
def test_real_photos(tmp_path, shared_data, size):
    files = [path.read_bytes() for path in sorted((shared_data / "photos").glob("*.JPEG"))]
    assert len(files) > 100
    assert_built_as_decoded(files, tmp_path, size=size)
