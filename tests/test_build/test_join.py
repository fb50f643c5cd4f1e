import numpy as np
import pyarrow as pa
import pytest
from support.input_files import build, png, rows_of, write_files

import imgparquet as ip
from imgparquet import errors

pytestmark = pytest.mark.filterwarnings("ignore::imgparquet.errors.ImgParquetWarning")


@pytest.fixture
def images(tmp_path):
    folder = write_files(tmp_path / "in", dict.fromkeys(["a/01.png", "a/02.png", "b/03.png"], png(0)))
    return ip.from_images(folder, shuffle=False)


@pytest.fixture
def table(tmp_path):
    return lambda text: write_files(tmp_path, {"table.csv": text.encode()}) / "table.csv"


def test_keys_match_the_path_the_name_or_the_stem(images, table):
    rows = rows_of(images.join(table("Notes\nFile Name;age\na\\01.png;1,5\n02.png;2\n03;3\n"), on="path"))
    assert [list(row) for row in rows] == [["image", "path", "age"]] * 3
    assert [row["age"] for row in rows] == [1.5, 2, 3]


def test_other_columns_match_whole_and_integers_by_value(table):
    source = ip.from_arrays(id=[7, 12, 7], place=["St. Ives", "St", "St"])
    assert [row["x"] for row in rows_of(source.join(table("ID,x\n007,a\n12,b\n"), on="id"))] == [
        "a",
        "b",
        "a",
    ]
    assert [row["id"] for row in rows_of(source.join(table("place,x\nSt,a\n"), on="place"))] == [12, 7]


@pytest.mark.parametrize(
    ("missing", "ages", "rejected"),
    [
        ("reject", [1, 3], ["a/02.png"]),
        ("drop", [1, 3], []),
        ("keep", [1, None, 3], []),
        ("null", [1, None, 3], []),
    ],
)
def test_missing_settles_a_row_without_a_match(images, table, tmp_path, missing, ages, rejected):
    ds = build(images.join(table("path,age\n01,1\n03,3\n"), on="path", missing=missing), tmp_path)
    assert [row["age"] for row in ds.reader()] == ages
    assert [entry["path"] for entry in ds.rejected()] == rejected


def test_many_gathers_rows_into_arrays(images, table, tmp_path):
    boxes = table("image,x,score,kind\n01,1,0.5,cat\n02,,,\n01,2,,dog\n")
    ds = build(images.join(boxes, on="path", many=True, missing="keep"), tmp_path)
    batch = ds[:]
    assert (ds.schema.x.numpy_dtype, ds.schema.x.shape) == (np.int64, (None,))
    assert [cell.tolist() for cell in batch["x"]] == [[1, 2], [], []]
    assert [cell.tolist() for cell in batch["kind"]] == [["cat", "dog"], [], []]
    np.testing.assert_equal(batch["score"][0], [0.5, np.nan])


def test_many_varies_even_when_every_row_has_as_many(images, tmp_path):
    boxes = pa.table({"id": [1, 2, 3], "box": pa.array([[0, 0, 2, 2]] * 3, pa.list_(pa.float32()))})
    ds = build(images.join(boxes, on="path", many=True), tmp_path)
    assert (len(ds), ds.schema.box.numpy_dtype, ds.schema.box.shape) == (3, np.float32, (None, 4))


@pytest.mark.parametrize(("many", "scheduler"), [(False, "processes"), (True, "sync")])
def test_a_dataset_brings_its_types_and_classes(images, tmp_path, many, scheduler):
    vectors = np.arange(6, dtype=np.float32).reshape(3, 2)
    features = ip.write_dataset(
        ip.from_arrays(path=["b/03.png", "a/02.png", "a/01.png"], kind=[0, 0, 1], vector=vectors),
        tmp_path / "features",
        [ip.UnischemaField("kind", np.uint8, (), classes=["cat", "dog"])],
        scheduler="sync",
    )
    source = images.join(features.url if many else features, on="path", many=many)
    ds = build(source, tmp_path, scheduler=scheduler, workers=1)
    assert (ds.schema.kind.numpy_dtype, ds.schema.kind.classes) == (np.uint8, ["cat", "dog"])
    assert np.ravel(ds[:]["kind"]).tolist() == [1, 0, 0]
    assert np.reshape(ds[:]["vector"], (3, 2)).tolist() == vectors[::-1].tolist()


