import datetime
import io
import pickle
import warnings
from contextlib import nullcontext
from decimal import Decimal

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image

import imgparquet as ip
from imgparquet.errors import SchemaError

Field = ip.UnischemaField
NUMBER_TYPES = st.sampled_from(["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])


def write(values, url, field=None):
    rows = [{"x": value} for value in values]
    return ip.write_dataset(rows, url, field and ip.Unischema("test", [field]), scheduler="sync")


def stored_cells(url):
    return pq.read_table(url)["x"].to_pylist()


def saved(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@st.composite
def columns_of_arrays(draw):
    dtype = draw(NUMBER_TYPES | st.sampled_from(["c8", "M8[ms]", "U3", "S3"]))
    declared = draw(st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=3))
    shapes = st.tuples(*(st.integers(0, 3) if size is None else st.just(size) for size in declared))
    return dtype, tuple(declared), draw(st.lists(npst.arrays(dtype, shapes), min_size=1, max_size=5))


@given(columns_of_arrays(), st.sampled_from([ip.NdarrayCodec(), ip.CompressedNdarrayCodec()]))
def test_array_cells_are_what_numpy_saves_and_come_back_unchanged(tmp_path_factory, column, codec):
    dtype, shape, arrays = column
    url = tmp_path_factory.mktemp("arrays")
    ds = write(arrays, url, Field("x", dtype, shape, codec))

    for cell, row, array in zip(stored_cells(url), ds, arrays, strict=True):
        in_cell = cell if codec == ip.NdarrayCodec() else saved(np.load(io.BytesIO(cell))["arr"])
        assert in_cell == saved(array)
        assert saved(row["x"]) == saved(array)


@given(NUMBER_TYPES.flatmap(lambda dtype: npst.arrays(dtype, st.integers(1, 20))))
def test_scalars_keep_their_type_and_value(tmp_path_factory, values):
    column = write(values, tmp_path_factory.mktemp("scalars"))[:]["x"]
    assert column.dtype == values.dtype
    np.testing.assert_array_equal(column, values)


@given(npst.arrays(st.sampled_from(["u1", "u2"]), st.sampled_from([(3, 4), (2, 5, 1), (4, 2, 3), (1, 1, 4)])))
def test_png_cells_are_lossless(tmp_path_factory, pixels):
    url = tmp_path_factory.mktemp("png")
    ds = write([pixels], url, Field("x", pixels.dtype, pixels.shape, ip.CompressedImageCodec("png")))
    assert stored_cells(url)[0].startswith(b"\x89PNG")
    assert saved(ds[0]["x"]) == saved(pixels)


def test_jpeg_cells_are_rgb_jpegs(tmp_path):
    red = np.tile(np.array([200, 10, 10], np.uint8), (16, 16, 1))
    ds = write([red], tmp_path, Field("x", np.uint8, (16, 16, 3), ip.CompressedImageCodec("jpeg", 95)))
    image = Image.open(io.BytesIO(stored_cells(tmp_path)[0]))
    assert image.format == "JPEG"
    np.testing.assert_allclose(np.asarray(image), red, atol=3)
    np.testing.assert_allclose(ds[0]["x"], red, atol=3)


def test_image_file_cells_keep_the_bytes_and_read_at_the_declared_size(photos, tmp_path):
    data = (photos / "cat/cat-000.jpg").read_bytes()
    field = Field("x", np.uint8, (8, 8), ip.ImageFileCodec(size=8, color="gray"))
    ds = write([data], tmp_path / "out", field)
    assert stored_cells(tmp_path / "out") == [data]
    np.testing.assert_array_equal(ds[0]["x"], ip.decode_image(data, size=8, color="gray"))


@pytest.mark.parametrize(
    "values",
    [
        ["", "é\n", "ends in zero\0"],
        [b"", b"\xff\0"],
        [Decimal("1.25"), None, Decimal("-1e-18")],
        [datetime.date(2020, 2, 29), None],
        [datetime.datetime(2020, 2, 29, 1, 2, 3, 4)],
        [np.datetime64("2020-02-29T01:02:03")],
        [True, None, False],
        [1, 2**64 - 1],
    ],
)
def test_other_scalars_come_back_equal(tmp_path, values):
    assert [row["x"] for row in write(values, tmp_path)] == values


def test_strided_swapped_and_fortran_arrays_keep_their_values(tmp_path):
    base = np.arange(12, dtype=np.int16).reshape(3, 4)
    arrays = [base[:, ::2], np.asfortranarray(base[:, :2]), base[:, 2:].astype(">i2")]
    np.testing.assert_array_equal(write(arrays, tmp_path)[:]["x"], arrays)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.int8, 128),
        (np.uint8, -1),
        (np.uint64, np.int64(-1)),
        (np.int64, 2**63),
        (np.int64, 2**70),
        (np.int32, 1.5),
        (np.int32, float("nan")),
        (np.float32, 0.1),
        (np.float64, 2**53 + 1),
        (np.bool_, 2),
        (np.int64, "7"),
        (np.str_, 7),
        (np.str_, b"7"),
        (np.int64, None),
        (Decimal, Decimal("1e-30")),
        ("datetime64[D]", datetime.datetime(2020, 1, 1, 12)),
        (np.uint8, np.array([1, 256])),
        (np.float32, np.array([1e300])),
        (np.str_, [1, "a"]),
        (np.float64, [2**53 + 1, 0.5]),
    ],
)
def test_no_cast_changes_a_value(tmp_path, dtype, value):
    shape = (None,) if isinstance(value, np.ndarray | list) else ()
    with pytest.raises(SchemaError, match=r"'x'.*row 0"):
        write([value], tmp_path / "out", Field("x", dtype, shape))
    assert not (tmp_path / "out").exists()


