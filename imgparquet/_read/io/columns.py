"""Columns in memory, between the file and the batch. Images stay encoded until a batch takes them."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._read.io.cells import NULL, Allocate, Cells, records
from imgparquet._read.order.tape import bounds_of
from imgparquet._schema.buffers import number_column
from imgparquet._schema.decoding import Column, binary_parts, decode_column, has_binary_cells, stack
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField, is_scalar
from imgparquet.errors import DamagedDatasetError

_MAX_ARRAY_BYTES = 2**30  # Arrow's offsets overflow at twice this
_MAX_TEXT_WIDTH = 256

Batch = dict[str, Column]
DecodedRow = dict[str, Any]
# Says where a column of that name should go.
Places = Callable[[str], Allocate | None]


class Scalars:
    """Decoded values, or padded text. `nulls` marks the rows that are None, if any are."""

    def __init__(self, values: np.ndarray, nulls: np.ndarray | None = None) -> None:
        self._values, self.nulls = values, nulls

    @classmethod
    def repeated(cls, field: UnischemaField, value: Any, count: int) -> "Scalars":
        if value is None:
            return Scalars(np.zeros(count, scalar_dtype(field)), np.ones(count, bool))
        one = np.zeros(1, scalar_dtype(field))
        one[:] = value
        return Coded(one, np.zeros(count, np.uint8)) if one.dtype == object else Scalars(one.repeat(count))

    @classmethod
    def joined(cls, parts: Sequence["Scalars"]) -> "Scalars":
        if len(coded := [part for part in parts if isinstance(part, Coded)]) == len(parts):
            return Coded.end_to_end(coded)
        are_padded = all(part._values.dtype.kind == "S" for part in parts)
        values = np.concatenate([part._values if are_padded else part.values for part in parts])
        if all(part.nulls is None for part in parts):
            return Scalars(values)
        return Scalars(values, np.concatenate([part.null_mask() for part in parts]))

    @cached_property
    def values(self) -> np.ndarray:
        return _unpadded(self._values)

    @property
    def nbytes(self) -> int:
        objects = sum(map(sys.getsizeof, self._values)) if self._values.dtype == object else 0
        return self._values.nbytes + objects

    held_bytes = nbytes

    def weights(self, indices: np.ndarray | slice) -> Any:
        if self._values.dtype != object:
            return self._values.itemsize
        return self._values.itemsize + np.fromiter(map(sys.getsizeof, self._values[indices]), np.int64)

    def packed(self, indices: np.ndarray) -> tuple[Any, Callable[..., "Scalars"]]:
        part = self.select(indices)
        return (part._values, part.nulls), Scalars

    def null_mask(self) -> np.ndarray:
        return np.zeros(len(self._values), bool) if self.nulls is None else self.nulls

    def select(self, indices: np.ndarray) -> "Scalars":
        return Scalars(self._values.take(indices), None if self.nulls is None else self.nulls[indices])

    def take(self, indices: np.ndarray, allocate: Allocate | None = None) -> Column:
        values = _unpadded(self._values.take(indices))
        if self.nulls is None or not (nulls := self.nulls[indices]).any():
            return values
        return [None if is_null else value for value, is_null in zip(values, nulls.tolist(), strict=True)]


class Coded(Scalars):
    """Text that many rows share, as a partition's or a member's name is. A row holds only an index into `table`."""

    def __init__(self, table: np.ndarray, codes: np.ndarray) -> None:
        self._table, self._codes, self.nulls = table, codes, None

    @staticmethod
    def end_to_end(parts: Sequence["Coded"]) -> "Coded":
        firsts = bounds_of(np.array([len(part._table) for part in parts]))
        firsts = firsts.astype(np.min_scalar_type(firsts[-1]))
        codes = [part._codes + first for part, first in zip(parts, firsts[:-1], strict=True)]
        return Coded(np.concatenate([part._table for part in parts]), np.concatenate(codes))

    @cached_property
    def _values(self) -> np.ndarray:  # type: ignore[override]
        return self._table.take(self._codes)

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes

    held_bytes = nbytes

    def take(self, indices: np.ndarray, allocate: Allocate | None = None) -> Column:
        return self._table.take(self._codes.take(indices))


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

    held_bytes = nbytes

    def weights(self, indices: np.ndarray | slice) -> np.ndarray:
        means = [chunk.nbytes // len(chunk) for chunk in self._chunks]
        return np.repeat(means, np.diff(self._bounds))[indices]

    def packed(self, indices: np.ndarray) -> tuple[Any, Callable[..., "Nested"]]:
        # A slice would pickle with all of its array.
        return ([pa.concat_arrays([cells]) for cells in self._pick(indices)],), partial(Nested, self._field)

    def select(self, indices: np.ndarray) -> "Nested":
        return Nested(self._field, self._pick(indices))

    def stored(self, indices: np.ndarray) -> list[Any]:
        return [value for cells in self._pick(indices) for value in cells.to_pylist()]

    def take(self, indices: np.ndarray, allocate: Allocate | None = None) -> Column:
        cells = self._pick(indices)
        if _have_one_type(cells):
            return decode_column(self._field, cells[0] if len(cells) == 1 else pa.concat_arrays(cells))
        return stack(self._field, [decode_column(self._field, cell)[0] for cell in cells])

    def _pick(self, indices: np.ndarray) -> list[pa.Array]:
        if len(self._chunks) == 1:
            return [self._chunks[0].take(number_column(indices))]
        chunks = np.searchsorted(self._bounds, indices, side="right") - 1
        places = zip(chunks.tolist(), (indices - self._bounds[chunks]).tolist(), strict=True)
        return [self._chunks[chunk].slice(row, 1) for chunk, row in places]


Stored = Cells | Scalars | Nested


def anywhere(name: str) -> None:
    return None


class RowSource(ABC):
    """A snapshot's row groups, or a concatenation of several."""

    bounds: np.ndarray  # the first row of each row group, and the end of the last

    @abstractmethod
    def row_ids(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def name_row(self, row: int) -> str: ...

    def groups_of(self, rows: Any) -> Any:
        return self.bounds.searchsorted(rows, side="right") - 1

    def damaged_row(self, row: int, error: DamagedDatasetError) -> DamagedDatasetError:
        return DamagedDatasetError(
            f"Could not read {self.name_row(row)}. {str(error).rstrip('.')}. `imgparquet verify` finds damaged files."
        )


class Loaded:
    """Rows that have been fetched, from which batches are decoded. An *index* counts through these rows."""

    def __init__(self, source: RowSource, rows: np.ndarray, columns: dict[str, Stored]) -> None:
        self._source, self.rows, self.columns = source, rows, columns

    @classmethod
    def joined(cls, parts: Sequence["Loaded"]) -> "Loaded":
        if len(parts) == 1:
            return parts[0]
        columns = {name: join_stored([part.columns[name] for part in parts]) for name in parts[0].columns}
        return cls(parts[0]._source, np.concatenate([part.rows for part in parts]), columns)

    @cached_property
    def ids(self) -> np.ndarray:
        return self._source.row_ids(self.rows)

    @cached_property
    def held_bytes(self) -> int:
        """What the rows take of the process's own memory."""
        return sum(column.held_bytes for column in self.columns.values())

    def row_weights(self) -> np.ndarray:
        ones = np.ones(len(self.rows), np.int64)
        return sum((column.weights(slice(None)) for column in self.columns.values()), ones)

    def only(self, names: Iterable[str]) -> "Loaded":
        return Loaded(self._source, self.rows, {name: self.columns[name] for name in names})

    def packed(self, indices: np.ndarray) -> tuple[Any, Callable[[Any], "Loaded"]]:
        """Return some rows as a value that pickles, and what makes rows of that again."""
        source, rows = self._source, self.rows[indices]
        packed = {name: column.packed(indices) for name, column in self.columns.items()}
        makers = {name: make for name, (_, make) in packed.items()}

        def unpack(columns: dict[str, Any]) -> Loaded:
            return Loaded(source, rows, {name: makers[name](*columns[name]) for name in makers})

        return {name: arguments for name, (arguments, _) in packed.items()}, unpack

    def name_row(self, index: int) -> str:
        return self._source.name_row(int(self.rows[index]))

    def take(
        self, indices: np.ndarray, places: Places = anywhere, names: Iterable[str] | None = None
    ) -> Batch:
        """Decode these rows: all columns, or those named."""
        names = self.columns if names is None else names
        try:
            return {name: self.columns[name].take(indices, places(name)) for name in names}
        except DamagedDatasetError as error:
            if len(indices) == 1:
                raise self._source.damaged_row(int(self.rows[indices[0]]), error) from error
            # Find the row, to name it.
            for index in indices.reshape(-1, 1):
                self.take(index, names=names)
            raise


def equal_neighbours(values: np.ndarray) -> list[slice]:
    """Cut wherever a value differs from the one before."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return [slice(*pair) for pair in pairwise([0, *edges, len(values)])] if len(values) else []


def rows_of(batch: Batch) -> list[DecodedRow]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def join_stored(parts: Sequence[Any]) -> Stored:
    return parts[0] if len(parts) == 1 else type(parts[0]).joined(parts)


def from_arrow(field: UnischemaField, column: pa.ChunkedArray) -> Stored:
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if is_scalar(field):
        return join_stored([_scalars(field, chunk) for chunk in chunks])
    if has_binary_cells(field):
        return join_stored([_cells(field, chunk) for chunk in chunks])
    return Nested(field, chunks)


def all_null(field: UnischemaField, count: int) -> Stored:
    if is_scalar(field):
        return Scalars.repeated(field, None, count)
    return Cells.inside(field, np.zeros(1, np.uint8), np.zeros(count, np.int64), np.full(count, NULL))


def _have_one_type(chunks: list[pa.Array]) -> bool:
    return all(chunk.type == chunks[0].type for chunk in chunks)


def scalar_dtype(field: UnischemaField) -> np.dtype:
    return np.dtype(object if kind_of(field.numpy_dtype) in "USO" else field.numpy_dtype)


def _scalars(field: UnischemaField, chunk: pa.Array) -> Scalars:
    if field.numpy_dtype is np.str_ and (text := _padded(chunk)) is not None:
        return Scalars(text)
    if not chunk.null_count:
        return Scalars(np.asarray(decode_column(field, chunk)))
    nulls = _nulls(chunk)
    values = np.zeros(len(chunk), scalar_dtype(field))
    if not nulls.all():
        values[~nulls] = decode_column(field, chunk.drop_null())
    return Scalars(values, nulls)


def _padded(strings: pa.Array) -> np.ndarray | None:
    """Return short text as an array of dtype "S", or None if that would waste memory or lose a trailing NUL.

    Python strings for a whole window would take longer than gathering small images does, and more memory.
    """
    if strings.type != pa.string() or strings.null_count:
        return None
    bounds, data = binary_parts(strings)
    data, sizes = data[bounds[0] : bounds[-1]], np.diff(bounds)
    width = int(sizes.max())
    if not 0 < width <= _MAX_TEXT_WIDTH or not data.all():
        return None
    if data.max() > 127:
        strings.validate(full=True)
    if len(data) == width * len(sizes):
        return data.view(f"S{width}")
    cells = records(np.append(data, np.zeros(width, np.uint8)), 0, width)[bounds[:-1] - bounds[0]]
    cells.view(np.uint8).reshape(-1, width)[np.arange(width) >= sizes[:, np.newaxis]] = 0
    return cells.view(f"S{width}")


def _unpadded(values: np.ndarray) -> np.ndarray:
    """Return padded text as an object array of strings, and any other values as they are."""
    if values.dtype.kind != "S":
        return values
    if values.tobytes().isascii():
        return values.view(np.uint8).astype(np.uint32).view(f"U{values.itemsize}").astype(object)
    return np.fromiter(map(bytes.decode, values.tolist()), object, len(values))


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
