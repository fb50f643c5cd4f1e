"""Builds on real `dask scheduler` and `dask worker` processes."""

import os
import shutil
import signal
import time
from pathlib import Path

import dask.bag
import distributed
import numpy as np
import pytest
from click.testing import CliRunner
from support import slow_build
from support.faults import assert_no_litter, facts, ids_in, write
from support.services import LOOPBACK, Place, dask_processes, free_port
from support.slow_build import ROWS, held_at_nine_tenths, started, wait_until

import imgparquet as ip
from imgparquet._cli import main
from imgparquet.errors import StorageError, UserFunctionError

# To each process this path is its own working folder, as one path is a different disk on each machine.
OWN_DISK = Path("/proc/self/cwd")


@pytest.fixture
def client(dask_cluster):
    with distributed.Client(dask_cluster) as client:
        yield client


def scheduler_pid(address):
    with distributed.Client(address) as client:
        return client.run_on_scheduler(os.getpid)


def test_the_active_client_builds_the_same_rows_as_one_process_and_shows_progress(
    client, photos, s3_place, local_place, capsys
):
    source = ip.from_images(photos, labels="folder", size=8).map(lambda row: {**row, "pid": os.getpid()})
    rows = write(source, s3_place, scheduler=None, num_files=8, progress=True)[:]
    assert "40/40" in capsys.readouterr().err
    expected = write(source, local_place, scheduler="sync", num_files=8)[:]
    assert set(rows.pop("pid")) <= set(client.run(os.getpid).values())
    assert set(expected.pop("pid")) == {os.getpid()}  # an explicit scheduler wins
    np.testing.assert_equal(rows, expected)


def test_a_configured_scheduler_wins_over_the_active_client_and_may_be_a_client(
    client, dask_cluster, tmp_path
):
    def pids(name):
        source = ip.from_arrays(id=[0, 1]).map(lambda row: {"pid": os.getpid()})
        return set(ip.write_dataset(source, tmp_path / name, num_files=2)[:]["pid"])

    with dask.config.set(scheduler="threads"):
        assert pids("threads") == {os.getpid()}
    with distributed.Client(dask_cluster, set_as_default=False) as other:
        for number, scheduler in enumerate([other, other.get, "distributed"]):
            with dask.config.set(scheduler=scheduler):
                assert pids(str(number)) <= set(client.run(os.getpid).values())
            assert other.status == "running"


def test_the_dashboard_names_each_stage(client, local_place):
    source = ip.from_arrays(id=np.arange(8)).map(lambda row: {**row, "odd": row["id"] % 2})
    with distributed.get_task_stream(client) as tasks:
        ip.describe(ip.write_dataset(source, local_place.url, num_files=2, partition_by="odd"))
        facts("verify", local_place)
    stages = {"load", "write", "regroup", "describe", "verify"}
    assert {dask.utils.key_split(task["key"]) for task in tasks.data} == stages


def test_a_bag_is_computed_and_regrouped_on_the_cluster(client, local_place):
    bag = dask.bag.range(12, npartitions=3).map(lambda number: {"id": number, "odd": number % 2})
    ip.write_dataset(bag, local_place.url, partition_by="odd")
    assert ids_in(local_place) == list(range(12))
    assert facts("info", local_place)["files"] == 2


def test_the_command_line_builds_and_verifies_by_address(dask_cluster, photos, hdfs_place):
    flags = ["--size=8", "--num-files=2", "--progress", "--scheduler", dask_cluster]
    result = CliRunner().invoke(main, ["build", str(photos), hdfs_place.url, *flags], catch_exceptions=False)
    assert ("Wrote 40 rows" in result.stdout, "40/40" in result.stderr) == (True, True), result.output
    assert facts("verify", hdfs_place, "--scheduler", dask_cluster)["ok"]


