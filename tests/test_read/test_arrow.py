"""`to_arrow` and `__arrow_c_stream__`, as DuckDB, Polars and pandas use them."""

import subprocess
import sys
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.shortcuts import write

import imgparquet as ip
from imgparquet._read import arrow
from imgparquet.errors import UnsupportedError


def row(n):
    return {
        "id": n,
        "name": None if n == 3 else f"né {n}",
        "embedding": np.array([n, 1, 0.5], np.float16),
        "boxes": np.full((n % 3, 4), n, np.float32),
    }


def plain(values):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return write([row(n) for n in range(30)], tmp_path_factory.mktemp("arrow") / "ds", num_files=3)


def test_duckdb_sees_embeddings_and_boxes_as_lists_and_can_ask_again(ds):
    assert duckdb.sql("SELECT embedding, boxes FROM ds WHERE id = 4").fetchall() == [([4, 1, 0.5], [[4] * 4])]
    assert duckdb.sql("SELECT sum(len(boxes)), count(name) FROM ds").fetchall() == [(30, 29)]
    assert duckdb.sql("SELECT count(*) FROM ds a JOIN ds b ON a.id = b.embedding[1] + 1").fetchall() == [
        (29,)
    ]


def test_polars_and_pandas_get_the_rows(ds):
    assert pl.DataFrame(ds).to_dicts() == [plain(row(n)) for n in range(30)]
    frame = ds.to_arrow().read_pandas()
    assert frame["id"].tolist() == list(range(30))
    assert np.stack(frame["boxes"][5]).tolist() == [[5] * 4] * 2


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds.select(["boxes", "id"]),
        lambda ds: ds.subset([29, 3, 3, 0]),
        lambda ds: ds.where([("id", ">", 20)]),
        lambda ds: ds.where([("id", ">", 99)]),
        lambda ds: ds.split({"a": 0.5, "b": 0.5})["b"],
    ],
)
def test_a_view_gives_its_own_rows_in_its_own_order(ds, view):
    table = pa.table(view(ds))
    assert table.column_names == list(view(ds).schema.fields)
    assert table.to_pylist() == [plain(values) for values in view(ds)]


def test_every_type_keeps_its_value_and_may_be_null(tmp_path):
    values = {
        "flag": True,
        "large": np.uint64(2**64 - 1),
        "half": np.float16(0.5),
        "data": b"\0a\0",
        "price": Decimal("1.25"),
        "day": np.datetime64("2024-02-29"),
        "time": np.datetime64("2024-02-29T01:02:03"),
        "words": np.array(["a", "bc"]),
        "flags": np.array([[True], [False]]),
        "nothing": np.zeros((2, 0)),
    }
    waves = {"wave": np.complex64(1 + 2j), "waves": np.array([3j])}
    ds = write([values | waves, dict.fromkeys(values | waves)], tmp_path / "ds")
    expected = plain(values) | {"wave": {"real": 1, "imag": 2}, "waves": [{"real": 0, "imag": 3}]}
    assert pa.table(ds).to_pylist() == [expected, dict.fromkeys(expected)]
    assert pa.table(ds.subset([0])).to_pylist() == [expected]
    assert pa.table(ds.subset([1])).to_pylist() == [dict.fromkeys(expected)]


def test_a_type_that_arrow_lacks_is_named(tmp_path):
    ds = write([{"id": 1, "exact": np.ones(2, np.longdouble)}], tmp_path / "ds")
    with pytest.raises(UnsupportedError, match="'exact'"):
        ds.to_arrow()


def test_stored_jpegs_arrive_as_pixels_a_few_rows_at_a_time(photos, tmp_path, monkeypatch):
    ds = write(ip.from_images(photos, store="jpeg"), tmp_path / "ds")
    monkeypatch.setattr(arrow, "_MAX_BATCH_VALUES", 20_000)
    batches = list(ds.to_arrow())
    assert max(map(len, batches)) <= 2
    assert pa.Table.from_batches(batches)["image"][39].as_py() == ds[39]["image"].tolist()


def test_the_first_batch_comes_before_the_last_file_is_read(tmp_path, monkeypatch):
    ds = write(ip.from_arrays(x=np.zeros((64, 2**14))), tmp_path / "ds", num_files=16)
    max((tmp_path / "ds").glob("*.parquet")).unlink()
    monkeypatch.setattr(arrow, "_BATCH_BYTES", 1)
    monkeypatch.setattr(arrow, "_WINDOW_MB", 0.5)
    stream = ds.to_arrow()
    assert len(stream.read_next_batch()) == 1
    with pytest.raises(ip.ImgParquetError):
        stream.read_all()


@given(st.lists(st.none() | arrays(np.int16, st.tuples(*[st.integers(0, 3)] * 3)), max_size=5))
def test_arrays_of_any_shapes_become_their_lists(values):
    column = arrow.to_arrow_column(values, pa.list_(pa.list_(pa.list_(pa.int16()))))
    assert column.to_pylist() == [None if value is None else value.tolist() for value in values]


@pytest.mark.slow
def test_a_program_ends_after_a_query_that_stops_early(tmp_path):
    write(ip.from_arrays(x=np.arange(2_000_000)), tmp_path / "ds")
    code = "import duckdb, imgparquet as ip; ds = ip.open_dataset('ds')\n"
    code += "print(duckdb.sql('FROM ds LIMIT 1').fetchall())"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, b"[(0,)]", b"")
