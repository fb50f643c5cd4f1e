"""Local paths that are not an ordinary disk: a bucket behind rclone or Mountpoint, and an exFAT drive."""

import builtins
import errno
import os
from pathlib import Path

import numpy as np
import pytest
from support.faults import assert_glob_sees_the_dataset, facts, ids_in, is_commit, kill, write
from support.numbered_datasets import assert_whole, ids_of, record_fetches, write_numbered
from support.services import minio_server, rclone_mount

import imgparquet as ip
from imgparquet.errors import ImgParquetError, ImgParquetWarning, StorageError

ALONE = "must be the only writer"


def test_one_writer_works_on_a_mounted_bucket_and_is_told_to_be_the_only_one(rclone, photos):
    place = rclone.new_folder()
    with pytest.warns(ImgParquetWarning, match=ALONE):
        source = ip.from_images(photos, labels="folder", size=8)
        ds = write(source, place, partition_by="label", scheduler="processes", workers=2)
    assert len(ds) == 40 and facts("verify", place)["ok"]


@pytest.mark.filterwarnings(f"ignore:.*{ALONE}")
@pytest.mark.parametrize("backend", ["rclone", "exfat"])
def test_files_on_a_mount_are_never_mapped_and_can_be_cached(backend, request, tmp_path, monkeypatch):
    url = request.getfixturevalue(backend).new_folder().url
    write_numbered(url, 40, side=300, per_group=10)
    fetches = record_fetches(monkeypatch)
    for is_warm in (False, True):
        fetches.clear()
        assert ids_of(ip.open_dataset(url, cache_dir=tmp_path).reader(batch_size=8)) == list(range(40))
        assert bool(fetches) != is_warm
    ds = ip.open_dataset(url)
    assert_whole(ds[3])
    with ds.reader(batch_size=8) as reader:
        assert_whole(next(reader))
        assert url not in Path("/proc/self/maps").read_text()


@pytest.mark.filterwarnings(f"ignore:.*{ALONE}")
def test_a_mount_that_fails_under_a_reader_raises(rclone, tmp_path):
    with minio_server(tmp_path) as bucket, rclone_mount(tmp_path, bucket) as place:
        ds = write_numbered(place.join("ds"), 40, side=300, per_group=10)
        reader = ds.reader(batch_size=4, window_mb=1, threads=0)
        assert_whole(next(reader))
    with pytest.raises(ImgParquetError, match=r"\.parquet"):
        list(reader)


@pytest.mark.filterwarnings("error::imgparquet.errors.ImgParquetWarning")
def test_an_exfat_drive_needs_no_warning_and_keeps_partitions_that_differ_in_case(exfat):
    place = exfat.new_folder()
    write([0, 1], place)
    source = ip.from_arrays(id=np.arange(2), kind=["Cat", "cat"])
    rows = write(source, place, mode="overwrite", partition_by="kind")[:]
    assert dict(zip(rows["id"].tolist(), rows["kind"], strict=True)) == {0: "Cat", 1: "cat"}
    assert facts("verify", place)["ok"]


def test_a_name_that_the_drive_forbids_is_explained(exfat):
    with pytest.raises(ImgParquetError, match="characters"):
        ip.write_dataset([{"id": 0}], exfat.join("what?"))


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def mountpoint(local_place, monkeypatch):
    """A disk that, like Mountpoint for S3, can neither link, rename nor write over a file."""

    def open_new(path, mode="r", *args, **kwargs):
        if mode == "wb" and str(path).startswith(local_place.url) and os.path.exists(path):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return plain_open(path, mode, *args, **kwargs)

    plain_open = builtins.open
    monkeypatch.setattr(builtins, "open", open_new)
    for call, number in (("link", errno.EPERM), ("rename", errno.ENOSYS), ("replace", errno.ENOSYS)):
        monkeypatch.setattr(os, call, failing_with(number))
    return local_place


def test_one_writer_works_on_a_mount_that_cannot_rename(mountpoint):
    with pytest.warns(ImgParquetWarning, match=ALONE):
        write([0, 1], mountpoint, partition_by="odd", petastorm=True)
        kill(lambda: write([2, 3], mountpoint, mode="append"), is_commit)
        write([2, 3], mountpoint, mode="append", resume=True)
        assert ids_in(mountpoint) == [0, 1, 2, 3]
        assert len(ip.delete_rows(ip.open_dataset(mountpoint.url).subset([0]), scheduler="sync")) == 3
        write([4], mountpoint, mode="overwrite")
    assert ids_in(mountpoint) == [4]
    assert_glob_sees_the_dataset(mountpoint)


def test_a_disk_that_fails_one_link_is_not_taken_for_one_without_links(local_place, monkeypatch):
    def link(source, target):
        (failing_with(errno.EIO) if "snapshot-" in target else plain_link)(source, target)

    plain_link = os.link
    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)
    with pytest.raises(StorageError, match="Input/output error"):
        write([0], local_place)
    assert ids_in(local_place) is None