@pytest.mark.parametrize("unseen", ["source", "masks", "destination"])
def test_a_path_that_workers_cannot_see_is_named_before_any_task(
    client, photos, tmp_path, monkeypatch, unseen
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, tmp_path / "masks")
    names = {"source": "photos", "masks": "masks", "destination": "ds"}
    paths = {role: (OWN_DISK if role == unseen else tmp_path) / name for role, name in names.items()}
    source = ip.from_images(paths["source"], masks=paths["masks"], size=8)
    with (
        distributed.get_task_stream(client) as tasks,
        pytest.raises(StorageError, match=f"worker tcp://.* cannot see '{paths[unseen]}.*machines share"),
    ):
        ip.write_dataset(source, paths["destination"])
    assert tasks.data == []
    assert not (tmp_path / "ds").exists()


def test_a_failing_function_is_named_and_stops_the_other_tasks(client, tmp_path):
    def fail_or_go_on_for_ever(row):
        running = Path(tmp_path, "running")
        if row["id"] == 0:
            wait_until(running.exists)
            raise ValueError("no good")
        running.touch()
        while True:
            time.sleep(0.01)
            yield row

    source = ip.from_arrays(id=np.arange(2)).flat_map(fail_or_go_on_for_ever)
    with pytest.raises(UserFunctionError, match="no good") as caught:
        ip.write_dataset(source, tmp_path / "ds", num_files=2)
    assert isinstance(caught.value.__cause__, ValueError)
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_after_the_client_is_stopped_a_resume_redoes_at_most_the_running_task(dask_cluster, tmp_path, stop):
    with held_at_nine_tenths(tmp_path, dask_cluster) as (process, _):
        process.send_signal(stop)
        assert process.wait(120) == -stop
    assert ("resume=True" in (tmp_path / "stderr").read_text()) == (stop == signal.SIGINT)
    assert slow_build.build(tmp_path, resume=True, scheduler="sync")[:]["id"].tolist() == ROWS
    assert [row for row, _ in started(tmp_path)] in (ROWS, [*ROWS, 9])


@pytest.mark.slow
def test_a_build_outlives_a_killed_worker_and_says_when_the_scheduler_is_gone(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    with dask_processes(tmp_path, workers=3) as cluster:
        with held_at_nine_tenths(first, cluster.address) as (process, worker):
            assert worker in cluster.worker_pids
            os.kill(worker, signal.SIGKILL)
            (first / "hold").unlink()
            assert process.wait(120) == 0, (first / "stderr").read_text()
        assert ip.open_dataset(first / "ds")[:]["id"].tolist() == ROWS
        assert_no_litter(Place(str(first / "ds")))

        with held_at_nine_tenths(second, cluster.address) as (process, _):
            os.kill(scheduler_pid(cluster.address), signal.SIGKILL)
            assert process.wait(120) == 1
    said = (second / "stderr").read_text()
    assert ("connection to the cluster was lost" in said, "resume=True" in said) == (True, True), said
    assert slow_build.build(second, resume=True, scheduler="sync")[:]["id"].tolist() == ROWS


def test_a_cluster_with_no_workers_yet_is_waited_for(local_place):
    private = {"host": LOOPBACK, "protocol": "tcp", "dashboard_address": f"{LOOPBACK}:0"}
    with distributed.LocalCluster(n_workers=0, processes=False, **private) as cluster:
        cluster.adapt(maximum=1, interval="100ms", wait_count=1000)
        with pytest.warns(ip.errors.ImgParquetWarning, match="no workers yet"):
            write([0, 1], local_place, scheduler=cluster)
    assert ids_in(local_place) == [0, 1]


def test_an_address_where_no_scheduler_answers_is_named(local_place, monkeypatch):
    monkeypatch.setattr("imgparquet._dask.cluster._CONNECT_SECONDS", 0.2)
    address = f"tcp://{LOOPBACK}:{free_port()}"
    with pytest.raises(StorageError, match=f"No Dask scheduler answers at '{address}'"):
        write([0], local_place, scheduler=address)


def test_workers_of_another_release_are_refused(client, local_place, monkeypatch):
    monkeypatch.setattr(ip, "__version__", "0.0.0")
    with pytest.raises(StorageError, match=r"this program has 0\.0\.0"):
        write([0], local_place, scheduler=client)
