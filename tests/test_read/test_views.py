import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbered_datasets import assert_whole, data_files, ids_of, write_numbered, write_rows

from imgparquet import errors

ROWS = [
    {
        "id": n,
        "site": [None, "a", "b"][n // 20],
        "score": None if n % 11 == 0 else float("nan") if n % 13 == 0 else float(n // 8),
        "name": None if n % 17 == 0 else f"n{n // 6}",
    }
    for n in range(60)
]
VALUES = {
    "id": st.integers(-1, 60),
    "site": st.sampled_from("abc"),
    "score": st.integers(0, 16).map(lambda n: n / 2),
}
VALUES["name"] = st.integers(0, 10).map("n{}".format)


def conditions(column):
    compared = st.tuples(
        st.just(column), st.sampled_from(["=", "==", "!=", "<", "<=", ">", ">="]), VALUES[column]
    )
    members = st.tuples(VALUES[column], st.none() | VALUES[column]).map(list)
    return compared | st.tuples(st.just(column), st.sampled_from(["in", "not in"]), members)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("table") / "ds", ROWS, partition_by=["site"], num_files=7)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("views") / "ds", 2000, per_group=300, num_files=3)


@given(
    st.lists(st.lists(st.one_of(*map(conditions, VALUES)), min_size=1, max_size=2), min_size=1, max_size=3)
)
def test_where_agrees_with_pyarrow(table, filters):
    expected = pa.Table.from_pylist(ROWS).filter(pq.filters_to_expression(filters))["id"].to_pylist()
    assert sorted(ids_of(table.where(filters))) == expected


def test_where_compares_each_type_as_people_write_it(tmp_path):
    rows = [
        {
            "id": n,
            "day": datetime.date(2024, 1, 1 + n),
            "price": Decimal(n) / 10,
            "share": np.float32(n / 10),
            "small": np.uint8(n),
            "huge": np.uint64(2**63 + n),
            "even": n % 2 == 0,
        }
        for n in range(4)
    ]
    ds = write_rows(tmp_path / "ds", rows, num_files=2)
    for condition, expected in [
        (("day", ">", "2024-01-03"), [3]),
        (("day", "IN", [datetime.datetime(2024, 1, 2)]), [1]),
        (("price", "==", 0.1), [1]),
        (("share", "==", 0.3), [3]),
        (("share", "in", {0.1, 0.2}), [1, 2]),
        (("small", "<", 1000), [0, 1, 2, 3]),
        (("small", "in", np.array([-1, 2])), [2]),
        (("small", "in", []), []),
        (("huge", "in", [2**63 + 1, -1]), [1]),
        (("even", "==", True), [0, 2]),
    ]:
        assert ids_of(ds.where([condition])) == expected, condition


def test_a_filter_prunes_by_partition_without_opening_files(tmp_path):
    ds = write_numbered(tmp_path / "ds", 50, partition_by=["label"])
    for path in data_files(tmp_path):
        path.unlink()
    assert len(ds.where([("label", ">", 2)])) == 20