@pytest.mark.parametrize("names", [["a/1.png", "b/1.png"], ["1.png", "b/1.png"]])
def test_a_key_that_fits_two_images_is_an_error(tmp_path, table, names):
    source = ip.from_images(write_files(tmp_path / "in", dict.fromkeys(names, png(0))))
    with pytest.raises(errors.SourceError, match=r"line 2: the key '1\.png' .* 'b/1\.png'"):
        build(source.join(table("file,x\n1.png,5\n"), on="path"), tmp_path)


def test_a_key_that_fits_two_images_is_a_warning_after_a_function(tmp_path, table):
    source = ip.from_images(write_files(tmp_path / "in", dict.fromkeys(["a/1.png", "b/1.png"], png(0))))
    one = source.filter(lambda row: row["path"].startswith("a/"))
    with pytest.warns(errors.ImgParquetWarning, match="fits both 'a/1.png' and 'b/1.png'"):
        ds = build(one.join(table("file,x\n1.png,5\n"), on="path"), tmp_path)
    assert ds[:]["x"].tolist() == [5]


def test_a_row_counter_is_not_taken_for_the_key_of_numbered_images(tmp_path, table):
    folder = write_files(tmp_path / "in", {"0.png": png(0), "1.png": png(0)})
    counted = table("id,scan,label\n0,1.png,one\n1,0.png,zero\n")
    with pytest.raises(errors.SourceError, match="one row by the column 'scan', and another by 'id'"):
        ip.from_images(folder).join(counted, on="path")
    with pytest.raises(errors.SourceError, match="Give key_column"):
        rows_of(ip.from_images(folder, labels=counted))

    for text in ("scan,label\n1.png,one\n0.png,zero\n", "id,scan,label\n1,1.png,one\n0,0.png,zero\n"):
        joined = ip.from_images(folder, shuffle=False).join(table(text), on="path")
        assert [row["label"] for row in rows_of(joined)] == ["zero", "one"]


def test_rows_without_an_image_are_reported(images, table, tmp_path):
    with pytest.warns(errors.ImgParquetWarning, match="No image was found for 2 rows of .*: 'ghost'"):
        build(images.join(table("id,x\n01,1\nghost,2\nghost,3\n"), on="path", many=True), tmp_path)


def test_a_function_cannot_change_what_other_rows_are_given():
    def add_one(row):
        row["vector"] += 1
        return row

    source = ip.from_arrays(id=[1, 1]).join(pa.table({"id": [1], "vector": [[5]]}), on="id").map(add_one)
    assert [row["vector"].tolist() for row in rows_of(source)] == [[6], [6]]


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("path,x\n01,1\n", {"missing": "error"}, errors.SourceError, r"Cannot join a/02\.png"),
        ("path,x\n01,1\n01,2\n", {}, errors.SourceError, "lines 2 and 3.*many=True"),
        (
            '{"path": "01", "x": [1, 23]}\n{"path": "01", "x": [12, 3]}',
            {},
            errors.SourceError,
            "rows that differ",
        ),
        ("path,image\n01,1\n", {}, errors.SchemaError, "have 'image'"),
        ("photo_no,x\n01,1\n", {}, errors.ColumnError, "whose columns are 'photo_no', 'x'"),
        ("id,x\n01,1\n", {"on": "id"}, errors.ColumnError, "has only 'image', 'path'"),
        ("image,x\n01,1\n", {"on": "image"}, errors.SchemaError, "Join on text or a number"),
        ("path,x\n01,1\n", {"missing": "skip"}, errors.OptionError, "missing must be"),
        ("path,x\n01,1\n", {"many": 1}, errors.OptionError, "many must be"),
    ],
)
def test_mistakes_get_a_clear_error(images, table, text, options, error, message):
    with pytest.raises(error, match=message):
        rows_of(images.join(table(text), **{"on": "path", **options}))
