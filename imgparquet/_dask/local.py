"""Running tasks without a cluster: in turn, on threads, on a process per core, or on the user's executor."""

import gc
import os
import pickle
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from imgparquet._dask.tasks import (
    Box,
    OnResult,
    Shared,
    Task,
    attempt,
    calls_for,
    in_rounds,
    pickled,
    workers_died,
)
from imgparquet._fs.retry import temporary_file_error

_FRUITLESS_POOLS = 3
_WORKER_ENVIRONMENT = {
    # Each process has one core, and starting a maths library's threads only slows its start.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # glibc would hand each image's memory back to the system, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
}


def run_with(
    scheduler: Any, task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult, **options: Any
) -> None:
    """Run on an executor or one of Dask's `get` functions."""
    held = _InMemory(shared)
    try:
        for some in in_rounds(pending, os.cpu_count() or 1):
            _compute(calls_for(task, held, some), deliver, scheduler, **options)
    finally:
        held.stopped = True


def run_in_turn(task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult) -> None:
    from dask.local import get_sync

    run_with(get_sync, task, shared, pending, deliver)


def run_on_threads(task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult, workers: int) -> None:
    from dask.threaded import get

    with ThreadPoolExecutor(workers) as pool:
        run_with(get, task, shared, pending, deliver, pool=pool)


class Processes:
    """Workers. They start at once and import what `task` needs, while this process gets ready."""

    def __init__(self, workers: int, task: Task) -> None:
        from multiprocessing import Pipe

        self._workers, self._module, self._runs = workers, task.__module__, 0
        with _writing_spool():
            descriptor, self._spool = tempfile.mkstemp(prefix="imgparquet-")
        os.close(descriptor)
        # Nothing is ever sent. The system closes our end when this process dies, which tells the workers.
        self._lifeline, self._held_end = Pipe(duplex=False)
        self._pool = self._start()

    def run(self, task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult) -> None:
        """`deliver` takes each finished task out of `pending`, so after a worker's death only the rest run.

        After a failure the workers are closed. Otherwise they wait for another run.
        """
        self._runs += 1
        try:
            with _writing_spool():
                Path(self._spool).write_bytes(pickled(shared))
            fruitless = 0
            while before := len(pending):
                first = next(iter(pending))
                try:
                    # A task that runs alone has all the memory, and is the one to blame if its worker dies.
                    for some in in_rounds({first: pending[first]} if fruitless else pending, self._workers):
                        self._run_once(task, some, deliver)
                    fruitless = 0
                except BrokenExecutor as error:
                    fruitless = fruitless + 1 if len(pending) == before else 0
                    if fruitless == _FRUITLESS_POOLS:
                        signals = re.findall(r"SIG[A-Z]+", str(error))  # loky tells them in no other way
                        raise workers_died(task, first, pending[first], signals) from error
                    self._pool.shutdown(kill_workers=True)
                    self._pool = self._start()
        except BaseException:
            self.close(kill=True)
            raise

    def close(self, *, kill: bool) -> None:
        try:
            self._pool.shutdown(kill_workers=kill)
        finally:
            Path(self._spool).unlink(missing_ok=True)
            self._lifeline.close()
            self._held_end.close()

    def _run_once(self, task: Task, pending: dict[int, Any], deliver: OnResult) -> None:
        import dask.multiprocessing
        import dask.threaded

        pool, spooled = self._pool, _Spooled(self._spool, self._runs)
        if any(map(dask.is_dask_collection, pending.values())):
            _compute(calls_for(task, spooled, pending), deliver, dask.multiprocessing.get, pool=pool)
            return

        # With no graph to compute, workers need not import Dask, which would be a third of their start.
        def attempt_in_worker(*arguments: Any) -> Box:
            return pool.submit(attempt, *arguments).result()

        calls, waiters = (
            calls_for(task, spooled, pending, attempt_in_worker),
            ThreadPoolExecutor(self._workers),
        )
        try:
            _compute(calls, deliver, dask.threaded.get, pool=waiters)
        finally:
            waiters.shutdown(wait=False)  # after a failure, they end when their workers are killed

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


class _InMemory(Shared):
    """Threads use the value itself. A user's pool of processes gets it with each task, pickled once."""

    stopped = False

    def is_stopped(self) -> bool:
        return self.stopped

    @cached_property
    def _bytes(self) -> bytes:
        return pickled(Shared(self.value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


class _Spooled(Shared):
    """The value is in a private temporary file, which each local worker loads once."""

    def __init__(self, path: str, run: int) -> None:
        self._path, self._run = path, run

    @cached_property
    def value(self) -> Any:
        return _load_spooled(self._path, self._run)


@contextmanager
def _writing_spool() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise temporary_file_error(error) from error


@lru_cache(maxsize=1)
def _load_spooled(path: str, _run: int) -> Any:
    with open(path, "rb") as file:
        return pickle.load(file)


def _compute(calls: dict[int, Any], deliver: OnResult, scheduler: Callable[..., Any], **options: Any) -> None:
    """Dask imports `distributed` when it is given a scheduler's name, so this takes the scheduler itself."""
    import dask
    from dask.callbacks import local_callbacks

    undelivered = {call.key: index for index, call in calls.items()}

    def hand_over(key: Any, result: Box, *_: Any) -> None:
        if key in undelivered:
            value, result.value = result.value, None  # Dask keeps every result to the end
            deliver(undelivered.pop(key), value)

    # Registering ours as users do theirs would show it to computations on other threads, and could lose it.
    with local_callbacks() as users:
        callbacks = [*users, (None, None, None, hand_over, None)]
        results = dask.compute(
            *calls.values(), scheduler=scheduler, callbacks=callbacks, chunksize=1, **options
        )
    for call, result in zip(calls.values(), results, strict=True):
        hand_over(call.key, result)  # a user's `get` may ignore callbacks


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
    import_module(task_module)
    gc.freeze()
    gc.enable()
