"""Views that know of classes: names in filters, `contains`, and stratified splits."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.numbered_datasets import ids_of, write_numbered
from support.shortcuts import run, write

import imgparquet as ip
from imgparquet import errors

CLASSES = ["cat", "crane", "caf\u00e9", "crane", "0"]
LABELS = [0, 1, 2, 3, 4, None]
LISTS = [[0], [1, 0, 0], [], [3, 2], None, [4]]
SIZES = [40, 1, 2, 3, 7, 10, 5, 5]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    fields = [
        ip.UnischemaField("id", np.int64, ()),
        ip.UnischemaField("label", np.int64, (), nullable=True, classes=CLASSES),
        ip.UnischemaField("labels", np.int64, (None,), nullable=True, classes=CLASSES),
    ]
    rows = [{"id": n, "label": LABELS[n], "labels": LISTS[n]} for n in range(6)]
    return write(rows, tmp_path_factory.mktemp("classes") / "ds", ip.Unischema("s", fields), num_files=3)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    labels = np.random.default_rng(0).permutation(np.arange(len(SIZES)).repeat(SIZES))
    return write_numbered(
        tmp_path_factory.mktemp("classes") / "uneven", len(labels), per_group=9, labels=labels
    )


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (("label", "==", "cat"), [0]),
        (("label", "==", "0"), [4]),
        (("label", "==", 0), [0]),
        (("label", "==", "cafe\u0301"), [2]),
        (("label", "==", "crane"), [1, 3]),
        (("label", "==", "crane (3)"), [3]),
        (("label", "!=", "crane"), [0, 2, 4]),
        (("label", "!=", "cat"), [1, 2, 3, 4]),
        (("label", ">", "caf\u00e9"), [3, 4]),
        (("label", "in", np.array(["cat", "0"])), [0, 4]),
        (("label", "not in", ["crane", 4]), [0, 2, 5]),
        (("labels", "contains", "cat"), [0, 1]),
        (("labels", "contains", "crane"), [1, 3]),
        (("labels", "CONTAINS", np.int8(4)), [5]),
        (("labels", "contains", 9), []),
    ],
    ids=str,
)
def test_text_is_a_class_name_and_an_integer_its_number(ds, condition, expected):
    assert ids_of(ds.where([condition])) == expected
    assert ids_of(ip.concat([ds, ds]).where([condition])) == expected * 2


def test_contains_looks_into_another_tools_lists(tmp_path):
    columns = {"id": [0, 1, 2], "tags": [["sea", "sky"], None, ["seal"]], "pair": [[0.5, 1], [2, 3], [1, 4]]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    ds = ip.open_dataset(tmp_path / "t.parquet")
    assert ids_of(ds.where([("tags", "contains", "sea")])) == [0]
    assert ids_of(ds.where([("pair", "contains", 1), ("id", ">", 0)])) == [2]
    assert ids_of(ds.where([[("tags", "contains", "seal")], [("pair", "contains", 2)]])) == [1, 2]


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda ds: ds.where([("label", "==", "Cat")]), "no class 'Cat'. Did you mean 'cat'"),
        (lambda ds: ds.where([("label", "in", ["1"])]), "an integer is a class's number"),
        (lambda ds: ds.where([("label", "<", "crane")]), r"several classes.*'crane \(1\)'"),
        (lambda ds: ds.where([("label", "contains", "cat")]), "needs a column of lists"),
        (lambda ds: ds.where([("labels", "==", "cat")]), "use 'contains'"),
        (lambda ds: ds.where([("labels", "contains", ["cat"])]), "takes one value"),
        (lambda ds: ds.split({"a": 1}, stratify="labels"), "stratify needs a column of scalars"),
        (lambda ds: ds.split({"a": 1}, stratify=True), "a column's name"),
        (lambda ds: ds.split({"a": 1}, stratify="label", by="label"), "Choose one"),
    ],
)
def test_a_mistake_is_explained(ds, view, message):
    with pytest.raises(errors.OptionError, match=message):
        view(ds)


@pytest.mark.parametrize(
    ("text", "rows"),
    [("label=Cat,crane", 3), ("labels contains cat", 2), ("labels contains crane", 2), ("labels=2", 1)],
)
def test_the_command_line_takes_the_same_filters(ds, text, rows):
    assert (
        json.loads(run("stats", ds.url, "--where", text, "--json", "--scheduler=sync").stdout)["rows"] == rows
    )


@given(
    weights=st.lists(st.sampled_from([0, 1, 2, 5, 30]), min_size=1, max_size=4).filter(any),
    seed=st.integers(0, 3),
)
def test_a_stratified_split_divides_each_value_as_closely_as_its_rows_allow(uneven, weights, seed):
    fractions = {str(number): weight / sum(weights) for number, weight in enumerate(weights)}
    parts = {name: part[:] for name, part in uneven.split(fractions, stratify="label", seed=seed).items()}
    assert sorted(ids_of(parts.values())) == list(range(len(uneven)))
    for label, size in enumerate(SIZES):
        counts = np.array([np.count_nonzero(part["label"] == label) for part in parts.values()])
        exact = size * np.array(list(fractions.values()))
        if size >= np.count_nonzero(exact):
            assert ((counts > 0) == (exact > 0)).all()
        if exact[exact > 0].min() >= 1 or size < np.count_nonzero(exact):
            assert np.abs(counts - exact).max() < 1


def test_a_stratified_split_depends_on_its_seed(uneven):
    fractions = {"train": 0.9, "val": 0.1}
    assert (
        len({tuple(ids_of(uneven.split(fractions, stratify="label", seed=n)["val"])) for n in range(3)}) == 3
    )


def test_ties_do_not_all_go_to_one_part(uneven):
    assert [len(part) for part in uneven.split({"a": 0.5, "b": 0.5}, stratify="id").values()] == [37, 36]


def test_nulls_are_a_stratum_and_an_empty_view_splits_too(ds):
    assert sum(map(len, ds.split({"a": 0.5, "b": 0.5}, stratify="label").values())) == 6
    assert [len(part) for part in ds.subset([]).split({"a": 0.5, "b": 0.5}, stratify="label").values()] == [
        0,
        0,
    ]


def test_copies_of_a_row_never_straddle_parts(uneven):
    for twice in (uneven.subset([*range(len(uneven))] * 2), ip.concat([uneven, uneven])):
        parts = twice.split({"a": 0.7, "b": 0.3}, stratify="label")
        assert set(Counter(ids_of(parts["b"])).values()) == {2} and sum(map(len, parts.values())) == len(
            twice
        )


def test_with_by_the_groups_stay_whole_and_a_rare_value_reaches_each_part(tmp_path):
    patients = np.arange(100).repeat(3)
    is_ill = (patients < 10) & (np.arange(300) % 3 == 0)
    ds = write(ip.from_arrays(patient=patients, ill=is_ill), tmp_path / "ds")
    train, val = (part[:] for part in ds.split({"a": 0.8, "b": 0.2}, by="patient", stratify="ill").values())
    assert set(train["patient"]).isdisjoint(val["patient"])
    assert (len(val["ill"]), val["ill"].sum()) == (60, 2)
