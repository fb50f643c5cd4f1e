"""What a NumPy mask hides is never stored: a masked scalar is a null, and a masked part of an array an error."""

import dask.array
import dask.bag
import numpy as np
import pytest
from support.shortcuts import write

import imgparquet as ip
from imgparquet.errors import SchemaError

DEPTHS = np.ma.masked_equal(np.array([4, -9999, 6], np.int16), -9999)


class Variable:
    """Gives a masked array through `__array__`, as netCDF's do."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def numbers(values):
    return ip.from_arrays(n=np.arange(len(values)))


ENTRANCES = {
    "from_arrays": lambda values: ip.from_arrays(v=values),
    "from_arrays of a list": lambda values: ip.from_arrays(v=list(values)),
    "rows": lambda values: [{"v": value} for value in values],
    "generator": lambda values: ({"v": value} for value in values),
    "bag": lambda values: dask.bag.from_sequence(range(len(values)), 2).map(lambda n: {"v": values[n]}),
    "map": lambda values: numbers(values).map(lambda row: {"v": values[row["n"]]}),
    "flat_map": lambda values: numbers([0]).flat_map(lambda row: [{"v": value} for value in values]),
    "indexable": lambda values: ip.from_indexable(values, lambda item: {"v": item}),
}
entrances = pytest.mark.parametrize("source_of", ENTRANCES.values(), ids=ENTRANCES)


@entrances
@pytest.mark.parametrize("values", [DEPTHS, [DEPTHS[n : n + 1].reshape(()) for n in range(3)]])
def test_a_masked_scalar_is_a_null(tmp_path, source_of, values):
    ds = write(source_of(values), tmp_path)
    assert ds[:]["v"] == [4, None, 6]
    assert ds.schema.v == ip.UnischemaField("v", np.int16, (), nullable=True)


@entrances
def test_an_array_with_masked_values_is_refused_by_row(tmp_path, source_of):
    rows = np.ma.stack([DEPTHS.filled(0), DEPTHS])
    with pytest.raises(SchemaError, match=r"'v' of (row|item) [01].* has masked values.*filled"):
        write(source_of(rows), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@entrances
def test_an_array_whose_mask_hides_nothing_is_stored(tmp_path, source_of):
    rows = np.ma.array([[1.5, 2], [3, 4]], mask=False)
    np.testing.assert_array_equal(write(source_of(rows), tmp_path)[:]["v"], rows.data, strict=True)


@pytest.mark.parametrize(
    "value",
    [
        [DEPTHS, DEPTHS],
        ([DEPTHS],),
        [1.0, np.ma.masked],
        np.fromiter([DEPTHS, DEPTHS], object),
        np.ma.masked_equal(["a", "?"], "?"),
        Variable(DEPTHS),
        dask.array.ma.masked_equal(dask.array.arange(3), 1),
    ],
    ids=["list", "nested", "scalar in a list", "object array", "text", "__array__", "dask"],
)
def test_a_mask_is_found_wherever_it_lies(tmp_path, value):
    with pytest.raises(SchemaError, match="masked values"):
        write([{"v": value}], tmp_path)


@pytest.mark.parametrize(
    "codec",
    [
        ip.NdarrayCodec(),
        ip.CompressedNdarrayCodec(),
        ip.CompressedImageCodec(),
        ip.ImageFileCodec(color="gray"),
    ],
)
def test_no_declared_codec_stores_hidden_values(tmp_path, codec):
    image = np.ma.masked_equal(np.eye(4, dtype=np.uint8), 1)
    with pytest.raises(SchemaError, match="masked values"):
        write([{"v": image}], tmp_path, schema=[ip.UnischemaField("v", np.uint8, (4, 4), codec)])


def test_functions_see_the_mask_and_may_fill_it(tmp_path):
    source = ip.from_arrays(one=Variable(DEPTHS), all=np.ma.stack([DEPTHS] * 3))
    ds = write(source.map(lambda row: {"gap": row["one"] is None, "all": row["all"].filled(-1)}), tmp_path)
    assert ds[:]["gap"].tolist() == [False, True, False]
    assert ds[0]["all"].tolist() == [4, -1, 6]


def test_a_resume_tells_one_mask_from_another(tmp_path):
    for mask in ([False, True], [True, False]):
        source = ip.from_arrays(v=np.ma.array([1, 2], mask=mask))
        ds = write(source, tmp_path, mode="append", resume=True)
    assert ds[:]["v"] == [1, None, None, 2]
