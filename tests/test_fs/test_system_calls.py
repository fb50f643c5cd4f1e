"""What a local disk is asked to do on macOS, and the private names of other libraries that storage uses."""

import errno
import os
import stat
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import imgparquet as ip
from imgparquet._fs import hdfs, local

F_FULLFSYNC = 51


def build_on_macos(monkeypatch, url, failure=None):
    """Return the inodes that got a full sync and an ordinary one, each with whether it is a folder."""
    full, plain = set(), set()

    def identity(descriptor):
        status = os.fstat(descriptor)
        return status.st_ino, stat.S_ISDIR(status.st_mode)

    def fcntl(descriptor, request):
        assert request == F_FULLFSYNC
        if failure:
            raise OSError(failure, os.strerror(failure))
        full.add(identity(descriptor))

    monkeypatch.setattr(local, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(local, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC=F_FULLFSYNC), raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: plain.add(identity(descriptor)))
    ip.write_dataset(ip.from_arrays(id=np.arange(4)), url, num_files=2, scheduler="sync", progress=False)
    return full, plain


def everything_in(folder):
    return {
        (path.stat().st_ino, path.is_dir()) for path in (folder, *folder.rglob("*.*"), folder / "_imgparquet")
    }


def test_macos_flushes_the_drive_for_every_file_and_folder(tmp_path, monkeypatch):
    full, plain = build_on_macos(monkeypatch, tmp_path / "ds")
    assert full >= everything_in(tmp_path / "ds")
    assert not plain


def test_a_mount_without_a_full_sync_gets_an_ordinary_one(tmp_path, monkeypatch):
    _, plain = build_on_macos(monkeypatch, tmp_path / "ds", errno.ENOTSUP)
    assert plain >= everything_in(tmp_path / "ds")


def test_a_failed_full_sync_fails_the_build(tmp_path, monkeypatch):
    with pytest.raises(ip.errors.StorageError, match="Free some space"):
        build_on_macos(monkeypatch, tmp_path / "ds", errno.ENOSPC)
    assert not list(tmp_path.rglob("snapshot-*"))


def test_the_hdfs_driver_still_has_the_private_names_that_are_used(hdfs_place, monkeypatch):
    base = pytest.importorskip("hdfs_native.fsspec").HdfsFileSystem
    assert hdfs._DRIVER in sys.modules
    assert base._get_kwargs_from_urls("hdfs://127.0.0.1:9000/") == {"host": "127.0.0.1", "port": 9000}
    assert base._strip_protocol("/a#b") == "/a"
    assert hdfs._hdfs_driver()._strip_protocol("/a#b") == "/a#b"
    # fsspec keeps each client in `_cache`, where a fork must find it.
    monkeypatch.setattr(hdfs, "_never_freed", set())
    client = hdfs.HdfsFolder(hdfs_place.url).fs.client
    hdfs._hold_clients()
    assert client in hdfs._never_freed
