import threading
from itertools import islice

import numpy as np
import pytest
from support.numbered_datasets import (
    assert_whole,
    bytes_in,
    ids_of,
    open_place,
    pixels,
    record_fetches,
    upload,
    write_numbered,
    write_rows,
)

from imgparquet import errors
from imgparquet._read.dataset import plan_of, view_of
from imgparquet._read.reader import stream

pytestmark = pytest.mark.filterwarnings("ignore:.*poorly mixed")

SIDE = 400
ROW = SIDE * SIDE


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """48 rows in 8 row groups of 2 files."""
    folder = tmp_path_factory.mktemp("remote") / "ds"
    return folder, write_numbered(folder, 48, side=SIDE, per_group=6.5, num_files=2)


@pytest.fixture(scope="module")
def s3(local, minio):
    place = minio.new_folder()
    upload(local[0], place)
    return place


def test_every_filesystem_gives_the_same_batches(local, any_place):
    upload(local[0], any_place)
    ds, options = open_place(any_place), {"batch_size": 7, "shuffle": True, "window_mb": 3}
    for verify in (False, True):
        batches = list(ds.reader(verify=verify, **options))
        assert ids_of(batches) == ids_of(local[1].reader(**options))
        for batch in batches:
            assert_whole(batch)
    assert_whole(ds[[47, 0, 2, 5]])
    assert ids_of(ds.where([("label", "==", 2), ("id", ">", 30)])) == [32, 37, 42, 47]


@pytest.mark.parametrize("message", ["truncated, and has 900 bytes", "is missing"])
def test_a_damaged_remote_file_is_named(tmp_path, place, message):
    write_numbered(tmp_path / "small", 20, side=40)
    upload(tmp_path / "small", place)
    (path,) = [path for path in place.fs.ls(place.path, detail=False) if path.endswith(".parquet")]
    head = place.fs.cat_file(path)[:900]
    place.fs.rm(path)
    if "truncated" in message:
        place.fs.pipe_file(path, head)
    with pytest.raises(errors.ImgParquetError, match=message) as caught:
        list(open_place(place).reader())
    assert path.rpartition("/")[2] in str(caught.value)


def test_one_row_costs_about_one_row(s3, monkeypatch):
    ds, fetches = open_place(s3), record_fetches(monkeypatch)
    assert_whole(ds[14])
    assert bytes_in(fetches) < 1.1 * ROW
    fetches.clear()
    assert_whole(ds[15])
    assert len(fetches) == 1 and bytes_in(fetches) < 1.01 * ROW


def test_cells_of_varying_size_are_fetched_singly_too(tmp_path, s3_place, monkeypatch):
    write_rows(tmp_path / "ds", [{"image": pixels(n, 200 + n)} for n in range(20)], num_files=1)
    upload(tmp_path / "ds", s3_place)
    fetches = record_fetches(monkeypatch)
    found = open_place(s3_place)[[17, 3]]["image"]
    assert np.array_equal(found[0], pixels(17, 217)) and np.array_equal(found[1], pixels(3, 203))
    assert bytes_in(fetches) < 3 * 210**2


def test_an_epoch_takes_one_request_per_row_group_and_a_rank_only_its_share(s3, monkeypatch):
    ds, fetches = open_place(s3), record_fetches(monkeypatch)
    list(ds.reader(batch_size=8, shuffle=True))
    assert len(fetches) == 8 + 2 and bytes_in(fetches) < 1.01 * 48 * ROW
    for view, options, rows in [(ds, {"rank": 2, "world_size": 5}, 9), (ds.select(["id", "name"]), {}, 0)]:
        fetches.clear()
        list(view.reader(shuffle=True, **options))
        assert rows * ROW < bytes_in(fetches) < (rows + 0.1) * ROW


def test_a_resume_fetches_only_what_is_left(local, s3, monkeypatch):
    reader = local[1].reader(shuffle=True, window_mb=3)
    list(islice(reader, 31))
    fetches = record_fetches(monkeypatch)
    assert ids_of(open_place(s3).reader(state=reader.state_dict())) == ids_of(reader)
    assert bytes_in(fetches) < 17.2 * ROW


def test_a_loader_worker_fetches_only_its_own_batches(s3, monkeypatch):
    plan, fetches = (
        plan_of(open_place(s3), batch_size=4, shuffle=True),
        record_fetches(monkeypatch),
    )
    for batch in stream(plan, first=1, stride=3):
        assert_whole(batch)
    assert 16 * ROW < bytes_in(fetches) < 16.2 * ROW


def test_requests_overlap_and_failed_ones_are_retried(s3, monkeypatch):
    ds = open_place(s3)
    together, failed = threading.Barrier(8, timeout=20), set()
    folder = view_of(ds).folder
    get = folder._get

    def flaky(path, start, end):
        if end - start > ROW and (path, start) not in failed:
            failed.add((path, start))
            together.wait()
            raise ConnectionResetError
        return get(path, start, end)

    monkeypatch.setattr(folder, "_get", flaky)
    assert_whole(next(ds.reader(batch_size=48)))
    assert len(failed) == 8 and not together.broken


def test_the_next_window_is_fetched_before_it_is_needed(s3, monkeypatch):
    ds, fetches = open_place(s3), record_fetches(monkeypatch)
    with ds.reader(window_mb=12.1 * ROW / 2**20) as reader:
        next(reader)
        while threads := [thread for thread in threading.enumerate() if thread.name == "imgparquet-reader"]:
            threads[0].join()
        assert bytes_in(fetches) // ROW == 24
