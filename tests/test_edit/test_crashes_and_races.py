"""An edit is whole or absent whichever storage call is its last, and racing writers lose nothing."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.edited import SYNC, by_id, column, globbed, having, rows_of
from support.faults import files_in, is_commit, just_before, write
from support.numbered_datasets import open_place
from test_format.test_faults import Story, sweep

import imgparquet as ip
from imgparquet.errors import ConflictError

pytestmark = pytest.mark.filterwarnings("ignore:The .* is committed")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def prepare(place):
    """Rows 0 and 2 share a file, and so do 1 and 3. Each file has a side file."""
    ds = write([0, 2, 1, 3], place, partition_by="odd")
    ip.add_columns(ds, {"score": [0, 20, 10, 30]}, **SYNC)


def look(place):
    return sorted(tuple(row.values()) for row in rows_of(open_place(place)))


def skipping(place, ids):
    return write(ids, place, mode="append", skip_existing="id", num_files=1)


def double(batch):
    return {"double": batch["id"] * 2}


OLD = [(0, 0, 0), (1, 1, 10), (2, 0, 20), (3, 1, 30)]
OPERATIONS = {
    "delete": (lambda ds, _: ip.delete_rows(having(ds, 0), **SYNC), OLD[1:]),
    "update": (
        lambda ds, _: ip.update_rows(having(ds, 0), {"odd": 1, "score": 5}, **SYNC),
        [(0, 1, 5), *OLD[1:]],
    ),
    "add_columns": (lambda ds, _: ip.add_columns(ds, double, **SYNC), [(*row, row[0] * 2) for row in OLD]),
    "drop_columns": (lambda ds, _: ip.drop_columns(ds, "odd", **SYNC), [row[::2] for row in OLD]),
    "compact": (lambda ds, _: ip.compact(ds, **SYNC), OLD),
    "skip_existing": (lambda _, place: skipping(place, [3, 4]), [*OLD, (4, 0, None)]),
}
SWEEPS = [
    each
    for each in itertools.product(["local", "s3", "hdfs"], OPERATIONS, ["kill", "outage", "lost reply"])
    if os.environ.get("IMGPARQUET_ALL_FAULTS") == "1"
    or each[::2] == ("local", "kill")
    or each in [("local", "delete", "lost reply"), ("s3", "delete", "kill"), ("hdfs", "delete", "kill")]
]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "operation", "kind"), SWEEPS)
def test_a_crash_at_any_call_leaves_the_old_rows_or_the_new(request, backend, operation, kind):
    edit, new = OPERATIONS[operation]

    def act(place):
        edit(open_place(place), place)

    def ends_right(story, place, rows):
        if open_place(place).snapshot == 2:
            act(place)
        ip.vacuum(place.url, older_than=0, storage_options=place.storage_options)
        assert look(place) == new
        report, names = ip.verify(open_place(place), **SYNC), files_in(place)
        assert report["ok"] and report["files"] == sum(name.endswith(".parquet") for name in names)
        assert not [name for name in names if "/build-" in name]
        assert len(open_place(place, snapshot=2)[:]["score"]) == len(OLD)

    seen = sweep(
        request.getfixturevalue(f"{backend}_place"), Story(prepare, act, OLD, new, look), kind, ends_right
    )
    if kind == "kill":
        assert (seen[0], seen[-1]) == (OLD, new)


# Each takes the dataset that it opened. What it does to the rows, which are {id: score}, is beside it.
WRITERS = {
    "delete 0": (lambda ds, _: ip.delete_rows(having(ds, 0), **SYNC), lambda rows: rows.pop(0)),
    "delete 1": (lambda ds, _: ip.delete_rows(having(ds, 1), **SYNC), lambda rows: rows.pop(1)),
    "update 2": (
        lambda ds, _: ip.update_rows(having(ds, 2), {"score": 7}, **SYNC),
        lambda rows: rows.update({2: 7}),
    ),
    "purge 3": (lambda ds, _: ip.delete_rows(having(ds, 3), purge=True, **SYNC), lambda rows: rows.pop(3)),
    "append": (lambda _, place: skipping(place, [4]), lambda rows: rows.update({4: None})),
    "add": (lambda ds, _: ip.add_columns(ds, double, **SYNC), lambda rows: None),
    "compact": (lambda ds, _: ip.compact(ds, **SYNC), lambda rows: None),
}
BOTH_COMMIT = [
    {"delete 0", "delete 1"},
    {"delete 1", "update 2"},
    *({"append", edit} for edit in ("delete 0", "delete 1", "update 2")),
]


@pytest.mark.slow
@pytest.mark.parametrize("later", WRITERS)
def test_of_two_racing_writers_both_commit_or_the_later_is_told(local_place, later):
    for first in WRITERS.keys() - {later}:
        place, expected, done = local_place.new_folder(), {row[0]: row[2] for row in OLD}, [first]
        prepare(place)
        ds = open_place(place)
        with just_before(is_commit, lambda: WRITERS[first][0](ds, place)), suppress(ConflictError):  # noqa: B023
            WRITERS[later][0](ds, place)
            done.append(later)
        assert (len(done) == 2) == ({first, later} in BOTH_COMMIT), done
        for name in done:
            WRITERS[name][1](expected)
        ds = open_place(place)
        assert by_id(ds, "score") == expected, done
        assert ("double" in ds.schema.fields) == ("add" in done)
        assert globbed(place.path, "id") == [(number,) for number in sorted(expected)], done


def test_racing_updates_cannot_number_new_classes_differently(local_place):
    rows = [{"id": number, "label": 0} for number in range(3)]
    label = ip.UnischemaField("label", int, (), classes=["cat"])
    ds = ip.write_dataset(rows, local_place.url, [label], num_files=3, **SYNC)
    ip.update_rows(having(ds, 0), {"label": "fox"})
    with pytest.raises(ConflictError, match="new classes"):
        ip.update_rows(having(ds, 1), {"label": "ant"})
    ds = ip.update_rows(having(ds, 2), {"label": "fox"})
    assert (ds.classes, column(ds, "label")) == (["cat", "fox"], [1, 0, 1])


@pytest.mark.slow
def test_many_writers_that_try_again_lose_nothing(place):
    ip.add_columns(write(range(4), place), {"count": 0}, **SYNC)

    def until_committed(change):
        for _ in range(100):
            with suppress(ConflictError):
                return change(open_place(place))
        raise AssertionError("it never committed")

    def count_up(ds):
        view = having(ds, 0)
        ip.update_rows(view, {"count": column(view, "count")[0] + 1}, **SYNC)

    changes = [count_up] * 3 + [
        lambda ds: ip.delete_rows(having(ds, 1), **SYNC),
        lambda ds: ip.compact(ds, **SYNC),
    ]
    changes += [lambda _: skipping(place, [1, 4]), lambda _: skipping(place, [4, 5])]
    with ThreadPoolExecutor(len(changes)) as threads:
        list(threads.map(until_committed, changes))
    ds = open_place(place)
    assert (len(ds), by_id(ds, "count")) == (5, {0: 3, 2: 0, 3: 0, 4: None, 5: None})
    assert ip.verify(ds, **SYNC)["files"] == sum(name.endswith(".parquet") for name in files_in(place))
