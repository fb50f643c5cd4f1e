"""Binary cells, wherever they lie in memory: in mapped files, fetched ranges or Arrow's buffers.

A cell is known by its address. That makes a batch one NumPy gather, however many files it spans.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from imgparquet._images.raster import recycled
from imgparquet._schema.codecs import NdarrayCodec
from imgparquet._schema.decoding import Column, decode_cell, stack
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.npy import header_of
from imgparquet._schema.unischema import UnischemaField, fixed_cell
from imgparquet._schema.values import shape_fits

NULL = -1  # the size of a cell that is None
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

# From this size a copy per cell costs no more than a gather, and other threads can run meanwhile.
_LARGE_CELL = 2**14


class Mapped(np.ndarray):
    """The bytes of a mapped file, which take none of the process's own memory."""


def address_of(buffer: np.ndarray) -> int:
    return buffer.__array_interface__["data"][0]


class Cells:
    """Make them with `inside`, which checks that every cell lies within its buffer."""

    def __init__(
        self, field: UnischemaField, buffers: list[np.ndarray], addresses: np.ndarray, sizes: np.ndarray
    ) -> None:
        self._field, self._buffers, self._addresses, self._sizes = field, buffers, addresses, sizes

    @classmethod
    def inside(
        cls, field: UnischemaField, buffer: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> "Cells":
        if starts.min() < 0 or (starts + sizes).max() > len(buffer):
            raise ValueError(f"a cell of {field.name!r} lies outside its column chunk")
        # An empty buffer may have no address.
        buffer = buffer if len(buffer) else np.zeros(1, np.uint8)
        return cls(field, [buffer], starts.astype(np.int64) + address_of(buffer), sizes)

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        return cls(
            parts[0]._field,
            list(chain.from_iterable(part._buffers for part in parts)),
            np.concatenate([part._addresses for part in parts]),
            np.concatenate([part._sizes for part in parts]),
        )

    @property
    def nbytes(self) -> int:
        return int(self._sizes.sum())

    @property
    def held_bytes(self) -> int:
        return 0 if all(isinstance(buffer, Mapped) for buffer in self._buffers) else self.nbytes

    def weights(self, indices: np.ndarray | slice) -> np.ndarray:
        return np.maximum(self._sizes[indices], 0)

    def packed(self, indices: np.ndarray) -> tuple[Any, Callable[..., "Cells"]]:
        """Return these cells as arguments that pickle, and what makes cells of those again."""
        cells = self.detached(indices)
        starts = cells._addresses - address_of(cells._buffers[0])
        return (np.asarray(cells._buffers[0]), starts, cells._sizes), partial(Cells.inside, self._field)

    def select(self, indices: np.ndarray) -> "Cells":
        return Cells(self._field, self._buffers, self._addresses[indices], self._sizes[indices])

    def detached(self, indices: np.ndarray | slice = slice(None)) -> "Cells":
        """Return a copy that holds these cells' bytes and no others."""
        sizes = self.weights(indices)
        if 0 < sizes[0] < _LARGE_CELL and (sizes == sizes[0]).all():
            data = records(self._memory, 0, int(sizes[0]))[self._offsets[indices]].view(np.uint8)
        else:
            data = np.frombuffer(b"".join(cell or b"" for cell in self.stored(indices)), np.uint8)
        return Cells.inside(self._field, data, np.cumsum(sizes) - sizes, self._sizes[indices])

    def stored(self, indices: np.ndarray | slice) -> list[memoryview | None]:
        """Return undecoded cells, which are valid only as long as this object lives."""
        memory = self._memory.data
        places = zip(self._offsets[indices].tolist(), self._sizes[indices].tolist(), strict=True)
        return [None if size == NULL else memory[start : start + size] for start, size in places]

    def take(self, indices: np.ndarray, allocate: Allocate | None = None) -> Column:
        if self._gather and (gathered := self._gather(indices, allocate)) is not None:
            return gathered
        field, cells = self._field, self.stored(indices)
        if not (allocate and is_stackable(field, cells)):
            return stack(field, [None if cell is None else decode_cell(field, cell) for cell in cells])
        column = allocate((len(cells), *field.shape), np.dtype(field.numpy_dtype))  # type: ignore[arg-type]
        for number, cell in enumerate(cells):
            column[number] = decode_cell(field, cell)  # type: ignore[arg-type]
        return column

    def in_place(self, indices: np.ndarray) -> list[np.ndarray | None]:
        """Return read-only arrays on the cells' own bytes, valid as long as this object lives.

        There is None for a cell that has to be decoded, or that is so small that `take` is quicker.
        """
        if type(self._field.codec) is not NdarrayCodec or self._sizes[indices].max() < _LARGE_CELL:
            return [None] * len(indices)
        return [_array_on(self._field, cell) if cell else None for cell in self.stored(indices)]

    @cached_property
    def _memory(self) -> np.ndarray:
        """All memory from the first buffer to the last. What lies between them must never be touched."""
        starts = list(map(address_of, self._buffers))
        end = max(start + len(buffer) for start, buffer in zip(starts, self._buffers, strict=True))
        first = self._buffers[starts.index(min(starts))]
        return as_strided(first, (end - min(starts),), (1,), writeable=False)

    @cached_property
    def _offsets(self) -> np.ndarray:
        return self._addresses - address_of(self._memory)

    @cached_property
    def _gather(self) -> "_Gather | None":
        cell = fixed_cell(self._field)
        if cell is None or not cell.data_bytes:
            return None
        fits = self._sizes == len(cell.header) + cell.data_bytes
        if not fits.any():
            return None
        return _Gather(self._field, *cell, self._memory, self._offsets, None if fits.all() else fits)


class _Gather:
    """Copies `.npy` cells that all have the expected header straight into a batch."""

    def __init__(
        self,
        field: UnischemaField,
        header: bytes,
        size: int,
        memory: np.ndarray,
        offsets: np.ndarray,
        fits: np.ndarray | None,
    ) -> None:
        self._dtype, self._shape = np.dtype(field.numpy_dtype), (-1, *(size or 0 for size in field.shape))
        self._header, self._size, self._offsets, self._fits = header, size, offsets, fits
        self._headers = records(memory, 0, len(header))
        self._values = records(memory, len(header), size) if size < _LARGE_CELL else memory[len(header) :]

    def __call__(self, indices: np.ndarray, allocate: Allocate | None) -> np.ndarray | None:
        if self._fits is not None and not self._fits[indices].all():
            return None
        offsets, size = self._offsets[indices], self._size
        if size < _LARGE_CELL:
            if not self._have_header(offsets):
                return None
            return self._values[offsets].view(self._dtype).reshape(self._shape)
        batch = (allocate or recycled)((len(offsets), *self._shape[1:]), self._dtype)
        for row, start in zip(batch.reshape(len(offsets), -1).view(np.uint8), offsets.tolist(), strict=True):
            row[:] = self._values[start : start + size]
        # Checking last leaves the page faults to the copies, which do not hold the GIL.
        return batch if self._have_header(offsets) else None

    def _have_header(self, offsets: np.ndarray) -> bool:
        """Equal lengths can hide a transposed shape or another type."""
        return self._headers[offsets].tobytes() == self._header * len(offsets)


def _array_on(field: UnischemaField, cell: memoryview) -> np.ndarray | None:
    try:
        shape, fortran_order, dtype, length = header_of(cell)
    except Exception:  # NumPy's parser fails in many ways, and `take` explains them
        return None
    is_whole = len(cell) - length == prod(shape) * dtype.itemsize
    if not is_whole or fortran_order or dtype != field.numpy_dtype or not shape_fits(shape, field.shape):
        return None
    array = np.ndarray(shape, dtype, cell, length)
    return array if array.flags.aligned else None


def is_stackable(field: UnischemaField, values: Sequence[Any]) -> bool:
    """Whether a field's values make one array of numbers."""
    is_fixed = None not in field.shape and kind_of(field.numpy_dtype) in "biufc"
    return is_fixed and len(values) > 0 and all(value is not None for value in values)


def records(memory: np.ndarray, skip: int, size: int) -> np.ndarray:
    """Return a view whose item i is the `size` bytes at `skip + i`. Index it; `take` would copy it all."""
    return np.ndarray(len(memory) - skip - size + 1, f"V{size}", memory, skip, (1,))
