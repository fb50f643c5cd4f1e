"""Running tasks on a `distributed` cluster."""

import pickle
import sys
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from imgparquet._dask.tasks import OnResult, Shared, Task, calls_for, in_rounds, pickled, workers_died
from imgparquet._fs.folder import Folder
from imgparquet.errors import ImgParquetError, ImgParquetWarning, StorageError

_CONNECT_SECONDS = 10


def active_client() -> Any:
    """Return the default `distributed.Client`, or None. There is none unless the program imported that."""
    with suppress(ValueError):
        return sys.modules["distributed"].default_client() if "distributed" in sys.modules else None
    return None


def is_in_cluster_task() -> bool:
    with suppress(ValueError):
        return "distributed" in sys.modules and sys.modules["distributed"].get_worker() is not None
    return False


@contextmanager
def leaving_the_thread_free() -> Iterator[None]:
    """In a cluster's task, let its worker run others meanwhile, since the block may be waiting for those."""
    if not is_in_cluster_task():
        yield
        return
    with sys.modules["distributed"].worker_client():
        yield


def is_client(value: Any) -> bool:
    return "distributed" in sys.modules and isinstance(value, sys.modules["distributed"].Client)


def connect(scheduler: Any) -> Any:
    """Return a new Client for an address or a cluster object."""
    import distributed

    try:
        return distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"No Dask scheduler answers at {scheduler!r} ({error}). Check the address."
        ) from None


def check_workers_see(client: Any, places: Sequence[Folder]) -> None:
    import distributed

    # Sent as bytes, so that a worker without the package fails in the call, where we hear of it.
    request = pickled((_find_unseen, places, _release()))

    def look() -> str | None:
        check, *arguments = pickle.loads(request)
        return check(*arguments)

    async def look_on_a_thread() -> str | None:
        import asyncio

        return await asyncio.to_thread(look)  # a worker whose event loop is held up is taken for dead

    if client.status != "running":
        raise _cluster_lost()
    try:
        problems = client.run(look_on_a_thread)
        if not problems:
            message = "The cluster has no workers yet. Waiting for one."
            warnings.warn(message, ImgParquetWarning, stacklevel=2)
            # A task, because an adaptive cluster starts workers only when it has some.
            problems = {"that came first": client.submit(look, pure=False).result()}
    except (OSError, distributed.CancelledError) as error:
        raise _cluster_lost() from error
    except (ImportError, AttributeError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise StorageError(
            f"The cluster's workers cannot run imgparquet ({type(error).__name__}: {error}). "
            "Install the same release on each of them."
        ) from error
    for worker, problem in problems.items():
        if problem:
            raise StorageError(f"The worker {worker} {problem}")


def run_on_cluster(client: Any, task: Task, shared: Any, pending: dict[int, Any], deliver: OnResult) -> None:
    import distributed
    from dask import delayed

    if client.status != "running":
        raise _cluster_lost()
    name = f"load-{uuid.uuid4().hex}"
    loaded = delayed(pickle.loads)(pickled(_OnCluster(shared)), dask_key_name=name)
    finished = distributed.as_completed(loop=client.loop, with_results=True)
    submitted: dict[Any, tuple[int, Any]] = {}  # by key: the index, and the future

    def receive_until(most: int) -> None:
        while len(submitted) > most:
            future, result = next(finished)
            if future.cancelled():
                raise _cluster_lost()
            deliver(submitted[future.key][0], result.value)
            del submitted[future.key]
            future.release()

    try:
        # Its future keeps the shared value on the cluster from one round to the next.
        loaded = client.persist(loaded)
        for some in in_rounds(pending, sum(client.nthreads().values())):
            calls = calls_for(task, loaded, some)
            for index, future in zip(calls, client.compute(list(calls.values())), strict=True):
                submitted[future.key] = index, future
                finished.add(future)
            receive_until(len(some) // 2)
        receive_until(0)
    except distributed.KilledWorker as error:
        index = submitted[error.task][0] if error.task in submitted else next(iter(pending))
        raise workers_died(task, index, pending[index]) from error
    except (distributed.CancelledError, distributed.comm.CommClosedError) as error:
        raise _cluster_lost() from error
    finally:
        if client.status == "running":
            with suppress(Exception):
                client.cancel([future for _, future in submitted.values()])


class _OnCluster(Shared):
    def is_stopped(self) -> bool:
        """Dask only marks a running task as cancelled, as when its client dies, and has no public way to ask."""
        worker = sys.modules["distributed"].get_worker()
        return worker.state.tasks[worker.get_current_task()].state == "cancelled"


def _find_unseen(places: Sequence[Folder], release: str) -> str | None:
    if release != _release():
        return (
            f"has imgparquet {_release()}, and this program has {release}. Install the same release on both."
        )
    for place in places:
        try:
            if place.stat() is None:
                return (
                    f"cannot see {place.url_of()!r}. On a cluster, use storage that all machines share: "
                    "S3, HDFS, or a disk mounted at the same path on each."
                )
        except ImgParquetError as error:
            return f"failed where this program did not. {error}"
    return None


def _release() -> str:
    return sys.modules["imgparquet"].__version__


def _cluster_lost() -> StorageError:
    return StorageError("The connection to the cluster was lost. Check that its scheduler is running.")
