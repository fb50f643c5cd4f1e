"""Stored originals keep the layout that they were built with, and new ones get the corrected one.

The first release wrote tests/data/first-release-originals from `misread_files`. In `rgb`, each image's mask is that
image as the release decoded it in grey. `native` holds the three files that it gave other channels or depth, and
`grey` a ramp of 0 to 20 as a PGM with that maximum, and the same times 25 as a 9-bit JP2.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import TESTS
from support.input_files import write_files
from support.misread_files import RGB, misread_files
from support.sample_images import psnr, saved, saved_tiff

import imgparquet as ip
from imgparquet.errors import ImgParquetWarning

pytestmark = pytest.mark.filterwarnings("error")

RELEASED = TESTS / "data/first-release-originals"
FILES = misread_files()
ORDINARY = {"ordinary.png": saved(RGB, "PNG")}


def write(files, destination, *, mode="create", schema=None, **options):
    folder = write_files(destination.with_name(f"{destination.name}-{mode}"), files)
    source = ip.from_images(folder, store="original", shuffle=False, **options)
    return ip.write_dataset(source, destination, schema, mode=mode, num_files=2, scheduler="sync")


def version_of(folder):
    snapshot = json.loads(max((folder / "_imgparquet").glob("snapshot-*.json")).read_text())
    return snapshot["format_version"], snapshot.get("features")


def cells_of(folder):
    rows = (row for file in folder.glob("*.parquet") for row in pq.read_table(file).to_pylist())
    return {row["path"]: row["image"] for row in rows}


def check_images_match_their_masks(rows):
    for row in rows:
        assert row["image"].shape[:2] == tuple(row["original_size"]), row["path"]
        assert psnr(row["mask"], Image.fromarray(row["image"]).convert("L")) > 40, row["path"]


def test_released_originals_keep_their_shape_and_orientation():
    ds = ip.open_dataset(RELEASED / "rgb")
    assert len(ds) == len(FILES)
    check_images_match_their_masks(ds)
    assert ds.schema.image.codec == ip.ImageFileCodec()


def test_released_native_originals_keep_their_channels_and_dtype():
    images = {row["path"]: row["image"] for row in ip.open_dataset(RELEASED / "native")}
    assert images["inks.tif"].shape == (6, 8, 4)
    for name in ("deep.ppm", "wavelet.jp2"):
        assert images[name].dtype == np.uint8
        assert psnr(images[name], RGB) > 45


def test_released_grey_originals_get_their_stored_values_as_far_as_their_dtype_allows():
    images = {row["path"]: row["image"] for row in ip.open_dataset(RELEASED / "grey")}
    ramp = np.arange(21).reshape(3, 7)
    assert np.array_equal(images["ramp.pgm"], ramp)
    assert images["ramp.jp2"].dtype == np.uint8
    assert np.array_equal(images["ramp.jp2"], np.rint(ramp * 25 / 511 * 255))


def test_an_append_to_released_originals_is_corrected_and_leaves_the_earlier_rows_alone(tmp_path):
    folder = shutil.copytree(RELEASED / "rgb", tmp_path / "dataset")
    masks = {f"{Path(n).stem}.png": saved(ip.decode_image(d, color="gray"), "PNG") for n, d in FILES.items()}
    with pytest.warns(ImgParquetWarning, match="rewritten copies"):
        ds = write(FILES, folder, mode="append", masks=write_files(tmp_path / "masks", masks), geometry=True)
    assert len(ds) == 2 * len(FILES)
    check_images_match_their_masks(ds)
    assert version_of(folder) == (1, None)


@pytest.mark.parametrize(
    "options", [{}, {"color": "native", "size": 4}, {"color": "rgba", "size": 4}], ids=str
)
@pytest.mark.parametrize("name", FILES)
def test_a_new_build_stores_the_file_itself_and_reads_it_corrected(name, options, tmp_path):
    files = {**ORDINARY, name: FILES[name]}
    ds = write(files, tmp_path / "dataset", **options)
    assert cells_of(tmp_path / "dataset") == files
    for row in ds:
        assert np.array_equal(row["image"], ip.decode_image(files[row["path"]], **options))
    if name != "deep.ppm" or options.get("color") == "native":
        assert version_of(tmp_path / "dataset") == (2, ["revised-image-file"])


@pytest.mark.parametrize(
    "options", [{}, {"color": "native", "size": 4}, {"color": "rgba", "size": 4}], ids=str
)
def test_ordinary_files_make_version_1_and_any_file_can_be_appended(options, tmp_path):
    shape = (None, None, 3) if not options else (4, 4, None)
    dtype = np.uint16 if options.get("color") == "native" else np.uint8
    schema = [ip.UnischemaField("image", dtype, shape, ip.ImageFileCodec(**options))]
    write(ORDINARY, tmp_path / "dataset", schema=schema, **options)
    with pytest.warns(ImgParquetWarning, match="rewritten copies"):
        ds = write(FILES, tmp_path / "dataset", mode="append", **options)
    assert version_of(tmp_path / "dataset") == (1, None)
    for row in ds:
        assert np.array_equal(row["image"], ip.decode_image((ORDINARY | FILES)[row["path"]], **options))


def test_a_declared_codec_reads_bytes_as_decode_image_does_and_serves_for_appends(tmp_path):
    schema = [ip.UnischemaField("image", np.uint8, (None, None, 3), ip.ImageFileCodec())]
    rows = [{"image": data, "path": name} for name, data in FILES.items()]
    for mode in ("create", "append"):
        ds = ip.write_dataset(rows, tmp_path, schema, mode=mode, scheduler="sync")
    assert cells_of(tmp_path) == FILES
    for row in ds:
        assert np.array_equal(row["image"], ip.decode_image(FILES[row["path"]]))


def test_a_file_that_the_first_release_refused_makes_it_refuse_the_dataset(tmp_path):
    write({"a.jpg": saved(RGB, "JPEG")[:-2]}, tmp_path / "dataset")
    assert version_of(tmp_path / "dataset") == (2, ["revised-image-file"])


@pytest.mark.parametrize(("alpha", "version"), [("unassalpha", 1), ("assocalpha", 2)])
def test_native_bands_make_version_2_only_if_their_values_are_corrected(alpha, version, tmp_path):
    bands = np.dstack([RGB // 2, np.full((6, 8, 2), 128, np.uint8)])
    data = saved_tiff(bands, photometric="rgb", planarconfig="contig", extrasamples=[alpha, "unspecified"])
    write({"a.tif": data}, tmp_path / "dataset", color="native")
    assert version_of(tmp_path / "dataset")[0] == version
