"""Running tasks on this machine: in turn, on threads, or on a process per core."""

import gc
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from imgparquet._dask.tasks import Box, OnResult, Task, calls_for, pickled, stop_when, workers_died

_FRUITLESS_POOLS = 3
_WORKER_ENVIRONMENT = {
    # Each process has one core, and starting a maths library's threads only slows its start.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # glibc would hand each image's memory back to the system, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
}


def run_in_turn(task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult) -> None:
    from dask.local import get_sync

    _compute(calls_for(task, Box(shared), pending), deliver, get_sync)


def run_on_threads(task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult, workers: int) -> None:
    from dask.threaded import get

    stop = threading.Event()
    pool = ThreadPoolExecutor(workers, initializer=stop_when, initargs=(stop.is_set,))
    try:
        _compute(calls_for(task, Box(shared), pending), deliver, get, pool=pool)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


class Processes:
    """Workers for one `run`. They start at once and import what `task` needs, while this process gets ready."""

    def __init__(self, workers: int, task: Task) -> None:
        self._workers, self._module = workers, task.__module__
        descriptor, self._spool = tempfile.mkstemp(prefix="imgparquet-")
        os.close(descriptor)
        # Nothing is ever sent. The system closes our end when this process dies, which tells the workers.
        self._lifeline, self._held_end = Pipe(duplex=False)
        self._pool = self._start()

    def run(self, task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult) -> None:
        """`deliver` takes each finished task out of `pending`, so after a worker's death only the rest run."""
        try:
            Path(self._spool).write_bytes(pickled(shared))
            from dask.multiprocessing import get

            fruitless = 0
            while before := len(pending):
                try:
                    calls = calls_for(task, _Spooled(self._spool), pending)
                    _compute(calls, deliver, get, pool=self._pool, chunksize=1)
                except BrokenExecutor as error:
                    fruitless = fruitless + 1 if len(pending) == before else 0
                    if fruitless == _FRUITLESS_POOLS:
                        raise workers_died() from error
                    self._pool.shutdown(kill_workers=True)
                    self._pool = self._start()
        finally:
            self.close(kill=bool(pending))

    def close(self, *, kill: bool) -> None:
        try:
            self._pool.shutdown(kill_workers=kill)
        finally:
            Path(self._spool).unlink(missing_ok=True)
            self._lifeline.close()
            self._held_end.close()

    def _start(self) -> Any:
        # loky, unlike multiprocessing, does not run the main script again, so scripts need no guard.
        import loky

        pool = loky.ProcessPoolExecutor(
            self._workers,
            initializer=_start_worker,
            initargs=(self._lifeline, self._spool, self._module),
            env={name: os.environ.get(name, value) for name, value in _WORKER_ENVIRONMENT.items()},
        )
        pool.submit(int)  # the first task starts the workers
        return pool


class _Spooled(NamedTuple):
    """A value in a private temporary file, which each local worker loads once."""

    path: str

    @property
    def value(self) -> Any:
        return _load_spooled(self.path)


@lru_cache(maxsize=1)
def _load_spooled(path: str) -> Any:
    with open(path, "rb") as file:
        return pickle.load(file)


def _compute(calls: dict[int, Any], deliver: OnResult, scheduler: Callable[..., Any], **options: Any) -> None:
    """Dask imports `distributed` when it is given a scheduler's name, so this takes the function."""
    import dask

    index_of = {call.key: index for index, call in calls.items()}

    def after_task(key: Any, result: Any, _graph: Any, state: dict[str, Any], _worker: Any) -> None:
        if key in index_of:
            state["cache"][key] = None  # results are handed over one by one, and not kept
            deliver(index_of[key], result)

    callbacks = [(None, None, None, after_task, None)]
    dask.compute(*calls.values(), scheduler=scheduler, callbacks=callbacks, **options)


def _start_worker(lifeline: Any, spool: str, task_module: str) -> None:
    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        with suppress(OSError):
            os.unlink(spool)  # it holds storage_options, and a killed parent cannot delete it
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # Modules hold no garbage, and searching them for it slows the start, the tasks and the exit.
    gc.disable()
    import_module("dask.multiprocessing")
    import_module(task_module)
    gc.freeze()
    gc.enable()
