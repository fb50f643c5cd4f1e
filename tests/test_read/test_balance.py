"""`balance`: each value gets its share, on every rank and through any resume."""

import json
import pickle
import warnings
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.numbered_datasets import (
    assert_whole,
    bytes_in,
    ids_of,
    open_place,
    record_fetches,
    upload,
    write_numbered,
)
from support.shortcuts import write

import imgparquet as ip
from imgparquet import errors
from imgparquet._read.dataset import plan_of
from imgparquet._read.reader import stream

BALANCED = {"shuffle": True, "balance": "label"}


def long_tail(rows, classes, seed=0):
    odds = 1 / np.arange(1, classes + 1)
    rng = np.random.default_rng(seed)
    return rng.permutation(
        np.append(np.arange(classes), rng.choice(classes, rows - classes, p=odds / odds.sum()))
    )


def drawing(row, rng):
    return {"id": row["id"], "label": row["label"], "drawn": rng.integers(2**62)}


def column(batches, name):
    return [value for batch in batches for value in batch[name].tolist()]


def visits(batches):
    return list(zip(column(batches, "id"), column(batches, "drawn"), strict=True))


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balance")
    groups = write_numbered(folder / "groups", 61, per_group=6, num_files=3, labels=long_tail(61, 4))
    one = write_numbered(folder / "one-group", 9, start=100, labels=long_tail(9, 4))
    return [
        groups,
        one,
        write_numbered(folder / "parts", 48, per_group=7, labels=long_tail(48, 4), partition_by="label"),
        ip.concat([one, groups.where([("id", ">", 20)])]),
        one.subset([8, 8, *range(9), 2]),
    ]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    url = tmp_path_factory.mktemp("balance") / "large"
    return write_numbered(url, 6000, per_group=100, num_files=2, labels=long_tail(6000, 20))


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    fields = [ip.UnischemaField("label", np.int64, (), classes=["cat", "dog", "fox", "owl"])]
    rows = [{"label": label} for label in [0] * 30 + [1] * 9 + [2]]
    return write(rows, tmp_path_factory.mktemp("balance") / "pets", ip.Unischema("pets", fields))


def test_the_order_and_a_stratified_split_are_pinned(tmp_path):
    """These may never change: saved states continue these orders."""
    ids = np.arange(2000)
    ds = write(ip.from_arrays(id=ids, label=(ids % 7 == 0) + 2 * (ids % 400 == 1)), tmp_path, num_files=10)
    two_epochs = [401, 56, 913, 978, 1, 946, 801, 182, 1201, 811, 1281, 1533, 844, 877, 1407, 1601]
    assert ids_of(ds.reader(**BALANCED, seed=7, epoch_rows=8, epochs=2)) == two_epochs

    options = BALANCED | {"shares": {0: 0.7, 1: 0.2, 2: 0.1}, "window_mb": 0.02}
    reader = ds.reader(**options, seed=7, rank=1, world_size=3)
    assert ids_of(islice(reader, 295, 305)) == [35, 1189, 1212, 369, 1125, 1115, 1384, 1134, 1, 472]
    state = reader.state_dict()
    assert (state["version"], state["balance"], state["epoch_rows"]) == (2, "da1061075bcde086", 2000)
    resumed = ds.reader(**options, rank=1, world_size=2, state=state)
    assert ids_of(islice(resumed, 8)) == [1117, 1301, 1009, 1321, 1322, 91, 1354, 1376]

    parts = ds.subset(range(60)).split({"train": 0.9, "val": 0.1}, stratify="label", seed=7)
    assert ids_of(parts["val"]) == [6, 26, 29, 32, 41, 56]


