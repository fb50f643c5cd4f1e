"""Builds inside other pools, and what is said when workers die or have nowhere to write."""

import asyncio
import errno
import faulthandler
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import distributed
import numpy as np
import pytest
from support.services import dask_processes

import imgparquet as ip
from imgparquet.errors import OptionError, StorageError


def pids_of_build(url, **options):
    source = ip.from_indexable(range(4), lambda n: {"id": n}).map(lambda row: {**row, "pid": os.getpid()})
    rows = ip.write_dataset(source, url, num_files=4, **options)[:]
    assert rows["id"].tolist() == [0, 1, 2, 3]
    return set(rows["pid"].tolist())


@pytest.mark.slow
def test_a_build_in_a_pools_worker_stays_there(tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(pids_of_build, [tmp_path / "ds"], {"workers": 2}) == {pool.apply(os.getpid)}
        with pytest.raises(OptionError, match=r'multiprocessing\.Pool.*scheduler="threads"'):
            pool.apply(pids_of_build, [tmp_path / "other"], {"scheduler": "processes"})


@pytest.mark.slow
def test_a_build_in_the_only_thread_of_a_cluster_ends_on_threads_or_on_the_cluster(tmp_path):
    def build(uses_cluster):
        scheduler = distributed.get_client() if uses_cluster else None
        source = ip.from_arrays(id=np.arange(4)).map(lambda _: {"in": threading.current_thread().name})
        url = tmp_path / str(uses_cluster)
        return list(ip.write_dataset(source, url, num_files=4, scheduler=scheduler, workers=2)[:]["in"])

    with dask_processes(tmp_path, workers=1) as cluster, distributed.Client(cluster.address) as client:
        for uses_cluster in (False, True, False):
            threads = client.submit(build, uses_cluster, pure=False).result(timeout=120)
            assert [name.startswith("Dask-") for name in threads] == [uses_cluster] * 4
            shutil.rmtree(tmp_path / str(uses_cluster))


@pytest.mark.slow
def test_an_asynchronous_client_is_refused_in_its_loop_and_used_from_a_thread(dask_cluster, tmp_path):
    async def main():
        async with distributed.Client(dask_cluster, asynchronous=True) as client:
            for scheduler in (None, client):
                with pytest.raises(OptionError, match=r"asyncio\.to_thread"):
                    pids_of_build(tmp_path, scheduler=scheduler)
            workers = await client.run(os.getpid)
            assert await asyncio.to_thread(pids_of_build, tmp_path) <= set(workers.values())

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "said"), [("SIGSEGV", "crash with SIGSEGV"), ("SIGKILL", "lack of memory")]
)
def test_dying_workers_are_explained_by_their_signal_and_their_rows(tmp_path, cause, said):
    def die(row):
        if row["id"] == 77:
            faulthandler.disable()
            signal.raise_signal(getattr(signal, cause))
        return row

    source = ip.from_indexable(range(100), lambda n: {"id": np.int64(n)}).map(die)
    with pytest.raises(StorageError, match=rf"task 1 \(rows 50 to 99 .*{said}") as caught:
        ip.write_dataset(source, tmp_path, num_files=2, scheduler="processes", workers=2)
    assert ("memory" in str(caught.value)) == (cause == "SIGKILL")


@pytest.mark.parametrize(("owner", "call"), [(tempfile, "mkstemp"), (Path, "write_bytes")])
def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch, owner, call):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(owner, call, full)
    with pytest.raises(StorageError, match=r"No space left.*set TMPDIR") as caught:
        pids_of_build(tmp_path, scheduler="processes", workers=1)
    assert tempfile.gettempdir() in str(caught.value)