def test_casts_that_keep_every_value_are_made(tmp_path):
    column = write([1, 2.0, np.uint64(3), True], tmp_path, Field("x", np.int8, ()))[:]["x"]
    assert (column.dtype, column.tolist()) == (np.int8, [1, 2, 3, 1])


def test_a_schema_survives_json_and_pickle():
    schema = ip.Unischema(
        "all kinds",
        [
            Field("a", np.uint8, (None, 0, 3), ip.NdarrayCodec(), True),
            Field("b", "float16", (2,), ip.CompressedNdarrayCodec()),
            Field("c", np.uint8, (None, None, 3), ip.CompressedImageCodec("jpeg", 70)),
            Field("d", np.uint8, (4, 6), ip.ImageFileCodec(size=(4, 6), fit="pad", color="gray")),
            Field("e", np.int8, (), ip.ScalarCodec(object), classes=["é", "NA"]),
            Field("f", Decimal, ()),
            Field("g", "datetime64[ns]", ()),
            Field("h", str, ()),
        ],
    )
    assert ip.Unischema.from_json(schema.to_json()) == schema == pickle.loads(pickle.dumps(schema))
    assert schema.e is schema.fields["e"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Field("x", object, ()), "cannot be stored"),
        (lambda: Field("x", np.uint8, 3), "shape"),
        (lambda: Field("x", np.uint8, (-1,)), "shape"),
        (lambda: Field("x", np.uint8, (2,), ip.ScalarCodec()), "NdarrayCodec"),
        (lambda: Field("x", np.uint8, (2,), ip.NdarrayCodec), "instance"),
        (lambda: Field("x", np.float32, (2, 2), ip.CompressedImageCodec()), "PNG cannot hold"),
        (lambda: Field("x", np.float32, (), classes=["a"]), "integer"),
        (lambda: ip.CompressedImageCodec("gif"), "'png' or 'jpeg'"),
        (lambda: ip.Unischema("s", [Field("x", int, ())] * 2), "two fields"),
        (lambda: ip.Unischema.from_json("{}"), "not unischema JSON"),
    ],
)
def test_an_impossible_schema_is_refused(make, message):
    with pytest.raises(SchemaError, match=message):
        make()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "dtype", "fits"),
    [
        ([3 + 0j], np.int8, True),
        ([3 + 1j], np.float64, False),
        ([3], np.complex64, True),
        ([np.nan], np.uint8, False),
    ],
)
def test_a_cast_leaves_the_filters_of_warnings_alone(tmp_path, monkeypatch, values, dtype, fits):
    # Two threads inside `catch_warnings` can leave one's filter in place for good.
    monkeypatch.setattr(warnings, "catch_warnings", None)
    with nullcontext() if fits else pytest.raises(SchemaError, match="A cast would change it"):
        ds = ip.write_dataset([{"v": values}], tmp_path, [ip.UnischemaField("v", dtype, (1,))])
        assert ds[0]["v"].tolist() == values
    monkeypatch.undo()
