"""A task as a Dask call, the same wherever it runs."""

import pickle
import threading
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from imgparquet.errors import ImgParquetError, StorageError, UserFunctionError

# Called on a worker as task(shared, index, part), and in this process as on_result(index, result).
Task = Callable[[Any, int, Any], Any]
OnResult = Callable[[int, Any], None]

# Of tasks that are otherwise equal, Dask starts with the key that sorts last. Counting down from here
# runs them in order, so that an error names the first bad row.
_FIRST_KEY = 10**10 - 1
# Dask holds some kilobytes for each task that it has been given.
_TASKS_AT_ONCE, _TASKS_PER_WORKER = 1024, 16
_CRASH_SIGNALS = frozenset({"SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP"})


class Box:
    """Keeps Dask from searching a value for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Shared(Box):
    """What all the tasks of a run get. Each kind of scheduler has a way to carry it, and to tell them to stop."""

    def is_stopped(self) -> bool:
        return False


class Raised(NamedTuple):
    """An error as a result: Dask would drop its cause, and add a traceback to its message."""

    error: BaseException
    cause: BaseException | None


class _ThreadState(threading.local):
    shared: Shared | None = None


_thread = _ThreadState()


def stop_requested() -> bool:
    """Whether the run that this thread works for has ended. Threads cannot be killed, so long tasks ask."""
    return _thread.shared is not None and _thread.shared.is_stopped()


def attempt(task: Task, shared: Shared, index: int, part: Any) -> Box:
    """Run one task, and return its result or what it `Raised`."""
    outer, _thread.shared = _thread.shared, shared
    try:
        return Box(task(shared.value, index, part.value if isinstance(part, Box) else part))
    except ImgParquetError as error:
        return Box(Raised(error, error.__cause__ and _portable(error.__cause__)))
    except Exception as error:
        return Box(Raised(_portable(error) or RuntimeError(traceback.format_exc()), None))
    finally:
        _thread.shared = outer


def calls_for(
    task: Task, shared: Any, parts: Mapping[int, Any], attempt: Callable[..., Box] = attempt
) -> dict[int, Any]:
    """Return a Delayed for each part. `shared` is a `Shared`, or a Delayed that makes one."""
    from dask.delayed import Delayed, delayed

    name = f"{_stage_of(task)}-{uuid.uuid4().hex}"
    call = delayed(attempt, name=name)
    return {
        index: call(
            task,
            shared,
            index,
            part if isinstance(part, Delayed) else Box(part),
            dask_key_name=(name, _FIRST_KEY - index),
        )
        for index, part in parts.items()
    }


def in_rounds(parts: Mapping[int, Any], workers: int) -> Iterator[dict[int, Any]]:
    """Yield the parts in the numbers that Dask is given at a time."""
    from dask import is_dask_collection

    # The parts of a user's graph may share work, which separate rounds would repeat.
    is_graph = any(map(is_dask_collection, parts.values()))
    size = len(parts) if is_graph else max(_TASKS_AT_ONCE, _TASKS_PER_WORKER * workers)
    indices = iter(list(parts))
    while some := {index: parts[index] for index in islice(indices, size)}:
        yield some


def _stage_of(task: Task) -> str:
    """Return what dashboards and profilers call a task: the first word of its name, as `write` of `write_slice`."""
    return task.__name__.lstrip("_").partition("_")[0]


def pickled(shared: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(shared)
    except Exception as error:
        raise UserFunctionError(
            f"A function, or something that it uses, cannot be sent to other processes ({error}). "
            'Make such objects inside the function, or pass scheduler="threads".'
        ) from error


def workers_died(task: Task, index: int, part: Any, signals: Collection[str] = ()) -> StorageError:
    """`signals` are the names of those that ended the workers, where that is known."""
    span = part[0] if type(part) is tuple and part else part  # rows in memory follow their range
    rows = f" (rows {span.start:,} to {span.stop - 1:,} of the input)" if isinstance(span, range) else ""
    deaths = f"Worker processes keep dying in {_stage_of(task)} task {index}{rows}"
    to_debug = 'To see where, pass scheduler="sync" and run Python with -X faulthandler.'
    if crashes := sorted(_CRASH_SIGNALS.intersection(signals)):
        return StorageError(
            f"{deaths}: they crash with {crashes[0]}, so one of its inputs trips up compiled code, "
            f"in a function of yours or in a decoder. {to_debug}"
        )
    if "SIGKILL" in signals:
        return StorageError(
            f"{deaths}: they are killed with SIGKILL, most likely for lack of memory, even when it runs alone. "
            "Allow more memory, or lower row_group_mb or max_pixels."
        )
    return StorageError(
        f"{deaths}, by a crash, an exit or lack of memory; their output or log says which. {to_debug}"
    )


def _portable(error: BaseException) -> BaseException | None:
    """Return a copy that crosses processes, with its traceback as a note."""
    import cloudpickle

    with suppress(Exception):
        copy = pickle.loads(cloudpickle.dumps(error))
        copy.add_note("".join(["Raised at:\n", *traceback.format_tb(error.__traceback__)]))
        return copy
    return None
