"""`imgparquet export`. test_petastorm_real.py has the other tools read its results."""

import json
import unicodedata

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.shortcuts import write

import imgparquet as ip
from imgparquet import errors
from imgparquet._cli.export import export
from imgparquet._export import parquet_files

FORMATS = ["huggingface", "spark-image", "folder"]


def run(url, destination, layout, *flags):
    words = [str(url), str(destination), "--format", layout, "--json", *flags]
    return json.loads(CliRunner().invoke(export, words, catch_exceptions=False).stdout)


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def grey(value):
    return np.full((2, 3), value, np.uint8)


def test_original_files_come_out_byte_for_byte(photos, tmp_path):
    ds = write(ip.from_images(photos, labels="folder", store="original"), tmp_path / "ds")
    assert run(ds.url, tmp_path / "files", "folder")["rows"] == 40
    assert files_in(tmp_path / "files") == files_in(photos)
    run(ds.url, tmp_path / "hf", "huggingface")
    cells = pq.read_table(tmp_path / "hf")["image"].to_pylist()
    assert {cell["path"]: cell["bytes"] for cell in cells} == files_in(photos)
    run(tmp_path / "hf", tmp_path / "again", "folder")
    assert files_in(tmp_path / "again") == files_in(photos)


def test_arrays_become_exact_pngs_named_after_their_paths(photos, tmp_path):
    ds = write(ip.from_images(photos, labels="folder", size=16), tmp_path / "ds")
    run(ds.url, tmp_path / "files", "folder")
    for row in ds:
        np.testing.assert_array_equal(
            Image.open(tmp_path / "files" / f"{row['path'][:-4]}.png"), row["image"]
        )


@pytest.mark.parametrize("layout", FORMATS[:2])
@pytest.mark.filterwarnings("ignore:.*Spark could not decode")
def test_parquet_exports_read_back_from_many_files(tmp_path, layout, monkeypatch):
    monkeypatch.setattr(parquet_files, "_ROW_GROUP_BYTES", 100)
    monkeypatch.setattr(parquet_files, "_FILE_BYTES", 1000)
    rows = [{"image": grey(i) if i != 3 else None, "id": i, "boxes": np.ones((i % 3, 4))} for i in range(40)]
    run(write(rows, tmp_path / "ds").url, tmp_path / "out", layout)
    assert len(files_in(tmp_path / "out")) > 1
    for row, expected in zip(ip.open_dataset(tmp_path / "out"), rows, strict=True):
        assert row["id"] == expected["id"]
        assert row["boxes"].tolist() == expected["boxes"].tolist()
        assert np.array_equal(np.squeeze(row["image"]), np.squeeze(expected["image"]))


@pytest.mark.filterwarnings("ignore:.*Spark could not decode")
def test_sparks_own_images_survive_a_round_trip(shared_data, tmp_path):
    theirs = shared_data / "spark-written/spark-image"
    run(theirs, tmp_path / "out", "spark-image")
    assert pq.read_table(tmp_path / "out").to_pylist() == pq.read_table(theirs).to_pylist()


def test_channels_first_images_are_turned(shared_data, tmp_path):
    ds = ip.open_dataset(shared_data / "spark-written/mnist-petastorm")
    assert "'idx'" in run(ds.url, tmp_path / "out", "folder")["notes"][0]
    np.testing.assert_array_equal(Image.open(tmp_path / f"out/{ds[7]['label']}/007.png"), ds[7]["image"][0])


@settings(max_examples=15)
@given(st.lists(st.text("aA./\\ -2\0é", max_size=4), min_size=1, max_size=6))
@example(
    ["../..", "..", ".", "", "/", "a/b", "a_b", "A_B", "a_b-2", "con", "é", "e\u0301", "x" * 300, "x" * 301]
)
def test_no_name_leads_outside_or_collides(tmp_path_factory, names):
    top = tmp_path_factory.mktemp("names")
    pairs = [(label, path) for label in range(len(names)) for path in names]
    rows = [{"image": grey(n), "label": label, "path": path} for n, (label, path) in enumerate(pairs)]
    ds = write(rows, top / "ds", [ip.UnischemaField("label", np.int64, (), classes=names)])
    run(ds.url, top / "a/b/out", "folder")
    files = files_in(top / "a")
    assert all(name.startswith("b/out/") and name.count("/") == 3 and "/." not in name for name in files)
    assert {path.name for path in top.iterdir()} == {"a", "ds"}
    assert len({unicodedata.normalize("NFC", name).casefold() for name in files}) == len(rows)
    labels = {(name.split("/")[2], pairs[Image.open(top / "a" / name).getpixel((0, 0))][0]) for name in files}
    assert len(labels) == len({folder for folder, _ in labels}) == len(names)


def test_what_was_renamed_or_skipped_is_reported(tmp_path):
    rows = [{"image": image, "label": "a/b", "path": "x.png"} for image in (grey(0), grey(1), None)]
    notes = " ".join(run(write(rows, tmp_path / "ds").url, tmp_path / "out", "folder")["notes"])
    assert set(files_in(tmp_path / "out")) == {"a_b/x.png", "a_b/x-2.png"}
    assert "Skipped 1 row" in notes and "a/b → a_b" in notes and "Renamed 1 file" in notes


@pytest.mark.parametrize("layout", FORMATS)
def test_a_destination_that_is_not_empty_is_refused(tmp_path, layout):
    ds = write([{"image": grey(0)}], tmp_path / "ds")
    before = files_in(tmp_path)
    for destination in (tmp_path, tmp_path / min(before)):
        with pytest.raises(errors.AlreadyExistsError, match="not empty"):
            run(ds.url, destination, layout)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("layout", FORMATS)
def test_a_failed_export_leaves_no_files(tmp_path, layout, monkeypatch):
    monkeypatch.setattr(parquet_files, "_ROW_GROUP_BYTES", 1)
    rows = [{"image": np.zeros((8, 8, 3 if i < 9 else 5), np.uint8), "label": i} for i in range(10)]
    with pytest.raises(errors.SchemaError, match="row 9"):
        run(write(rows, tmp_path / "ds").url, tmp_path / "out", layout)
    assert not list((tmp_path / "out").iterdir())


def test_columns_can_be_named_and_mistakes_are_explained(tmp_path):
    ds = write([{"tile": grey(5), "kind": "x", "score": np.zeros((9, 9))}], tmp_path / "ds")
    with pytest.raises(errors.SchemaError, match="--image-column"):
        run(ds.url, tmp_path / "out", "folder")
    with pytest.raises(errors.ColumnError, match="'tile'"):
        run(ds.url, tmp_path / "out", "folder", "--image-column", "tiles")
    run(ds.url, tmp_path / "out", "folder", "--image-column", "tile", "--label-column", "kind")
    assert list(files_in(tmp_path / "out")) == ["x/0.png"]


@pytest.mark.parametrize("layout", ["huggingface", "folder"])
def test_export_writes_to_remote_storage(s3_place, tmp_path, layout):
    ds = write([{"image": grey(i), "label": i} for i in range(3)], tmp_path / "ds")
    run(ds.url, tmp_path / "out", layout)
    run(ds.url, s3_place.url, layout, "--dest-storage-options", json.dumps(s3_place.storage_options))
    remote = {
        path.removeprefix(f"{s3_place.path}/"): s3_place.fs.cat_file(path)
        for path in s3_place.fs.find(s3_place.path)
    }
    assert remote == files_in(tmp_path / "out")
