"""Choosing where tasks run: in this process, on all local cores, or on a cluster."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from imgparquet._check import whole_number
from imgparquet._dask.cluster import check_workers_see, find_client, run_on_cluster
from imgparquet._dask.local import Processes, run_in_turn, run_on_threads
from imgparquet._dask.tasks import Failure, OnResult, Task
from imgparquet._fs.folder import Folder

_WORTH_WORKERS_SECONDS = 0.05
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
    """An explicit scheduler wins, then an active `distributed.Client`, then all local cores."""

    def __init__(self, scheduler: Any = None, workers: int | None = None) -> None:
        self._workers = None if workers is None else whole_number("workers", workers, 1)
        self._mode = _MODES.get(scheduler) if isinstance(scheduler, str) else None
        self._client = None if self._mode else find_client(scheduler)
        self._owns_client = scheduler is not None and self._client is not scheduler
        self._waiting: Processes | None = None

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss_waiting()
        if self._client is not None and self._owns_client:
            self._client.close()

    @contextmanager
    def preparing(self, task: Task) -> Iterator[None]:
        """If the block takes a while, the job is a large one, so start its local workers meanwhile."""

        def start() -> None:
            is_local = self._client is None and self._mode in (None, "processes")
            if is_local and not self._waiting and (workers := self._local_workers()) > 1:
                with suppress(Exception):  # `run` tries again, and raises to the caller
                    self._waiting = Processes(workers, task)

        timer = threading.Timer(_WORTH_WORKERS_SECONDS, start)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def check_visible(self, places: Sequence[Folder]) -> None:
        """Fail now if a cluster's workers cannot see one of these files or folders."""
        if self._client is not None:
            check_workers_see(self._client, places)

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

        `shared` is sent once per worker. A part is a plain value, or a Delayed that makes one.
        """
        pending = dict(parts)

        def deliver(index: int, outcome: Any) -> None:
            if isinstance(outcome, Failure):
                raise outcome.error from outcome.cause
            del pending[index]
            on_result(index, outcome)

        if self._client is not None:
            run_on_cluster(self._client, task, shared, pending, deliver)
            return
        workers = min(self._local_workers(), len(pending))
        mode = self._mode or ("sync" if workers <= 1 else "threads" if prefer_threads else "processes")
        if mode == "processes" and pending:
            processes, self._waiting = self._waiting or Processes(workers, task), None
            processes.run(task, shared, pending, deliver)
            return
        self._dismiss_waiting()
        if mode == "threads" and pending:
            run_on_threads(task, shared, pending, deliver, workers)
        else:
            run_in_turn(task, shared, pending, deliver)

    def _local_workers(self) -> int:
        import loky

        return self._workers or loky.cpu_count()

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
