"""Columns in memory, between the file and the batch. Images stay encoded until a batch takes them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._read.io.cells import NULL, Allocate, Cells
from imgparquet._read.io.text import padded, unpadded
from imgparquet._read.order.tape import bounds_of
from imgparquet._schema.decoding import (
    Column,
    binary_parts,
    decode_column,
    has_binary_cells,
    stack,
)
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField, is_scalar

_OBJECT_BYTES = 100  # about what a short string takes
_MAX_ARRAY_BYTES = 2**30  # Arrow's offsets overflow at twice this


class Scalars:
    """Decoded values, or padded text. `nulls` marks the rows that are None, if any are."""

    def __init__(self, values: np.ndarray, nulls: np.ndarray | None = None) -> None:
        self._values, self.nulls = values, nulls

    @classmethod
    def repeated(cls, field: UnischemaField, value: Any, count: int) -> "Scalars":
        values = np.zeros(count, _scalar_dtype(field))
        if value is None:
            return cls(values, np.ones(count, bool))
        values[:] = value
        return cls(values)

    @classmethod
    def joined(cls, parts: Sequence["Scalars"]) -> "Scalars":
        are_padded = all(part._values.dtype.kind == "S" for part in parts)
        values = np.concatenate([part._values if are_padded else part.values for part in parts])
        if all(part.nulls is None for part in parts):
            return cls(values)
        return cls(values, np.concatenate([part.null_mask() for part in parts]))

    @cached_property
    def values(self) -> np.ndarray:
        return unpadded(self._values)

    @property
    def nbytes(self) -> int:
        return len(self._values) * _OBJECT_BYTES if self._values.dtype == object else self._values.nbytes

    def null_mask(self) -> np.ndarray:
        return np.zeros(len(self._values), bool) if self.nulls is None else self.nulls

    def select(self, slots: np.ndarray) -> "Scalars":
        return Scalars(self._values.take(slots), None if self.nulls is None else self.nulls[slots])

    def take(self, slots: np.ndarray, allocate: Allocate | None = None) -> Column:
        values = unpadded(self._values.take(slots))
        if self.nulls is None or not (nulls := self.nulls[slots]).any():
            return values
        return [None if is_null else value for value, is_null in zip(values, nulls.tolist(), strict=True)]


class Nested:
    """Arrow arrays in another tool's layout, which only their codec understands."""

    def __init__(self, field: UnischemaField, chunks: list[pa.Array]) -> None:
        self._field, self._chunks = field, chunks
        self._bounds = bounds_of(np.array([len(chunk) for chunk in chunks]))

    @classmethod
    def joined(cls, parts: Sequence["Nested"]) -> "Nested":
        chunks = [chunk for part in parts for chunk in part._chunks]
        # One array makes a batch one `take`.
        if _have_one_type(chunks) and sum(part.nbytes for part in parts) < _MAX_ARRAY_BYTES:
            chunks = [pa.concat_arrays(chunks)]
        return cls(parts[0]._field, chunks)

    @property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self._chunks)

    def select(self, slots: np.ndarray) -> "Nested":
        return Nested(self._field, self._pick(slots))

    def stored(self, slots: np.ndarray) -> list[Any]:
        return [value for cells in self._pick(slots) for value in cells.to_pylist()]

    def take(self, slots: np.ndarray, allocate: Allocate | None = None) -> Column:
        cells = self._pick(slots)
        if _have_one_type(cells):
            return decode_column(self._field, cells[0] if len(cells) == 1 else pa.concat_arrays(cells))
        return stack(self._field, [decode_column(self._field, cell)[0] for cell in cells])

    def _pick(self, slots: np.ndarray) -> list[pa.Array]:
        if len(self._chunks) == 1:
            indices = pa.py_buffer(slots.astype(np.int64))
            return [self._chunks[0].take(pa.Array.from_buffers(pa.int64(), len(slots), [None, indices]))]
        chunks = np.searchsorted(self._bounds, slots, side="right") - 1
        places = zip(chunks.tolist(), (slots - self._bounds[chunks]).tolist(), strict=True)
        return [self._chunks[chunk].slice(row, 1) for chunk, row in places]


Stored = Cells | Scalars | Nested


def join_stored(parts: Sequence[Any]) -> Stored:
    return parts[0] if len(parts) == 1 else type(parts[0]).joined(parts)


def from_arrow(field: UnischemaField, column: pa.ChunkedArray) -> Stored:
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if is_scalar(field):
        return join_stored([_scalars(field, chunk) for chunk in chunks])
    if has_binary_cells(field):
        return join_stored([_cells(field, chunk) for chunk in chunks])
    return Nested(field, chunks)


def _have_one_type(chunks: list[pa.Array]) -> bool:
    return all(chunk.type == chunks[0].type for chunk in chunks)


def _scalar_dtype(field: UnischemaField) -> np.dtype:
    return np.dtype(object if kind_of(field.numpy_dtype) in "USO" else field.numpy_dtype)


def _scalars(field: UnischemaField, chunk: pa.Array) -> Scalars:
    if field.numpy_dtype is np.str_ and (text := padded(chunk)) is not None:
        return Scalars(text)
    if not chunk.null_count:
        return Scalars(np.asarray(decode_column(field, chunk)))
    nulls = _nulls(chunk)
    values = np.zeros(len(chunk), _scalar_dtype(field))
    if not nulls.all():
        values[~nulls] = decode_column(field, chunk.drop_null())
    return Scalars(values, nulls)


def _cells(field: UnischemaField, chunk: pa.Array) -> Cells:
    if not (pa.types.is_binary(chunk.type) or pa.types.is_large_binary(chunk.type)):
        chunk = chunk.cast(pa.large_binary())
    bounds, data = binary_parts(chunk)
    sizes = np.diff(bounds).astype(np.int64)
    if chunk.null_count:
        sizes[_nulls(chunk)] = NULL
    return Cells.inside(field, data, bounds[:-1], sizes)


def _nulls(chunk: pa.Array) -> np.ndarray:
    if chunk.null_count == len(chunk):
        return np.ones(len(chunk), bool)
    bits = np.unpackbits(np.frombuffer(chunk.buffers()[0], np.uint8), bitorder="little")
    return bits[chunk.offset : chunk.offset + len(chunk)] == 0
