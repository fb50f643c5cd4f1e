"""`from_dataset(keep_encoded=True)` copies each cell that no function changed, and the default owns up to losses."""

import copy
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image
from support.shortcuts import write

import imgparquet as ip
from imgparquet._cli import main
from imgparquet.errors import DamagedDatasetError, ImgParquetWarning, OptionError, SchemaError

pytestmark = pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")


def kept(ds):
    return ip.from_dataset(ds, keep_encoded=True)


def cells(ds, column="image"):
    """Return each path's stored bytes, as any Parquet reader sees them."""
    table = pq.read_table(ds.url.removeprefix("file://"), columns=["path", column])
    return dict(zip(table["path"].to_pylist(), table[column].to_pylist(), strict=True))


def build(photos, store, size=16):
    source, fields = (
        ip.from_images(photos, labels="folder", size=size, store=store.replace("npz", "array")),
        None,
    )
    if store == "npz":
        fields = [ip.UnischemaField("image", np.uint8, (size, size, 3), ip.CompressedNdarrayCodec())]
    return write(source, photos.parent / store, schema=fields, num_files=3, row_group_mb=0.004)


@pytest.fixture
def originals(photos):
    return build(photos, "original")


def names_table(ds):
    return pa.table({"path": list(cells(ds)), "weight": range(len(ds))})


COPIES = {
    "whole": lambda ds: kept(ds),
    "view": lambda ds: kept(ds.subset([30, 2, 17]).select(["path", "image"])),
    "select": lambda ds: kept(ds).select(["path", "image"]),
    "join": lambda ds: kept(ds).join(names_table(ds), on="path"),
    "filter": lambda ds: kept(ds).filter(lambda row: row["image"].mean() > 120),
    "map": lambda ds: kept(ds).map(lambda row: {**row, "mean": row["image"].mean()}),
    "flat_map": lambda ds: kept(ds).flat_map(lambda row: [row] * int(row["label"])),
    "deep copy": lambda ds: (
        kept(ds).map(copy.deepcopy).map(lambda row: {**row, "image": np.array(row["image"])})
    ),
}


@pytest.mark.parametrize("store", ["original", "jpeg", "png", "npz", "array"])
def test_untouched_cells_are_copied_byte_for_byte(photos, tmp_path, store):
    before = build(photos, store)
    for name, source_of in COPIES.items():
        after = write(source_of(before), tmp_path / name, num_files=2)
        assert after.schema.image == before.schema.image, name
        assert cells(after).items() <= cells(before).items(), name


def test_a_row_is_deleted_in_place_and_the_other_files_survive(originals, photos):
    wanted = originals.where([("path", "!=", "cat/cat-003.jpg")])
    ds = write(kept(wanted), originals.url, mode="overwrite", partition_by="label", scheduler="processes")
    files = {f"{file.parent.name}/{file.name}": file.read_bytes() for file in photos.glob("*/*")}
    del files["cat/cat-003.jpg"]
    assert (cells(ds), ds.schema) == (files, originals.schema)


@pytest.mark.parametrize("store", ["original", "jpeg"])
def test_sizes_may_vary_and_a_column_may_be_renamed(photos, tmp_path, store):
    before = build(photos, store, size=None)
    assert write(kept(before.subset([0])), tmp_path / "one").schema == before.schema
    renamed = (
        kept(before).map(lambda row: {"photo": row["image"], "path": row["path"]}).select(["path", "photo"])
    )
    after = write(renamed, tmp_path / "renamed", num_files=40)
    assert cells(after, "photo") == cells(before)
    assert after.schema.photo.codec == before.schema.image.codec


def invert_cats_in_place(row):
    if row["label"] == 0:
        np.invert(row["image"], out=row["image"])
    return row


@pytest.mark.parametrize("num_files", [1, 40])
@pytest.mark.parametrize("store", ["original", "png", "jpeg"])
def test_only_changed_cells_are_encoded_again(photos, tmp_path, store, num_files):
    before = build(photos, store)
    after = write(kept(before).map(invert_cats_in_place), tmp_path / "out", num_files=num_files)
    assert after.schema == before.schema
    assert {path[:3] for path, _ in cells(after).items() & cells(before).items()} == {"dog"}
    expected = np.array([invert_cats_in_place(row)["image"] for row in before], float)
    assert np.abs(after[:]["image"] - expected).mean() <= (8 if store == "jpeg" else 0)


