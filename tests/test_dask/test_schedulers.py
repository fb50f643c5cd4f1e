"""Dask's settings, callbacks and profilers act on a build as they do on any other computation."""

import io
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import loky
import numpy as np
import pytest
from dask.diagnostics import CacheProfiler, Profiler, ProgressBar, ResourceProfiler
from dask.utils import key_split
from support.faults import facts
from support.slow_build import wait_until

import imgparquet as ip
from imgparquet._dask.runner import Runner
from imgparquet.errors import OptionError, UserFunctionError


def whereabouts(url, **options):
    """Build four slices, and return the (process, thread's name, whether it has Dask) that made each."""

    def note(row):
        here = f"{os.getpid()} {threading.current_thread().name} {'dask' in sys.modules}"
        return {**row, "where": here}

    rows = ip.write_dataset(
        ip.from_indexable(range(4), lambda n: {"id": n}).map(note), url, num_files=4, **options
    )[:]
    assert rows["id"].tolist() == [0, 1, 2, 3]
    return {tuple(text.split()) for text in rows["where"]}


HERE = (str(os.getpid()), "MainThread", "True")


@pytest.mark.parametrize(
    "settings",
    [{"scheduler": "synchronous"}, {"scheduler": "Sync"}, {"scheduler": dask.get}, {"num_workers": 1}],
    ids=["synchronous", "Sync", "get", "one worker"],
)
def test_settings_keep_a_build_in_this_thread(tmp_path, settings):
    with dask.config.set(settings):
        assert whereabouts(tmp_path) == {HERE}


def test_the_configured_number_of_threads_is_used_and_arguments_win(tmp_path):
    with dask.config.set(scheduler="threads", num_workers=1):
        [(process, thread, _)] = whereabouts(tmp_path / "configured")
        assert (process, thread == "MainThread") == (HERE[0], False)
        assert whereabouts(tmp_path / "sync", scheduler="sync") == {HERE}
        both_running = threading.Barrier(2, timeout=60)
        source = ip.from_arrays(id=[0, 1]).map(lambda row: {"turn": both_running.wait()})
        assert len(ip.write_dataset(source, tmp_path / "two", num_files=2, workers=2)) == 2


def test_configured_processes_are_used_and_import_no_dask(tmp_path):
    with dask.config.set(scheduler="processes", num_workers=1):
        [(process, _, has_dask)] = whereabouts(tmp_path)
    assert (process == HERE[0], has_dask) == (False, "False")


def test_a_users_executors_are_used_and_left_open(tmp_path):
    with ThreadPoolExecutor(1, "mine") as threads, dask.config.set(scheduler=threads):
        assert whereabouts(tmp_path / "threads") == {(HERE[0], "mine_0", "True")}
        assert threads.submit(int).result() == 0
    with loky.ProcessPoolExecutor(1) as processes:
        [(process, _, _)] = whereabouts(tmp_path / "processes", scheduler=processes)
        assert int(process) == processes.submit(os.getpid).result()


def test_a_get_function_that_ignores_callbacks_loses_no_row(tmp_path):
    asked = []

    def get(graph, keys, **_):
        asked.append(len(keys))
        return dask.get(graph, keys)

    with dask.config.set(scheduler=get):
        assert whereabouts(tmp_path) == {HERE}
    assert asked == [4]


def test_a_failure_stops_the_other_task_on_a_users_threads(tmp_path):
    running = threading.Event()

    def fail_or_go_on_for_ever(row):
        if row["id"] == 0:
            wait_until(running.is_set)
            raise ValueError("no good")
        running.set()
        while True:
            time.sleep(0.001)
            yield row

    source = ip.from_arrays(id=np.arange(2)).flat_map(fail_or_go_on_for_ever)
    with ThreadPoolExecutor(2) as threads, pytest.raises(UserFunctionError, match="no good"):
        ip.write_dataset(source, tmp_path, num_files=2, scheduler=threads)


@pytest.mark.parametrize(
    ("settings", "url", "said"),
    [
        ({"scheduler": "fastest"}, "ds", "dask.config's scheduler must be .* not 'fastest'"),
        ({"scheduler": "distributed"}, "ds", "no distributed.Client is active"),
        ({"num_workers": "many"}, "ds", "dask.config's num_workers"),
        ({"scheduler": "processes"}, "memory://unshared", 'Only this process can open .*scheduler="threads"'),
    ],
)
def test_a_setting_that_cannot_work_is_named(tmp_path, monkeypatch, settings, url, said):
    monkeypatch.chdir(tmp_path)
    with dask.config.set(settings), pytest.raises(OptionError, match=said):
        whereabouts(url)


@pytest.mark.parametrize("scheduler", ["sync", "threads", "processes"])
def test_the_progress_bar_and_profilers_see_each_task(tmp_path, scheduler):
    bar = io.StringIO()
    with (
        ProgressBar(out=bar),
        Profiler() as tasks,
        CacheProfiler() as cache,
        ResourceProfiler(0.01) as resources,
    ):
        source = ip.from_arrays(id=np.arange(4)).map(lambda row: time.sleep(0.1) or row)
        ip.write_dataset(source, tmp_path, num_files=4, scheduler=scheduler, workers=2)
    assert "100% Completed" in bar.getvalue()
    assert [key_split(task.key) for task in [*tasks.results, *cache.results]] == ["write"] * 8
    assert resources.results


def test_each_stage_has_its_name(local_place):
    source = ip.from_arrays(id=np.arange(8)).map(lambda row: {**row, "odd": row["id"] % 2})
    with Profiler() as tasks:
        ip.describe(ip.write_dataset(source, local_place.url, num_files=2, partition_by="odd", workers=1))
        facts("verify", local_place)
    assert {key_split(task.key) for task in tasks.results} == {"write", "regroup", "describe", "verify"}


def test_dask_starts_tasks_in_order_and_each_result_is_freed_once_it_is_delivered():
    """These rest on how Dask breaks ties between keys, and on the shape of its callbacks."""
    delivered = {}

    def make_array(_shared, _index, _part):
        return np.array([sum(result() is not None for result in delivered.values())])

    def take(index, alive):
        assert alive.tolist() == [0]
        delivered[index] = weakref.ref(alive)

    started = []
    with Runner("sync") as runner:
        runner.run(make_array, None, dict.fromkeys(range(120)), take)
        runner.run(
            lambda *_: len(started), None, dict.fromkeys(range(3)), lambda _, seen: started.append(seen)
        )
    assert list(delivered) == list(range(120))
    assert started == [0, 1, 2]
