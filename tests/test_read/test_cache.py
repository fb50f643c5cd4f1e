import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from support import TESTS
from support.numbered_datasets import (
    assert_whole,
    bytes_in,
    ids_of,
    open_place,
    record_fetches,
    upload,
    write_numbered,
)

import imgparquet as ip
from imgparquet import errors

ROW = 100 * 100


@pytest.fixture(scope="module")
def s3(tmp_path_factory, minio):
    folder, place = tmp_path_factory.mktemp("cache") / "ds", minio.new_folder()
    write_numbered(folder, 80, side=100, per_group=10, num_files=2)
    upload(folder, place)
    return place


def read_all(ds, **options):
    batches = list(ds.reader(batch_size=16, shuffle=True, **options))
    for batch in batches:
        assert_whole(batch)
    assert set(ids_of(batches)) == set(range(80))


def test_a_second_epoch_fetches_nothing(s3, tmp_path, monkeypatch):
    fetches = record_fetches(monkeypatch)
    read_all(open_place(s3, cache_dir=tmp_path / "new" / "cache"), epochs=2)
    assert 80 * ROW < bytes_in(fetches) < 85 * ROW
    fetches.clear()
    again = open_place(s3, cache_dir=tmp_path / "new" / "cache")
    read_all(again, seed=1, verify=True)
    assert_whole(again[33])
    assert len(again.where([("id", "<", 5)])) == 5 and fetches == []


@pytest.mark.parametrize("cache_mb", [0.35, 0.01])
def test_the_cache_keeps_to_its_limit_and_spares_other_files(s3, tmp_path, cache_mb):
    (tmp_path / "notes.chunk").write_text("mine")
    read_all(open_place(s3, cache_dir=tmp_path, cache_mb=cache_mb), epochs=2)
    assert 100 < sum(path.stat().st_size for path in tmp_path.iterdir()) < cache_mb * 2**20 + 100
    assert (tmp_path / "notes.chunk").read_text() == "mine"


def test_what_was_used_longest_ago_goes_first(s3, tmp_path, monkeypatch):
    ds = open_place(s3, cache_dir=tmp_path, cache_mb=0.38).select("image")
    fetches = record_fetches(monkeypatch)
    for row in (0, 10, 20, 0, 30):
        ds[row : row + 9]
    fetches.clear()
    ds[0]
    assert fetches == []
    ds[15]
    assert len(fetches) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda path: os.truncate(path, 0), lambda path: path.write_bytes(path.read_bytes()[::-1]), os.unlink],
    ids=["emptied", "garbled", "deleted"],
)
def test_damaged_entries_are_fetched_again(s3, tmp_path, monkeypatch, damage):
    ds = open_place(s3, cache_dir=tmp_path)
    assert_whole(ds[:])
    assert_whole(ds[:])
    for path in tmp_path.iterdir():
        damage(path)
    assert_whole(ds[:])
    read_all(open_place(s3, cache_dir=tmp_path))
    fetches = record_fetches(monkeypatch)
    read_all(open_place(s3, cache_dir=tmp_path))
    assert fetches == []


def test_an_overwritten_dataset_is_not_served_from_the_cache(s3_place, tmp_path):
    for start in (0, 50):
        options = {"mode": "overwrite", "storage_options": s3_place.storage_options}
        write_numbered(s3_place.url, 5, start=start, **options)
        assert ids_of(open_place(s3_place, cache_dir=tmp_path)) == list(range(start, start + 5))


def test_processes_share_a_cache_and_fetch_each_chunk_once(s3, tmp_path):
    script = """if True:
        import pickle, sys, pytest, support.numbered_datasets as numbered
        fetches = numbered.record_fetches(pytest.MonkeyPatch())
        numbered.assert_whole(next(pickle.load(sys.stdin.buffer).reader(batch_size=80)))
        print(numbered.bytes_in(fetches))
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": TESTS}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for process in processes:
        pickle.dump(open_place(s3, cache_dir=tmp_path), process.stdin)
        process.stdin.flush()
    assert 80 * ROW < sum(int(process.communicate()[0]) for process in processes) < 85 * ROW


def test_reading_goes_on_when_the_cache_cannot_be_written(s3, tmp_path):
    ds = open_place(s3, cache_dir=tmp_path / "cache")
    (tmp_path / "cache").rmdir()
    (tmp_path / "cache").touch()
    with pytest.warns(errors.ImgParquetWarning, match="Could not write to cache_dir"):
        read_all(ds)


def test_a_bad_cache_option_is_refused(tmp_path):
    write_numbered(tmp_path / "ds", 2)
    (tmp_path / "file").touch()
    for options in (
        {"cache_dir": tmp_path / "file"},
        {"cache_dir": "memory://x"},
        {"cache_dir": 3},
        {"cache_mb": 0},
    ):
        with pytest.raises(errors.OptionError, match=next(iter(options))):
            ip.open_dataset(tmp_path / "ds", **options)


def test_the_limit_holds_where_entries_in_use_cannot_be_deleted(s3, tmp_path, monkeypatch):
    def as_on_windows(path, missing_ok=False):
        if path.suffix == ".chunk":
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, missing_ok)

    unlink = Path.unlink
    monkeypatch.setattr(Path, "unlink", as_on_windows)
    read_all(open_place(s3, cache_dir=tmp_path, cache_mb=0.35), epochs=2)
    assert ROW < sum(path.stat().st_size for path in tmp_path.iterdir()) < 0.35 * 2**20 + 100