@pytest.mark.parametrize("store", ["original", "jpeg"])
def test_a_column_that_is_changed_throughout_becomes_exact_arrays(photos, tmp_path, store):
    before = build(photos, store)
    after = write(kept(before).map(lambda row: {**row, "image": row["image"][:5]}), tmp_path / "out")
    assert after.schema.image.codec == ip.NdarrayCodec()
    np.testing.assert_array_equal(after[:]["image"], before[:]["image"][:, :5])


def test_nulls_come_through(tmp_path):
    field = ip.UnischemaField("image", np.uint8, (8, 8), ip.CompressedImageCodec("jpeg"), nullable=True)
    rows = [{"path": str(n), "image": np.eye(8, dtype=np.uint8) * 99 if n % 2 else None} for n in range(4)]
    before = write(rows, tmp_path / "in", schema=[field])
    for name, source in {"plain": kept(before), "mapped": kept(before).map(dict)}.items():
        after = write(source, tmp_path / name, num_files=4)
        assert (after.schema.image, cells(after)) == (field, cells(before))


def test_a_declared_codec_reads_the_same_files_at_another_size(originals, photos, tmp_path):
    field = ip.UnischemaField("image", np.uint8, (24, 24, 3), ip.ImageFileCodec(size=24))
    ds = write(kept(originals), tmp_path / "out", schema=[field])
    assert cells(ds) == cells(originals)
    np.testing.assert_array_equal(
        ds[0]["image"], ip.decode_image((photos / ds[0]["path"]).read_bytes(), size=24)
    )
    with pytest.warns(ImgParquetWarning, match="will be read with the destination's"):
        write(kept(originals), ds.url, mode="append")


def test_a_copied_cell_must_fit_its_declared_field(photos, tmp_path):
    field = ip.UnischemaField("image", np.uint8, (8, 8, 3), ip.CompressedImageCodec("jpeg"))
    with pytest.raises(SchemaError, match=r"row 0 has uint8 \(16, 16, 3\)"):
        write(kept(build(photos, "jpeg")), tmp_path / "out", schema=[field])


def test_a_bag_holds_arrays(originals):
    rows = kept(originals).to_bag().compute(scheduler="sync")
    assert {type(row["image"]) for row in rows} == {np.ndarray}
    np.testing.assert_equal(rows, list(originals))


def test_nothing_is_decoded_without_a_function_and_damage_is_named_with_one(tmp_path):
    field = ip.UnischemaField("image", np.uint8, (8, 8), ip.CompressedImageCodec("png"))
    write(
        [{"path": str(n), "image": np.eye(8, dtype=np.uint8)} for n in range(12)],
        tmp_path / "in",
        schema=[field],
    )
    (file,) = (tmp_path / "in").glob("*.parquet")
    file.write_bytes(b"JUNK".join(file.read_bytes().rsplit(b"IHDR", 1)))
    damaged = ip.open_dataset(tmp_path / "in")
    assert cells(write(kept(damaged), tmp_path / "out")) == cells(damaged)
    with pytest.raises(DamagedDatasetError, match="row 11"):
        write(kept(damaged).map(dict), tmp_path / "mapped")


def test_the_files_of_a_hugging_face_dataset_are_kept(photos, tmp_path):
    files = {file.name: file.read_bytes() for file in photos.glob("cat/*")}
    table = pa.table(
        {"image": [{"bytes": data, "path": name} for name, data in files.items()], "path": list(files)}
    )
    info = {"info": {"features": {"image": {"_type": "Image"}}}}
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(info)}), tmp_path / "theirs.parquet"
    )
    theirs = ip.open_dataset(tmp_path / "theirs.parquet")
    ours = write(kept(theirs), tmp_path / "ours")
    assert (cells(ours), ours.schema.image.codec) == (files, ip.ImageFileCodec())
    np.testing.assert_equal(list(ours), list(theirs))


