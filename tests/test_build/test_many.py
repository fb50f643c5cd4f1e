"""Builds of many tasks, files and rejections, with the limits lowered to a few."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pytest
from dask.callbacks import Callback
from support import faults

import imgparquet as ip


@pytest.fixture
def stages(monkeypatch):
    """Lower the limits, and give the stage and the number of the tasks that Dask gets at each go."""
    for name, value in {
        "_dask.tasks._TASKS_AT_ONCE": 4,
        "_dask.tasks._TASKS_PER_WORKER": 0,
        "_build.stages._PLACED_BY_THE_CLIENT": 1,
        "_build.stages.HELD_BY_THE_CLIENT": 5,
        "_build.task.HELD_BY_A_RECEIPT": 3,
        "_build.runs._BLOCK_ROWS": 2,
        "_build.runs._LEAST_ROWS": 4,
        "_format.operations._MOVES_PER_TASK": 2,
        "_format.snapshot_writer._OVERSIZED_BYTES": 1,
        "_format.segments._TAIL_BYTES": 4,
        "_format.segments._MOST_ENTRIES": 2,
    }.items():
        monkeypatch.setattr(f"imgparquet.{name}", value)
    seen = []

    def note(graph):
        names = [key[0].partition("-")[0] for key in graph if isinstance(key, tuple)]
        seen.append((names[0], len(names)))

    with Callback(start=note):
        yield seen


def is_rejected(number):
    return number % 10 < (2 if number < 30 else 6)


def with_rejections(count):
    table = ip.from_arrays(id=np.arange(count))
    kept = [number for number in range(count) if not is_rejected(number)]
    return table.join(pa.table({"id": kept, "x": kept}), on="id"), kept


@pytest.mark.parametrize("scheduler", ["sync", "threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_dask_gets_a_bounded_number_of_tasks_and_they_place_the_files(stages, tmp_path, scheduler):
    ds = ip.write_dataset(faults.numbered(range(50)), tmp_path, num_files=10, scheduler=scheduler, workers=2)
    assert ds[:]["id"].tolist() == list(range(50))
    assert [count for stage, count in stages if stage == "write"] == [4, 4, 2]
    assert [count for stage, count in stages if stage in ("place", "manifest")] == [4, 1, 4, 1]
    assert not ip.verify(ds)["problems"]


@pytest.mark.slow
def test_a_cluster_gets_a_bounded_number_of_tasks(stages, tmp_path):
    distributed = pytest.importorskip("distributed")
    held = []

    class Counter(distributed.SchedulerPlugin):
        def update_graph(self, scheduler, **_):
            held.append(
                sum("write" in str(key) and task.state != "memory" for key, task in scheduler.tasks.items())
            )

    with distributed.Client(
        processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as client:
        client.cluster.scheduler.add_plugin(Counter())
        ds = ip.write_dataset(faults.numbered(range(50)), tmp_path, num_files=25, scheduler=client)
    assert ds[:]["id"].tolist() == list(range(50))
    assert 4 <= max(held) <= 8


def test_rejections_wait_on_storage_and_are_listed_in_order(stages, tmp_path):
    source, kept = with_rejections(80)
    with pytest.warns(ip.errors.ImgParquetWarning, match=r"Rejected 36 inputs.*\n  row 0: "):
        ds = ip.write_dataset(source, tmp_path, num_files=8, scheduler="sync")
    assert ds[:]["id"].tolist() == kept
    assert [each["path"] for each in ds.rejected()] == sorted(f"row {n}" for n in range(80) if is_rejected(n))
    assert "merge" in dict(stages)


@pytest.mark.filterwarnings("ignore:Rejected")
def test_a_resume_writes_again_a_slice_whose_rejections_were_lost(stages, tmp_path):
    def build():
        return ip.write_dataset(with_rejections(80)[0], tmp_path, num_files=2, scheduler="sync", resume=True)

    faults.kill(build, faults.is_receipt, 1)
    receipt = json.loads(next(tmp_path.rglob("receipt-write-0.json")).read_text())
    (tmp_path / receipt["rejections"]["runs"][0]["name"]).write_bytes(b"lost")
    assert len(build().rejected()) == 36


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kill", "lost reply"])
def test_a_fault_in_any_write_of_the_last_stages_loses_nothing(stages, tmp_path, kind):
    source, kept = with_rejections(40)

    def is_late(operation, paths):
        return operation in faults.WRITES and any(
            word in paths for word in (".run", ".jsonl", "part-", "manifest")
        )

    for number in range(1000):
        url, fault = tmp_path / str(number), faults.Fault(kind, number, is_late)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ip.errors.ImgParquetWarning)
            try:
                with faults.intercepted(fault):
                    ip.write_dataset(source, url, num_files=3, scheduler="sync")
            except faults.Killed:
                pass
            ds = ip.write_dataset(source, url, num_files=3, scheduler="sync", resume=True)
        assert ds[:]["id"].tolist() == kept, fault.struck
        assert len(ds.rejected()) == 40 - len(kept), fault.struck
        assert len(list(url.glob("*.parquet"))) == 3, fault.struck
        assert not ip.verify(ds)["problems"], fault.struck
        if not fault.struck:
            break
    assert number > 10
