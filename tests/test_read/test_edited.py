"""Readers on edited datasets: side files, retired files, row ids and states."""

import pickle
from itertools import islice

import numpy as np
import pytest
from support.histories import SYNC, build, delete, ids, image_of, opened, rows, with_scores

import imgparquet as ip
from imgparquet.errors import DamagedDatasetError, NotFoundError, OptionError

pytestmark = pytest.mark.filterwarnings("ignore:.*shuffl")

SHUFFLED = {"batch_size": 4, "shuffle": True, "seed": 3, "window_mb": 0.004}


def ids_of(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


@pytest.mark.parametrize(("backend", "cached"), [("local", 0), ("s3", 0), ("s3", 1), ("hdfs", 0)])
def test_a_reader_carries_on_through_edits_and_a_vacuum(request, backend, cached, tmp_path):
    place = request.getfixturevalue(f"{backend}_place")
    edited = with_scores(build(range(12), place, num_files=3))
    ds = opened(place, cache_dir=tmp_path if cached else None)
    with ds.reader(batch_size=2, window_mb=0.001, threads=0) as reader:
        batches = [next(reader)]
        ip.vacuum(ip.compact(delete(edited, 1, 10), **SYNC), older_than=0)
        batches += reader
    assert ids_of(batches) == list(range(12))
    np.testing.assert_equal(batches[-1]["image"], [image_of(10), image_of(11)])
    assert batches[-1]["score"].tolist() == [5, 5.5]
    np.testing.assert_equal(pickle.loads(pickle.dumps(ds))[10]["image"], image_of(10))


def test_a_reader_of_an_ended_snapshot_is_told_why(local_place):
    ds = build(range(4), local_place)
    ip.vacuum(delete(opened(local_place), 0), keep_history=0)
    with pytest.raises(NotFoundError, match="keep_history, ended snapshot 1"):
        ds[0]


@pytest.mark.parametrize("backend", ["local", "s3"])
def test_added_columns_are_read_in_every_way_and_are_null_in_later_rows(request, backend):
    place = request.getfixturevalue(f"{backend}_place")
    ds = build(range(6), place, row_group_mb=0.0003)
    ip.add_columns(with_scores(ds), {"vector": np.arange(12.0).reshape(6, 2)}, **SYNC)
    ds = delete(build([6], place, mode="append", num_files=1), 1)
    expected = {n: (n / 2, [2 * n, 2 * n + 1]) for n in (0, 2, 3, 4, 5)} | {6: (None, None)}
    readings = [
        ds.reader(shuffle=True),
        ds.reader(verify=True, window_mb=0.001),
        map(ds.__getitem__, range(6)),
    ]
    for reading in readings:
        found = {
            row["id"]: (row["score"], None if row["vector"] is None else list(row["vector"]))
            for row in reading
        }
        assert found == expected
    assert ids(ds.where([("score", ">", 1.5)])) == [4, 5]
    assert ids(ds.where([("score", "in", [None])])) == [6]
    assert ds.select("score")[[4, 0]]["score"].tolist() == [2.5, 0]


def test_a_damaged_side_file_is_named(local_place):
    with_scores(build(range(4), local_place, num_files=1))
    (side,) = local_place.fs.glob(f"{local_place.path}/_imgparquet/columns/*")
    local_place.fs.pipe_file(side, b"cut")
    with pytest.raises(DamagedDatasetError, match=r"\.columns' is damaged"):
        opened(local_place)[0]
    assert ids(opened(local_place)) == [0, 1, 2, 3]
    assert [side.endswith(each["path"]) for each in ip.verify(local_place.url, **SYNC)["problems"]] == [True]


def test_no_edit_changes_a_rows_split_or_its_augmentation(local_place):
    def fates(ds):
        val = set(ids(ds.split({"train": 0.5, "val": 0.5})["val"]))
        reader = ds.reader(crop=ip.RandomCrop(2), transform=lambda row, rng: row | {"drawn": rng.random()})
        return {row["id"]: (row["id"] in val, row["drawn"], row["image"].tobytes()) for row in reader}

    ds = build(range(40), local_place, partition_by="odd")
    before = fates(ds)
    ds = ip.update_rows(rows(delete(ds, 0, 7, 8), 2, 21), {"odd": 2}, **SYNC)
    assert fates(ip.compact(ds, **SYNC)) == {n: fate for n, fate in before.items() if n not in (0, 7, 8)}


@pytest.mark.parametrize(
    "view", [lambda ds: ds, lambda ds: ds.split({"a": 0.8, "b": 0.2})["a"], lambda ds: ip.concat([ds])]
)
def test_a_state_outlives_tags_vacuums_and_added_columns_but_no_compaction(local_place, view):
    ds = build(range(40), local_place, num_files=4)
    with view(ds).reader(**SHUFFLED) as reader:
        list(islice(reader, 3))
        state, unread = reader.state_dict(), ids_of(reader)
    for change in (lambda ds: ip.tag(ds, "v1"), with_scores, lambda ds: ip.tag(ds, "v1", remove=True)):
        ds = change(ds)
        assert ids_of(view(ds).reader(state=state, **SHUFFLED)) == unread
    with pytest.raises(OptionError, match="window_mb"):
        view(ds).reader(state=state, window_mb="large")
    assert 1 in ip.vacuum(ds, keep_history=0)["ended"]
    assert ids_of(view(opened(local_place)).reader(state=state, **SHUFFLED)) == unread
    with pytest.raises(OptionError, match=r"saved on (another|other) dataset"):
        view(ip.compact(opened(local_place), **SYNC)).reader(state=state, **SHUFFLED)
