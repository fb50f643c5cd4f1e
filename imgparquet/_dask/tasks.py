"""A task as a Dask call, the same wherever it runs."""

import pickle
import threading
import traceback
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from imgparquet.errors import ImgParquetError, StorageError, UserFunctionError

# Called on a worker as task(shared, index, part), and in this process as on_result(index, result).
Task = Callable[[Any, int, Any], Any]
OnResult = Callable[[int, Any], None]

# Of tasks that are otherwise equal, Dask starts with the key that sorts last. Counting down from here
# runs them in order, so that an error names the first bad row.
_FIRST_KEY = 10**10 - 1


class Box:
    """Keeps Dask from searching a value for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Failure(NamedTuple):
    """An error as a result: Dask would drop its cause, and add a traceback to its message."""

    error: BaseException
    cause: BaseException | None


class _ThreadState(threading.local):
    is_stopped: Callable[[], bool] | None = None


_thread = _ThreadState()


def stop_requested() -> bool:
    """Whether the run that this thread works for has ended. Threads cannot be killed, so long tasks ask."""
    return _thread.is_stopped is not None and _thread.is_stopped()


def stop_when(is_stopped: Callable[[], bool] | None) -> None:
    """Set what `stop_requested` asks in this thread."""
    _thread.is_stopped = is_stopped


def calls_for(task: Task, shared: Any, parts: Mapping[int, Any]) -> dict[int, Any]:
    """Return a Delayed per part, which gives the task's result or a Failure. Tasks get `shared.value`."""
    from dask.delayed import Delayed, delayed

    name = f"{getattr(task, '__name__', 'task').strip('_')}-{uuid.uuid4().hex}"
    attempt = delayed(_attempt, name=name)
    return {
        index: attempt(
            task,
            shared,
            index,
            part if isinstance(part, Delayed) else Box(part),
            dask_key_name=(name, _FIRST_KEY - index),
        )
        for index, part in parts.items()
    }


def pickled(shared: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(shared)
    except Exception as error:
        raise UserFunctionError(
            f"A function, or something that it uses, cannot be sent to other processes ({error}). "
            'Make such objects inside the function, or pass scheduler="threads".'
        ) from error


def workers_died() -> StorageError:
    return StorageError("Worker processes keep dying, most likely for lack of memory. Use fewer workers.")


def _attempt(task: Task, shared: Any, index: int, part: Any) -> Any:
    try:
        return task(shared.value, index, part.value if isinstance(part, Box) else part)
    except ImgParquetError as error:
        return Failure(error, error.__cause__ and _portable(error.__cause__))
    except Exception as error:
        return Failure(_portable(error) or RuntimeError(traceback.format_exc()), None)


def _portable(error: BaseException) -> BaseException | None:
    """Return a copy that crosses processes, with its traceback as a note."""
    import cloudpickle

    with suppress(Exception):
        copy = pickle.loads(cloudpickle.dumps(error))
        copy.add_note("".join(["Raised at:\n", *traceback.format_tb(error.__traceback__)]))
        return copy
    return None