@pytest.mark.slow
@settings(max_examples=60)
@given(
    layout=st.integers(0, 4),
    weights=st.lists(st.sampled_from([0, 0.01, 0.3, 1, 1 / 3, 7]), min_size=4, max_size=4).filter(any),
    epoch_rows=st.none() | st.integers(1, 150),
    window_mb=st.sampled_from([0.0003, 0.004, 512]),
    stages=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 7), st.integers(0, 5)), max_size=3),
    last_world_size=st.integers(1, 4),
)
def test_any_run_of_stops_and_world_sizes_delivers_the_epochs_rows_once(
    layouts, layout, weights, epoch_rows, window_mb, stages, last_world_size
):
    ds, rows = layouts[layout], epoch_rows or len(layouts[layout])
    options = BALANCED | {"shares": dict(enumerate(weights)), "epoch_rows": epoch_rows, "threads": 0}
    options |= {"transform": drawing, "epochs": 2, "uneven_ranks": "pad"}
    first, second = ds.reader(batch_size=rows, **options)
    for label, weight in enumerate(weights):
        count = np.count_nonzero(np.append(first["label"], second["label"]) == label)
        assert abs(count - 2 * rows * weight / sum(weights)) < 2 and (weight or not count)
    assert len(set(visits([second]))) == rows

    # The second epoch starts in the middle of passes.
    options["window_mb"] = window_mb
    reader = ds.reader(batch_size=rows, **options)
    next(reader)
    state, seen, padding = reader.state_dict(), [], 0
    for world_size, batch_size, steps in [*stages, (last_world_size, 9, None)]:
        left = rows - len(set(seen))
        options |= {"world_size": world_size, "batch_size": batch_size}
        readers = [ds.reader(rank=rank, state=state, **options) for rank in range(world_size)]
        assert {len(reader) for reader in readers} == {-(-left // (world_size * batch_size))}
        taken = [list(islice(reader, steps)) for reader in readers]
        seen += [visit for batches in taken for visit in visits(batches)]
        if left and not len(readers[0]):
            padding = -left % world_size
        whole = list(ds.reader(state=state, **options))
        state = json.loads(json.dumps(readers[-1].state_dict()))
        assert state == readers[0].state_dict() and len(json.dumps(state)) < 1024
        assert visits([*taken[0], *ds.reader(state=state, **options)]) == visits(whole)
    assert set(seen) == set(visits([second])) and len(seen) == rows + padding


@pytest.mark.parametrize("weights", [None, {"big": 0.7, "small": 0.3}, {"big": 1, "small": 49}], ids=str)
def test_shares_hold_in_every_stretch_of_each_rank(large, layouts, weights):
    ds = ip.concat({"big": large, "small": layouts[1]}).select(["id", "source"])
    options = {"shuffle": True, "balance": "source", "shares": weights, "window_mb": 0.05, "batch_size": 100}
    share = weights["big"] / sum(weights.values()) if weights else 0.5
    started = ds.reader(world_size=2, **options)
    list(islice(started, 7))
    for state in (None, started.state_dict()):
        for rank in range(3):
            is_big = np.equal(
                column(ds.reader(rank=rank, world_size=3, state=state, **options), "source"), "big"
            )
            assert np.abs(np.convolve(is_big, np.ones(500), "valid") - 500 * share).max() < 5


def test_a_value_goes_through_all_its_rows_before_it_repeats_one(large):
    rows = large.select(["id", "label"])[:]
    batches = list(large.reader(**BALANCED, batch_size=500, epochs=8, epoch_rows=5001, window_mb=0.5))
    assert_whole(batches[0])
    ids, labels = np.array(column(batches, "id")), np.array(column(batches, "label"))
    for label in (0, 1, 19):
        own, delivered = rows["id"][rows["label"] == label], ids[labels == label]
        passes = delivered[: len(delivered) // len(own) * len(own)].reshape(-1, len(own))
        assert (np.sort(passes) == own).all() and len(np.unique(passes, axis=0)) == len(passes)
    assert set(Counter(labels[:5001].tolist()).values()) == {250, 251}


def test_epochs_that_are_shorter_than_the_classes_starve_none(large):
    batches = list(large.reader(**BALANCED, batch_size=3, epoch_rows=3, epochs=20))
    assert Counter(column(batches, "label")) == dict.fromkeys(range(20), 3)


def test_many_uneven_shares_each_stay_within_two_rows(tmp_path):
    ds = write(ip.from_arrays(label=np.arange(300) - 100), tmp_path / "ds")
    weights = np.random.default_rng(0).pareto(0.7, 300)
    counts = np.zeros(300)
    shares = dict(zip(np.arange(300) - 100, weights, strict=True))
    for epoch, batch in enumerate(ds.reader(**BALANCED, shares=shares, batch_size=300, epochs=40), 1):
        counts += np.bincount(batch["label"] + 100, minlength=300)
        assert np.abs(counts - 300 * epoch * weights / weights.sum()).max() < 2


def test_a_rows_first_visit_in_an_epoch_is_augmented_as_without_balance(large):
    ds = large.where([("label", "in", [0, 19])])
    options = {"shuffle": True, "transform": drawing, "epochs": 2}
    plain = list(ds.reader(batch_size=len(ds), **options))
    balanced = ds.reader(batch_size=2900, balance="label", epoch_rows=2900, window_mb=0.1, **options)
    for expected, batch in zip(plain, balanced, strict=True):
        firsts = dict(reversed(visits([batch])))
        assert firsts.items() <= set(visits([expected])) and len(set(batch["drawn"])) == 2900


def test_each_repeat_gets_a_crop_of_its_own(tmp_path):
    ds = write_numbered(tmp_path / "ds", 2, side=40)
    batch = next(ds.reader(**BALANCED, epoch_rows=40, batch_size=40, crop=ip.RandomCrop(2)))
    assert len(np.unique(batch["image"], axis=0)) > 30


def test_workers_share_out_the_same_batches(layouts):
    options = BALANCED | {"batch_size": 4, "epochs": 2, "window_mb": 0.004, "transform": drawing}
    plan = pickle.loads(pickle.dumps(plan_of(layouts[3], rank=1, world_size=2, **options)))
    whole = list(stream(plan))
    for worker in range(3):
        assert visits(list(stream(plan, first=worker, stride=3))) == visits(whole[worker::3])


def test_shares_go_by_class_name_or_number(pets):
    reader = pets.reader(**BALANCED, shares={"cat": 0.7, 1: 0, "fox": 0.3, "owl": 0}, epoch_rows=1000)
    assert len(reader) == 1000 and Counter(row["label"] for row in reader) == {0: 700, 2: 300}


@pytest.mark.parametrize(
    "values",
    [
        np.array([True, False]),
        np.array([0.1, -2], np.float32),
        np.array([2**63 + 1, 5], np.uint64),
        np.array(["2024-01-02", "2025-01-02"], "datetime64[ns]"),
        np.array(["é", ""]),
    ],
    ids=lambda values: values.dtype.name,
)
def test_any_column_of_scalars_can_be_balanced(tmp_path, values):
    ds = write([{"label": value} for value in values[[0, 0, 0, 1]]], tmp_path / "ds")
    batch = next(ds.reader(**BALANCED, shares={values[0]: 1, values[1]: 3}, batch_size=4))
    assert np.count_nonzero(batch["label"] == values[1]) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": {"cat": 1, "dog": 1, "fox": 1, "owl": 1}}, "has 'owl', which no row has"),
        ({"shares": {0: 1, 1: 1, 2: 1, 9: 0}}, "has 9, which no row has.*'cat', 'dog', 'fox'"),
        ({"shares": {"cat": 1, "Dog": 1}}, "no class 'Dog'. Did you mean 'dog'"),
        ({"shares": {"cat": 1, "dog": 1}}, "lacks 'fox'.*0 to leave it out"),
        ({"shares": {"cat": 1, 0: 1}}, "'cat' twice"),
        ({"shares": {"cat": -1}}, "share of 'cat' must be a finite number that is not negative"),
        ({"shares": {"cat": float("nan")}}, "finite number"),
        ({"shares": {None: 1}}, "no row of 'label' can have"),
        ({"shares": {0: 0, 1: 0, 2: 0}}, "All shares are 0"),
        ({"shares": [1, 1, 1]}, "must be a dict"),
        ({"balance": "lable"}, "no column 'lable'"),
        ({"balance": True}, "a column's name"),
        ({"shuffle": False}, "needs shuffle=True"),
        ({"epoch_rows": 0}, "epoch_rows must be a whole number from 1"),
        ({"balance": None, "epoch_rows": 5}, "epoch_rows goes with balance"),
        ({"balance": None, "shares": {}}, "shares goes with balance"),
    ],
)
def test_bad_options_are_refused_when_the_reader_is_made(pets, options, message):
    with pytest.raises(errors.ImgParquetError, match=message):
        pets.reader(**BALANCED | options)


def test_columns_that_cannot_be_balanced_are_refused(tmp_path, monkeypatch):
    ds = write([{"n": n, "label": n or None, "labels": np.arange(n)} for n in range(4)], tmp_path / "ds")
    monkeypatch.setattr("imgparquet._read.values._MAX_VALUES", 3)
    for view, name, message in [
        (ds, "labels", "balance needs a column of scalars"),
        (ds.subset([0, 1]), "label", "null or NaN in 1 row"),
        (ds.subset([]), "n", "no rows to balance"),
        (ds, "n", "at most 3 distinct values"),
    ]:
        with pytest.raises(errors.OptionError, match=message):
            view.reader(shuffle=True, balance=name)


def test_a_state_fits_only_the_balance_that_it_was_saved_with(layouts):
    ds = layouts[0]
    state = ds.reader(**BALANCED, epoch_rows=20).state_dict()
    assert len(ds.reader(balance="label", shares=dict.fromkeys(range(4), 0.25), state=state)) == 20
    for options, message in [
        ({}, "saved with balance"),
        ({"balance": "name"}, "another balance"),
        ({"balance": "label", "shares": {0: 2, 1: 1, 2: 1, 3: 1}}, "other shares"),
        ({"balance": "label", "epoch_rows": 21}, "epoch_rows=20"),
        ({"balance": "label", "state": state | {"epoch_rows": -1}}, "not a reader's state"),
        ({"balance": "label", "state": ds.reader(shuffle=True).state_dict()}, "saved without balance"),
    ]:
        with pytest.raises(errors.OptionError, match=message):
            ds.reader(**{"state": state} | options)


def test_a_mix_reads_few_row_groups_for_each_window(tmp_path):
    members = {
        name: write_numbered(tmp_path / name, 9000, per_group=300, start=start, compression="zstd")
        for name, start in (("a", 0), ("b", 9000))
    }
    with warnings.catch_warnings(action="error"):
        found = defaultdict(set)
        for row in islice(ip.concat(members).reader(shuffle=True, balance="source", window_mb=0.15), 1000):
            found[row["source"]].add(int(row["id"]) // 100)
    assert all(len(hundreds) <= 20 for hundreds in found.values())


def test_photos_on_s3_are_fetched_with_little_else(tmp_path, s3_place, monkeypatch):
    write_numbered(tmp_path / "ds", 600, side=100, per_group=100, labels=long_tail(600, 30))
    upload(tmp_path / "ds", s3_place)
    ds, fetches = open_place(s3_place), record_fetches(monkeypatch)
    with warnings.catch_warnings(action="error"):
        batches = list(ds.reader(**BALANCED, batch_size=50, window_mb=1))
    assert_whole(batches[-1])
    assert bytes_in(fetches) < 1.35 * sum(batch["image"].nbytes for batch in batches)


def test_reading_whole_row_groups_for_a_few_rows_gets_one_warning(tmp_path, s3_place):
    ds = write_numbered(tmp_path / "ds", 600, per_group=20, labels=long_tail(600, 30), compression="zstd")
    upload(tmp_path / "ds", s3_place)
    for opened, window_mb in ((ds, 0.01), (open_place(s3_place), 512)):
        with pytest.warns(errors.ImgParquetWarning, match="no direct access.*partition_by='label'") as caught:
            list(opened.reader(**BALANCED, batch_size=50, window_mb=window_mb))
        assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        list(ds.reader(**BALANCED, batch_size=50))