def test_a_filter_reads_only_its_column_in_row_groups_that_may_match(tmp_path):
    ds = write_numbered(tmp_path / "ds", 100, per_group=10)
    (path,) = data_files(tmp_path)
    footer, data = pq.read_metadata(path), bytearray(path.read_bytes())
    for group in range(footer.num_row_groups):
        for chunk in map(footer.row_group(group).column, range(4)):
            if (group, chunk.path_in_schema) != (0, "id"):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                data[start : start + chunk.total_compressed_size] = b"\xff" * chunk.total_compressed_size
    path.write_bytes(data)
    assert ids_of(ds.where([("id", "<", 3)]).select("id")) == [0, 1, 2]
    with pytest.raises(errors.DamagedDatasetError):
        ds.where([("id", "<", 50)])


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda ds: ds.select(["id", "lable"]), "no column 'lable'. The columns are 'id', 'image'"),
        (lambda ds: ds.select([]), "at least one"),
        (lambda ds: ds.select("id").where([("label", "==", 1)]), "earlier select"),
        (lambda ds: ds.where("label == 1"), "list of .column, operator, value. tuples"),
        (lambda ds: ds.where([]), "list of"),
        (lambda ds: ds.where([("label", "~", 1)]), "not an operator"),
        (lambda ds: ds.where([("label", "==", "1")]), "holds int64"),
        (lambda ds: ds.where([("label", "==", None)]), "To find nulls"),
        (lambda ds: ds.where([("name", "in", "row-1")]), "list of values"),
        (lambda ds: ds.where([("image", "==", 1)]), "column of scalars"),
        (lambda ds: ds.subset(10), r"range\(10\)"),
        (lambda ds: ds.subset([2000]), "no row 2000"),
        (lambda ds: ds.split({"a": 80, "b": 20}), "add up to 1"),
        (lambda ds: ds.split([0.8, 0.2]), "names and fractions"),
        (lambda ds: ds.split({"a": 1.5, "b": -0.5}), "names and fractions"),
        (lambda ds: ds.split({"a": 1}, by="image"), "column of scalars"),
    ],
)
def test_a_bad_view_is_explained(ds, view, message):
    with pytest.raises(errors.ImgParquetError, match=message):
        view(ds)


def test_select_sets_the_columns_and_their_order(ds):
    view = ds.select(["label", "id"])
    assert (
        list(view[0]) == list(view.schema.fields) == list(next(view.reader(batch_size=2))) == ["label", "id"]
    )


def test_a_subset_keeps_the_order_and_repeats_it_was_given(ds):
    indices = [1999, 5, 5, 700, 0]
    view = ds.subset(indices)
    assert ids_of(view) == view[:]["id"].tolist() == indices
    assert sorted(ids_of(view.reader(shuffle=True))) == sorted(indices)
    assert ids_of(view.where([("label", "==", 0)]).subset([3, 0, 1])) == [0, 5, 5]
    assert_whole(next(view.reader(batch_size=5)))


def test_views_compose(ds):
    view = ds.where([("label", "!=", 0)]).subset(slice(None, None, -2)).where([("id", "<", 1500)])
    expected = [n for n in [n for n in range(2000) if n % 5][::-2] if n < 1500]
    parts = view.split({"a": 0.5, "b": 0.5})
    in_a = set(ids_of(ds.split({"a": 0.5, "b": 0.5})["a"]))
    assert ids_of(parts["a"]) == [n for n in expected if n in in_a]
    assert ids_of(parts["b"]) == [n for n in expected if n not in in_a]
    assert_whole(parts["a"][:])


def test_a_split_divides_all_rows_in_about_the_shares_asked_for(ds):
    shares = {"train": 0.7, "none": 0, "val": 0.2, "test": 0.1}
    parts = ds.split(shares)
    assert sorted(n for part in parts.values() for n in ids_of(part)) == list(range(2000))
    assert {name: len(part) / 2000 for name, part in parts.items()} == pytest.approx(shares, abs=0.03)
    assert ids_of(ds.split(shares, seed=1)["test"]) != ids_of(parts["test"])
    again = parts["train"].split({"fit": 0.8, "tune": 0.2})
    assert len(again["tune"]) / len(parts["train"]) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("by", [None, "patient", "number", "weight"])
def test_a_split_keeps_groups_together_and_an_append_moves_no_row(tmp_path, by):
    rows = [
        {"id": n, "patient": f"p{n % 40}" if n % 40 else None, "number": n % 40, "weight": n % 40 / 3}
        for n in range(300)
    ]
    before = write_rows(tmp_path / "ds", rows[:200], num_files=3).split({"a": 0.5, "b": 0.5}, by=by)
    after = write_rows(tmp_path / "ds", rows[200:], mode="append").split({"a": 0.5, "b": 0.5}, by=by)
    for name in "ab":
        assert [n for n in ids_of(after[name]) if n < 200] == ids_of(before[name]) != []
    shared = {n % 40 for n in ids_of(after["a"])} & {n % 40 for n in ids_of(after["b"])}
    assert bool(shared) == (by is None)
