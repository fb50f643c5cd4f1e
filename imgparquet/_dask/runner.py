"""Choosing where tasks run: in this process, on all local cores, or on a cluster."""

import multiprocessing
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import Any

import dask.config
import loky
from tqdm import tqdm

from imgparquet._check import whole_number
from imgparquet._dask.cluster import (
    active_client,
    check_workers_see,
    connect,
    is_client,
    is_in_cluster_task,
    leaving_the_thread_free,
    run_on_cluster,
)
from imgparquet._dask.local import Processes, run_in_turn, run_on_threads, run_with
from imgparquet._dask.tasks import OnResult, Raised, Task
from imgparquet._fs.folder import Folder
from imgparquet.errors import OptionError

_WORTH_WORKERS_SECONDS = 0.05
_SPARE_THREADS = 2
_MODES = {
    "sync": "sync",
    "synchronous": "sync",
    "single-threaded": "sync",
    "threads": "threads",
    "threading": "threads",
    "processes": "processes",
    "multiprocessing": "processes",
}


class Runner:
    """Takes `scheduler` and `workers` as given, else from `dask.config`, else uses the active Client.

    With none of those, a run of one task or for one worker stays in this process, a run that prefers threads
    gets them, and any other gets a process per core. Inside another pool's worker, threads stand in for both
    the Client and the processes.
    """

    def __init__(self, scheduler: Any = None, workers: int | None = None) -> None:
        self._workers = None if workers is None else whole_number("workers", workers, 1)
        self._mode: str | None = None
        self._client: Any = None
        self._owns_client = False
        self._users_scheduler: Any = None  # an executor or a `get` function
        self._waiting: Processes | None = None
        self._keeps_workers = False
        if scheduler is not None:
            self._choose(scheduler, "scheduler")
        # A Client sets this name, and can leave it behind when it closes.
        elif (configured := dask.config.get("scheduler", None)) and configured != "dask.distributed":
            self._choose(configured, "dask.config's scheduler")
        elif not is_in_cluster_task():
            self._client = active_client()
        if self._client is not None and self._client.asynchronous:
            raise OptionError(
                "The distributed.Client is asynchronous, and this call would block its event loop. "
                'Make the call on a thread, with `await asyncio.to_thread(...)`, or pass scheduler="threads".'
            )
        is_daemon = multiprocessing.current_process().daemon
        self._is_nested = is_daemon or is_in_cluster_task()
        if is_daemon and self._mode == "processes":
            raise OptionError(
                "This process is a worker of a multiprocessing.Pool or a cluster, which may not start others. "
                'Leave scheduler out, or pass scheduler="threads".'
            )

    def _choose(self, scheduler: Any, option: str) -> None:
        name = scheduler.lower() if isinstance(scheduler, str) else ""
        owner = getattr(scheduler, "__self__", scheduler)  # `client.get` stands for its client
        if name in _MODES:
            self._mode = _MODES[name]
        elif name in ("distributed", "dask.distributed"):
            self._client = active_client()
            if self._client is None:
                raise OptionError(
                    f"{option} is {scheduler!r}, but no distributed.Client is active. Start one."
                )
        elif is_client(owner):
            self._client = owner
        elif ":" in name or hasattr(scheduler, "scheduler_address"):
            self._client, self._owns_client = connect(scheduler), True
        elif isinstance(scheduler, Executor) or (callable(scheduler) and not isinstance(scheduler, type)):
            self._users_scheduler = scheduler
        else:
            raise OptionError(
                f"{option} must be 'processes', 'threads', 'sync', a distributed.Client, an executor, "
                f"or an address such as 'tcp://127.0.0.1:8786', not {scheduler!r}."
            )

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss_waiting()
        if self._owns_client:
            self._client.close()

    @contextmanager
    def preparing(self, task: Task) -> Iterator[None]:
        """If the block takes a while, the job is a large one, so start its local workers meanwhile."""

        def start() -> None:
            is_local = self._client is None and self._users_scheduler is None
            mode = self._mode or ("threads" if self._is_nested else "processes")
            needs_processes = is_local and mode == "processes" and not self._waiting
            if needs_processes and (workers := self._local_workers()) > 1:
                with suppress(Exception):  # `run` tries again, and raises to the caller
                    self._waiting = Processes(workers, task)

        timer = threading.Timer(_WORTH_WORKERS_SECONDS, start)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    @contextmanager
    def keeping_workers(self) -> Iterator[None]:
        """Let the block's runs, and the one that follows it, share their local processes."""
        self._keeps_workers = True
        try:
            yield
        finally:
            self._keeps_workers = False

    def map(
        self, task: Task, shared: Any, parts: Iterable[Any], *, prefer_threads: bool = False
    ) -> list[Any]:
        """Like `run`, for small results, which are returned in the order of the parts."""
        results: dict[int, Any] = {}
        self.run(task, shared, dict(enumerate(parts)), results.__setitem__, prefer_threads=prefer_threads)
        return [results[index] for index in range(len(results))]

    def width(self) -> int:
        """Return about how many tasks run at once."""
        return max(1, sum(self._client.nthreads().values())) if self._client else self._local_workers()

    def check_visible(self, places: Sequence[Folder]) -> None:
        """Fail now if the chosen workers cannot see one of these files or folders."""
        if self._client is not None:
            check_workers_see(self._client, places)
        elif self._mode == "processes":
            for place in filter(is_process_local, places):
                raise OptionError(
                    f'Only this process can open {place.url_of()!r}, so pass scheduler="threads" for it.'
                )

    def run(
        self,
        task: Task,
        shared: Any,
        parts: Mapping[int, Any],
        on_result: OnResult,
        *,
        prefer_threads: bool = False,
    ) -> None:
        """Run one task per part, and stop at the first failure, which is raised here.

        `shared` is sent once per worker. A part is a plain value, or a Delayed that makes one. The first word
        of the task's name is its stage on a dashboard. Prefer threads for work that releases the GIL, is too little
        to pay for starting processes, or uses storage that `is_process_local`.
        """
        pending = dict(parts)

        def deliver(index: int, outcome: Any) -> None:
            if isinstance(outcome, Raised):
                raise outcome.error from outcome.cause
            del pending[index]
            on_result(index, outcome)

        if self._client is not None:
            with leaving_the_thread_free():
                run_on_cluster(self._client, task, shared, pending, deliver)
            return
        if self._users_scheduler is not None:
            options = (
                {"num_workers": self._workers} if self._workers and callable(self._users_scheduler) else {}
            )
            run_with(self._users_scheduler, task, shared, pending, deliver, **options)
            return
        workers = self._local_workers() if self._keeps_workers else min(self._local_workers(), len(pending))
        takes_threads = prefer_threads or self._is_nested
        mode = self._mode or ("sync" if workers <= 1 else "threads" if takes_threads else "processes")
        if mode == "processes" and pending:
            processes, self._waiting = self._waiting or Processes(workers, task), None
            processes.run(task, shared, pending, deliver)
            if self._keeps_workers:
                self._waiting = processes
            else:
                processes.close(kill=False)
            return
        self._dismiss_waiting()
        if mode == "threads" and pending:
            # Work that prefers threads waits for storage, so it takes more of them to fill the cores.
            spare = prefer_threads and not (self._workers or dask.config.get("num_workers", None))
            run_on_threads(task, shared, pending, deliver, workers + _SPARE_THREADS * spare)
        else:
            run_in_turn(task, shared, pending, deliver)

    def _local_workers(self) -> int:
        if self._workers:
            return self._workers
        configured = dask.config.get("num_workers", None)
        return whole_number("dask.config's num_workers", configured, 1) if configured else loky.cpu_count()

    def _dismiss_waiting(self) -> None:
        if self._waiting:
            self._waiting.close(kill=True)
            self._waiting = None


def progress_bar(progress: bool | None, title: str, unit: str, *, total: int | None) -> tqdm:
    """With `progress=None`, the bar shows in a terminal or a notebook only."""
    if progress is None and "ipykernel" in sys.modules:
        progress = True
    disable = None if progress is None else not progress
    return tqdm(desc=title, unit=f" {unit}", total=total, disable=disable, smoothing=0, dynamic_ncols=True)


def is_process_local(folder: Folder) -> bool:
    """Whether only this process can open the folder: it is in memory, or its driver was registered here."""
    if folder.local_path():
        return False
    from fsspec.registry import known_implementations

    return folder.protocol == "memory" or folder.protocol not in known_implementations
