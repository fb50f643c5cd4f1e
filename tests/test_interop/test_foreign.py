"""Opening what other tools wrote, with none of them installed."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from decimal import Decimal
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import TESTS

import imgparquet as ip
from imgparquet import errors

PYTHON2 = TESTS / "data/petastorm-python2"
SCHEMA_KEY = b"dataset-toolkit.unischema.v1"
WRITTEN = ["mnist-petastorm", "codecs-petastorm", "libsvm-arrays", "spark-image"]

pytestmark = pytest.mark.filterwarnings("ignore:.*Spark could not decode")


@pytest.fixture
def written(shared_data):
    return shared_data / "spark-written"


def save(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def listed(values):
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def contents(rows):
    return [repr(listed(row.values())) for row in rows]


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": "a.png"}


def with_schema_pickle(folder, pickled):
    save(folder / "part.parquet", {"id": [1]})
    pq.write_metadata(pa.schema([("id", pa.int64())], {SCHEMA_KEY: pickled}), folder / "_common_metadata")
    return folder


def test_petastorm_digits_have_the_values_that_petastorm_read(written):
    batch = ip.open_dataset(written / "mnist-petastorm")[:]
    for name, expected in np.load(written / "mnist-petastorm.expected.npz").items():
        np.testing.assert_array_equal(batch[name][np.argsort(batch["idx"])], expected, strict=True)


def test_every_petastorm_codec_has_the_values_that_petastorm_read(written):
    expected = json.loads((written / "codecs-petastorm.expected.json").read_text())
    arrays = np.load(written / "codecs-petastorm.expected.npz")
    rows = list(ip.open_dataset(written / "codecs-petastorm").reader())
    assert [row["idx"] for row in rows] == expected["unshuffled_read_order"]
    for row in rows:
        assert list(row) == [field["name"] for field in expected["fields"]]
        for name, value in expected["rows"][row["idx"]].items():
            if name == "jpeg_rgb":
                np.testing.assert_allclose(row[name].astype(int), arrays[value["npz"]], atol=2)
            elif isinstance(value, dict):
                np.testing.assert_array_equal(row[name], arrays[value["npz"]], strict=True)
            else:
                assert row[name] == (Decimal(value) if name == "price" else value)


@pytest.mark.parametrize("release", sorted(path.name for path in PYTHON2.glob("0.*")))
def test_datasets_from_python_2_open(release):
    first, _, last = ip.open_dataset(PYTHON2 / release).reader()
    assert first["matrix"] is None
    assert dict(zip(last, listed(last.values()), strict=True)) == {
        "id": 2,
        "part": "7",
        "word": b"w2",
        "price": Decimal("2.25"),
        "image": np.arange(2, 14).reshape(2, 2, 3).tolist(),
        "matrix": [[2, 3], [4, 5]],
        "tags": ["t", "t", "t"],
    }


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_schema_that_names_other_code_is_refused_and_not_run(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(errors.UnsupportedError, match=r"names '\w+\.mkdir'"):
        ip.open_dataset(with_schema_pickle(tmp_path, pickle.dumps(MakesAFolder(), protocol)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["numpy\nload", "builtins\neval", "petastorm.codecs\nMyCodec"])
def test_names_are_refused_even_in_the_packages_that_schemas_use(tmp_path, name):
    with pytest.raises(errors.UnsupportedError, match=name.replace("\n", ".")):
        ip.open_dataset(with_schema_pickle(tmp_path, f"c{name}\n.".encode()))


@given(st.data())
def test_a_damaged_schema_gives_one_of_our_errors_or_a_dataset(tmp_path_factory, data):
    pickled = bytearray(pq.read_metadata(PYTHON2 / "0.4.1/_common_metadata").metadata[SCHEMA_KEY])
    pickled[data.draw(st.integers(0, len(pickled) - 1))] = data.draw(st.integers(0, 255))
    folder = with_schema_pickle(tmp_path_factory.mktemp("damaged"), bytes(pickled))
    try:
        assert ip.open_dataset(folder)[0] == {"id": 1}
    except ip.ImgParquetError as error:
        assert str(folder) in str(error)


def test_spark_arrays_come_stacked(written):
    batch = ip.open_dataset(written / "libsvm-arrays")[:]
    expected = np.load(written / "libsvm-arrays.expected.npz")
    for name in ("features", "label"):
        np.testing.assert_array_equal(batch[name], expected[name], strict=True)


def test_spark_images_are_rgb_and_invalid_ones_are_none(written):
    with pytest.warns(errors.ImgParquetWarning, match="Spark could not decode"):
        ds = ip.open_dataset(written / "spark-image")
    expected = np.load(written / "spark-image.expected.npz")
    images = {Path(row["image.origin"]).name: row["image"] for row in ds}
    assert images.pop("broken.jpg") is None
    for name in ("rgb.png", "rgba.png"):
        np.testing.assert_array_equal(images[name], Image.open(written / "spark-image-sources" / name))
    for name, image in images.items():
        np.testing.assert_array_equal(image[..., :3], expected[name][..., 2::-1])


@pytest.mark.parametrize("name", WRITTEN)
def test_ranks_resume_and_views_work(written, name):
    ds = ip.open_dataset(written / name)
    everything = contents(ds.reader())
    options = {"shuffle": True, "world_size": 2, "uneven_ranks": "exact"}
    assert sorted(row for r in (0, 1) for row in contents(ds.reader(rank=r, **options))) == sorted(everything)
    with ds.reader(shuffle=True) as reader:
        list(islice(reader, 3))
        state, unread = reader.state_dict(), contents(reader)
    assert contents(ip.open_dataset(written / name).reader(shuffle=True, state=state)) == unread
    assert contents(ds.subset([1, 6]).reader()) == [everything[1], everything[6]]


def test_filters_apply_to_partitions_and_columns(written):
    ds = ip.open_dataset(written / "codecs-petastorm")
    expected = [row["idx"] for row in ds.reader() if row["split"] == "val" and row["idx"] > 9]
    assert expected
    assert ds.where([("split", "=", "val"), ("idx", ">", 9)])[:]["idx"].tolist() == expected


@pytest.mark.parametrize("name", WRITTEN)
def test_conversion_to_our_layout_keeps_every_value(written, tmp_path, name):
    from click.testing import CliRunner

    from imgparquet._cli.build import build

    result = CliRunner().invoke(build, [str(written / name), str(tmp_path / "ours"), "--workers", "1"])
    assert result.exit_code == 0, result.exception
    theirs, ours = ip.open_dataset(written / name), ip.open_dataset(tmp_path / "ours")
    assert ours.snapshot == 1
    for column in theirs.schema.fields:
        assert listed(ours[:][column]) == listed(theirs[:][column]), column


def test_a_pickled_dataset_reads_in_a_new_process(written):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[:2]['features'].shape)"
    pickled = pickle.dumps(ip.open_dataset(written / "libsvm-arrays"))
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled).strip() == b"(2, 784)"


def test_any_storage_serves_a_folder_or_one_file(place, written):
    for path in (written / "libsvm-arrays").iterdir():
        place.fs.pipe_file(f"{place.path}/{path.name}", path.read_bytes())
    first = min((written / "libsvm-arrays").glob("*.parquet")).name
    expected = np.load(written / "libsvm-arrays.expected.npz")["features"]
    for url, rows in ((place.url, 100), (place.join(first), 10)):
        ds = ip.open_dataset(url, storage_options=place.storage_options)
        np.testing.assert_array_equal(ds[:]["features"], expected[:rows], strict=True)


@given(st.lists(st.none() | st.lists(st.integers(-9, 9), max_size=3), min_size=1), st.integers(1, 4))
def test_lists_of_any_lengths_read_back(tmp_path_factory, rows, group_size):
    column = {"a": pa.array(rows, pa.list_(pa.int8()))}
    path = save(tmp_path_factory.mktemp("lists") / "a.parquet", column, row_group_size=group_size)
    assert listed(ip.open_dataset(path)[:]["a"]) == rows


@pytest.mark.parametrize(
    ("rows", "arrow_type", "shape"),
    [
        ([[1], [1, 2, 3]], None, (None,)),  # their mean looks like a fixed length
        ([[[1, 2]], [[3, 4]]], None, (1, 2)),
        ([[[1, 2]], [], [[3, 4], [5, 6]]], None, (None, None)),
        ([[["a", "é"]], []], pa.large_list(pa.list_(pa.string(), 2)), (None, 2)),
        ([[b"a\0"], [b"\0"]], None, (1,)),
        ([[True, False], [False, True]], pa.list_(pa.bool_(), 2), (2,)),
    ],
)
def test_a_list_has_a_fixed_shape_only_if_its_rows_do(tmp_path, rows, arrow_type, shape):
    ds = ip.open_dataset(save(tmp_path / "a.parquet", {"a": pa.array(rows, arrow_type)}))
    assert ds.schema.a.shape == shape
    assert listed(ds[:]["a"]) == rows


def test_a_row_that_breaks_the_shape_of_the_first_rows_is_an_error(tmp_path):
    ds = ip.open_dataset(save(tmp_path / "a.parquet", {"a": [[1, 2]] * 1000 + [[1], [1, 2, 3]]}))
    with pytest.raises(errors.UnsupportedError, match=r"'a' has another shape than \(2,\)"):
        ds[-1]


def test_arrow_tensors_and_null_floats_read_back(tmp_path):
    tensors = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    columns = {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors), "f": [[1.0, None], [2.0, 3.0]]}
    batch = ip.open_dataset(save(tmp_path / "a.parquet", columns))[:]
    np.testing.assert_array_equal(batch["t"], tensors, strict=True)
    np.testing.assert_array_equal(batch["f"], [[1, np.nan], [2, 3]])


def test_unsupported_columns_are_named_and_the_others_open(tmp_path):
    columns = {"record": [[{"x": 1, "y": 2}]], "polygons": [[[1], [2, 3]]], "a.b": [7], "late": [None]}
    save(tmp_path / "0.parquet", {**columns, "only_here": [1]})
    save(tmp_path / "1.parquet", {**columns, "a.b": pa.array([8], pa.int8()), "late": ["x"]})
    with pytest.warns(errors.ImgParquetWarning, match="'only_here'.*'polygons'.*'record'"):
        ds = ip.open_dataset(tmp_path)
    assert list(ds.reader()) == [{"a.b": 7, "late": None}, {"a.b": 8, "late": "x"}]
    assert not ds.schema.fields["a.b"].nullable


def test_the_members_of_a_struct_become_columns(tmp_path):
    objects = [{"bbox": [[1, 2]], "inner": {"a": 1, "b": 2}, "size": 5}, None, {"bbox": [], "size": 6}]
    with pytest.warns(errors.ImgParquetWarning, match="'objects.inner'"):
        ds = ip.open_dataset(save(tmp_path / "a.parquet", {"objects": objects}))
    assert {name: listed(values) for name, values in ds[:].items()} == {
        "objects.bbox": [[[1, 2]], None, []],
        "objects.size": [5, None, 6],
    }
    assert len(ds.where([("objects.size", ">", 5)])) == 1


def test_only_data_files_are_read_and_empty_row_groups_do_no_harm(tmp_path):
    table = pa.table({"id": [1, 2]})
    with pq.ParquetWriter(tmp_path / "000000_0", table.schema) as writer:
        for part in (table[:1], table[:0], table[1:]):
            writer.write_table(part)
    save(tmp_path / "B.PARQUET", {"id": [3]})
    save(tmp_path / "no-rows.parquet", {"id": pa.array([], pa.int64())})
    for name in ("_temporary/0/a.parquet", ".hidden.parquet", "_a.parquet"):
        save(tmp_path / name, {"id": [99]})
    for name in ("README.md", "LICENSE"):
        (tmp_path / name).write_text("words")
    ds = ip.open_dataset(tmp_path)
    assert [row["id"] for row in ds.reader()] == [1, 2, 3]
    assert sorted(row["id"] for row in ds.reader(shuffle=True)) == [1, 2, 3]
    assert len(ip.open_dataset(tmp_path / "no-rows.parquet")) == 0


def test_partition_values_are_integers_only_where_that_loses_nothing(tmp_path):
    save(tmp_path / "year=2020/code=007/a.parquet", {"id": [1]})
    save(tmp_path / "year=-3/code=12/a.parquet", {"id": [2]})
    assert list(ip.open_dataset(tmp_path).reader()) == [
        {"id": 2, "year": -3, "code": "12"},
        {"id": 1, "year": 2020, "code": "007"},
    ]


def test_our_own_files_open_without_their_snapshot(tmp_path):
    rows = [{"image": np.full((2 + i // 2, 2), i, np.uint8), "part": i % 2} for i in range(4)]
    ip.write_dataset(rows, tmp_path / "ours", partition_by=["part"], num_files=2, scheduler="sync")
    shutil.rmtree(tmp_path / "ours/_imgparquet")
    with pytest.warns(errors.ImgParquetWarning, match="unfinished copy"):
        assert sorted(contents(ip.open_dataset(tmp_path / "ours").reader())) == contents(rows)


def test_hugging_face_images_are_rgb_unless_they_begin_grey(tmp_path):
    grey, colour = np.full((2, 2), 9, np.uint8), np.full((2, 2, 3), 7, np.uint8)
    mixed = ip.open_dataset(save(tmp_path / "a.parquet", {"image": [png(grey), png(colour)]}))
    assert listed(mixed[:]["image"]) == listed([np.dstack([grey] * 3), colour])
    deep = np.full((2, 2), 1000, np.uint16)
    assert ip.open_dataset(save(tmp_path / "b.parquet", {"image": [png(deep)]}))[0]["image"][0, 0] == 1000
    late = ip.open_dataset(save(tmp_path / "c.parquet", {"image": [png(grey)] * 20 + [png(colour)]}))
    with pytest.warns(errors.ImgParquetWarning, match="made grey"):
        assert late[20]["image"].tolist() == colour[..., 0].tolist()


def test_an_image_that_only_points_to_a_file_is_not_opened(tmp_path, photos):
    cells = [{"bytes": None, "path": str(photos / "cat/cat-000.jpg")}]
    column = pa.array(cells, pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
    with pytest.raises(errors.UnsupportedError, match="only points to"):
        ip.open_dataset(save(tmp_path / "a.parquet", {"image": column}))[0]


def test_what_is_not_one_dataset_is_explained(tmp_path, photos):
    with pytest.raises(errors.NotFoundError, match="does not exist"):
        ip.open_dataset(tmp_path / "missing")
    for path in (photos, photos / "cat/cat-000.jpg"):
        with pytest.raises(errors.NotFoundError, match="no Parquet file"):
            ip.open_dataset(path)
    ip.write_dataset([{"id": 1}], tmp_path / "all/train", scheduler="sync")
    with pytest.raises(errors.NotFoundError, match="holds some: 'train'"):
        ip.open_dataset(tmp_path / "all")
    cut = save(tmp_path / "cut/a.parquet", {"id": [1]})
    cut.write_bytes(cut.read_bytes()[:-20])
    with pytest.raises(errors.DamagedDatasetError, match=r"a\.parquet' is not a whole Parquet file"):
        ip.open_dataset(cut.parent)


def test_splits_that_share_a_folder_are_not_mixed_silently(tmp_path):
    for split in ("train", "test"):
        save(tmp_path / f"data/{split}-00000-of-00001.parquet", {"id": [1]})
    with pytest.warns(errors.ImgParquetWarning, match="splits 'test', 'train'"):
        ip.open_dataset(tmp_path)
