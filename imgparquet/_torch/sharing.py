"""Arrays as torch tensors, and their way from a DataLoader's worker to the main process.

Touching fresh shared memory costs many times more than filling a batch, so a worker lends out the same few
buffers. Each starts with a byte that says whether it is in use, which the main process clears
when the last tensor on it is gone.

A worker's queue pickles on a thread of its own, and drops whatever fails there. So all that can fail is
done beforehand, and the queue gets only bytes.
"""

import os
import pickle
import threading
import warnings
import weakref
from itertools import accumulate
from math import prod
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from imgparquet.errors import ImgParquetWarning

# Below this, a pipe is quicker than shared memory.
_WORTH_SHARING_BYTES = 2**18
_MAX_BUFFERS = 16  # per worker
_ALIGNMENT = 64  # also the length of a buffer's header

TensorBatch = dict[str, Any]


class Borrower:
    """The main process's side of one pass. It keeps the workers' buffers mapped for as long as it lives."""

    def __init__(self) -> None:
        self.id = os.urandom(8)
        self.memory: dict[bytes, np.ndarray] = {}
        _borrowers[self.id] = self


_borrowers: "weakref.WeakValueDictionary[bytes, Borrower]" = weakref.WeakValueDictionary()


class _Buffer:
    def __init__(self, size: int, borrower_id: bytes) -> None:
        tensor = torch.empty(size, dtype=torch.uint8, device="cpu").share_memory_()
        self.memory = tensor.numpy()
        self._ids = (borrower_id, os.urandom(8))
        self._unsent: _OnArrival | None = _OnArrival(pickle.loads, bytes(ForkingPickler.dumps(tensor)))

    def lend(self, array: np.ndarray) -> "_OnArrival":
        # Passing a file descriptor takes several round trips, so it is done once.
        tensor, self._unsent = self._unsent, None
        return _OnArrival(_borrow, *self._ids, tensor, array.shape, array.dtype)


class Lender:
    """A worker's side of one pass. The reader puts large columns straight into its buffers."""

    def __init__(self, borrower_id: bytes, workers: int) -> None:
        self._borrower_id = borrower_id
        # Each buffer takes a file descriptor in the main process, and at first two here.
        descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self._most = descriptors // (4 * workers) if descriptors > 0 else _MAX_BUFFERS
        self._buffers: list[_Buffer] = []
        self._shortage: str | None = None
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = prod(shape) * np.dtype(dtype).itemsize
        return self._lent(shape, dtype, size) if _suits_torch(np.dtype(dtype)) else np.empty(shape, dtype)

    def send(self, batch: dict[str, Any]) -> "_OnArrival":
        columns = {name: self._sendable(column) for name, column in batch.items()}
        return _OnArrival(_receive, self._borrower_id, columns, self._shortage)

    def _sendable(self, column: Any) -> "_OnArrival":
        if isinstance(column, _Lent) and column.buffer:
            return column.buffer.lend(column)
        # The arrays of a list share one buffer.
        parts: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(column, 5, buffer_callback=parts.append)
        sizes = [part.raw().nbytes for part in parts]
        *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        packed = self._lent((total,), np.uint8, total + total // 4)  # the next batch's may be longer
        if not isinstance(packed, _Lent) or not packed.buffer:
            return _OnArrival(pickle.loads, pickle.dumps(column, 5))
        regions = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        for part, region in zip(parts, regions, strict=True):
            packed[region] = part.raw()
        return _OnArrival(_unpack, rest, packed.buffer.lend(packed), regions)

    def _lent(self, shape: tuple[int, ...], dtype: Any, room: int) -> np.ndarray:
        """Return an array in a free buffer, or in a new one with so much room, or else an ordinary one."""
        size = prod(shape) * np.dtype(dtype).itemsize
        if size < _WORTH_SHARING_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            free = (one for one in self._buffers if not one.memory[0])
            buffer = next((one for one in free if size <= len(one.memory) - _ALIGNMENT < 2 * size), None)
            if buffer is None and len(self._buffers) < _MAX_BUFFERS and not self._shortage:
                try:
                    if len(self._buffers) == self._most:
                        raise OSError("too few files may be open")
                    self._buffers.append(buffer := _Buffer(_ALIGNMENT + room, self._borrower_id))
                except (RuntimeError, OSError) as error:
                    self._shortage = str(error).rpartition(": ")[2]
            if buffer is None:
                return np.empty(shape, dtype)
            buffer.memory[0] = True
        array = _Lent(shape, dtype, buffer.memory, _ALIGNMENT)
        array.buffer = buffer
        return array


def _receive(borrower_id: bytes, batch: dict[str, Any], shortage: str | None) -> Any:
    if borrower_id not in _borrowers:
        return None  # prefetched for a pass that was left, and about to be thrown away
    if shortage:
        message = (
            f"The loader's workers could get no more shared memory ({shortage}), so some batches come through "
            "a pipe, which is slower. Give Docker a larger --shm-size, raise ulimit -n, or use fewer workers."
        )
        warnings.warn(message, ImgParquetWarning, stacklevel=1)
    return as_tensors(batch)


def as_tensors(value: Any) -> Any:
    """Convert a row or batch without copying it."""
    if isinstance(value, dict):
        return {name: as_tensors(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_tensors(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], np.ndarray):
        return as_tensors(array.tolist())  # another tool's list of images
    if not _suits_torch(array.dtype):
        return value.tolist() if array.dtype.kind in "OUS" else value
    if not (array.flags.carray and array.dtype.isnative):  # a transform left it flipped or read-only
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
    return torch.from_numpy(array)


class _Lent(np.ndarray):
    """Only the allocated array itself, and no view of it, knows its buffer."""

    buffer: _Buffer | None = None


class _OnArrival:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _borrow(
    borrower_id: bytes, buffer_id: bytes, sent: torch.Tensor | None, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray | None:
    borrower = _borrowers.get(borrower_id)
    if borrower is None:
        return None
    if sent is not None:
        borrower.memory[buffer_id] = sent.numpy()
    memory = borrower.memory[buffer_id]
    array = np.ndarray(shape, dtype, memory, _ALIGNMENT)
    # A tensor's storage, which all its views share, keeps this array alive.
    weakref.finalize(array, _give_back, memory, os.getpid()).atexit = False
    return array


def _unpack(rest: bytes, packed: np.ndarray | None, regions: list[slice]) -> Any:
    # Unlike a view of `packed`, which would refer to its base, a memoryview keeps `packed` itself alive.
    return None if packed is None else pickle.loads(rest, buffers=[packed.data[region] for region in regions])


def _give_back(memory: np.ndarray, pid: int) -> None:
    if os.getpid() == pid:  # a fork has only a copy of the tensor
        memory[0] = False


def _suits_torch(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype.type not in (np.longdouble, np.clongdouble)