@pytest.mark.parametrize("name", ["codecs-petastorm", "libsvm-arrays"])
def test_other_tools_datasets_keep_their_values(shared_data, tmp_path, name):
    theirs = ip.open_dataset(shared_data / "spark-written" / name)
    np.testing.assert_equal(list(write(kept(theirs), tmp_path / "out")), list(theirs))


def test_a_file_that_needs_the_revised_codec_keeps_it(tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (6, 4)).save(file, "JPEG", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    (tmp_path / "in").mkdir()
    (tmp_path / "in/turned.jpg").write_bytes(file.getvalue())
    before = write(ip.from_images(tmp_path / "in", store="original"), tmp_path / "before")
    field = ip.UnischemaField("image", np.uint8, (6, 4, 3), ip.ImageFileCodec())
    for name, (source, fields) in {
        "plain": (kept(before), None),
        "mapped": (kept(before).map(dict), None),
        "declared": (kept(before), [field]),
    }.items():
        after = write(source, tmp_path / name, schema=fields)
        assert (after[0]["image"].shape, cells(after)) == ((6, 4, 3), {"turned.jpg": file.getvalue()})


LOSSES = {
    "from_dataset": lambda ds: (ip.from_dataset(ds), {}),
    "a Dataset as the source": lambda ds: (ds, {}),
    "filter": lambda ds: (ip.from_dataset(ds).filter(lambda row: row["label"]), {}),
    "map": lambda ds: (ip.from_dataset(ds).map(dict), {}),
    "renamed": lambda ds: (ip.from_dataset(ds).map(lambda row: {"photo": row["image"]}), {}),
    "its own schema": lambda ds: (ip.from_dataset(ds), {"schema": ds.schema}),
    "joined": lambda ds: (ip.from_arrays(path=list(cells(ds))).join(ds, on="path"), {}),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_of_originals_is_announced_before_anything_is_replaced(originals, loss):
    source, options = LOSSES[loss](originals)
    with pytest.raises(ImgParquetWarning, match=r"'image' .* holds original image files.*keep_encoded=True"):
        write(source, originals.url, mode="overwrite", **options)
    assert ip.open_dataset(originals.url).snapshot == 1
    with pytest.warns(ImgParquetWarning, match="original image files") as said:
        assert (
            ip.write_dataset(source, originals.url, mode="overwrite", scheduler="sync", **options).snapshot
            == 2
        )
    assert [warning.filename for warning in said] == [__file__]


def test_an_append_to_arrays_says_that_it_cannot_keep_originals(originals, photos):
    with pytest.warns(ImgParquetWarning, match="An append takes the destination's codec"):
        write(kept(originals), build(photos, "array").url, mode="append")


def test_no_warning_comes_where_no_original_is_lost_by_surprise(originals, photos, tmp_path):
    source = ip.from_dataset(originals)
    assert len(write(source.select("label"), tmp_path / "selected")) == 40
    assert len(write(source.map(lambda row: {"mean": row["image"].mean()}), tmp_path / "derived")) == 40
    assert (
        len(write(source, tmp_path / "chosen", schema=[ip.UnischemaField("image", np.uint8, (16, 16, 3))]))
        == 40
    )
    assert len(write(ip.from_dataset(build(photos, "jpeg")), tmp_path / "from-jpeg")) == 40


def test_a_feature_store_keeps_originals_through_its_splits(originals, tmp_path):
    splits = {"train": 0.5, "test": 0.5}
    ds = ip.FeatureStore(tmp_path / "store").create_training_dataset("pets", kept(originals), splits=splits)
    assert cells(ds) == cells(originals)


def test_keep_encoded_is_a_flag(originals):
    with pytest.raises(OptionError, match="True or False"):
        ip.from_dataset(originals, keep_encoded="image")


def test_the_command_has_the_flag_that_the_warning_names(originals, photos, tmp_path):
    def run(source):
        flags = ["--keep-encoded", "--resume", "--json", "--scheduler", "sync"]
        return CliRunner().invoke(main, ["build", str(source), str(tmp_path / "copy"), *flags])

    assert run(originals.url).stderr == ""
    assert cells(ip.open_dataset(tmp_path / "copy")) == cells(originals)
    assert "Nothing to do" in run(originals.url).stderr
    assert "takes no --keep-encoded" in run(photos).stderr
