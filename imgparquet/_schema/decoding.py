"""From a column of Parquet cells to NumPy values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._images.raster import is_environment_error
from imgparquet._schema.codecs import Codec, ScalarCodec
from imgparquet._schema.dtypes import cast_exactly, kind_of
from imgparquet._schema.npy import header_of
from imgparquet._schema.unischema import UnischemaField, fixed_cell, is_scalar
from imgparquet._schema.values import shape_fits
from imgparquet.errors import DamagedDatasetError, MissingExtraError, StorageError, UnsupportedError

# One stacked array; or a list, for a field with a varying dimension or where a value is None.
Column = np.ndarray | list[Any]


@dataclass(frozen=True)
class ForeignCodec(Codec):
    """The base of codecs for other tools' layouts. Their cells are Arrow values of any type, and are only read."""

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        """Decode one or more cells, none of them null."""
        raise NotImplementedError


def has_binary_cells(field: UnischemaField) -> bool:
    return not isinstance(field.codec, ScalarCodec | ForeignCodec)


def decode_column(field: UnischemaField, cells: pa.Array | pa.ChunkedArray) -> Column:
    """Decode a column into fresh, writable memory. Text, bytes and Decimals make object arrays."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else pa.concat_arrays(cells.chunks)
    if not len(cells):
        return stack(field, [])
    if not cells.null_count:
        return _decode_present(field, cells)
    values = iter(decode_column(field, cells.drop_null()))
    return [next(values) if valid else None for valid in cells.is_valid().to_pylist()]


def stack(field: UnischemaField, values: Sequence[Any]) -> Column:
    """Join decoded values into a column."""
    if None in field.shape or any(value is None for value in values):
        return list(values)
    if not field.shape and kind_of(field.numpy_dtype) in "USO":
        return np.fromiter(values, object, len(values))
    if not len(values):
        return np.empty((0, *(size or 0 for size in field.shape)), field.numpy_dtype)
    return np.array(values)


def decode_cell(field: UnischemaField, cell: bytes | memoryview) -> np.ndarray:
    """Decode one binary cell into fresh, writable memory."""
    try:
        array = field.codec._decode(memoryview(cell), field.shape)
    # NumPy, zipfile, zlib and the tokenizer each fail in their own way on damaged bytes.
    except Exception as error:
        raise cell_failure(error, f"A cell of {field.name!r}") from error
    cast = cast_exactly(array, field.numpy_dtype)
    if cast is None or not shape_fits(array.shape, field.shape):
        raise DamagedDatasetError(f"A cell holds {array.dtype} {array.shape}, which does not fit {field}.")
    return cast


def cell_failure(error: Exception, cell: str) -> Exception:
    """Return what to raise for a cell that failed to decode. It is damage only if the bytes are to blame."""
    message = f"{cell} cannot be decoded: {error}"
    if isinstance(error, MemoryError):
        return MemoryError(f"{cell} cannot be decoded for lack of memory. {error}".strip())
    if isinstance(error, ImportError):
        return MissingExtraError(message)
    if isinstance(error, UnsupportedError):
        return UnsupportedError(message)
    return StorageError(message) if is_environment_error(error) else DamagedDatasetError(message)


def _decode_present(field: UnischemaField, cells: pa.Array) -> Column:
    if isinstance(field.codec, ForeignCodec):
        return field.codec._decode_column(field, cells)
    return _decode_scalars(field, cells) if is_scalar(field) else _decode_binary(field, cells)


def _decode_binary(field: UnischemaField, cells: pa.Array) -> Column:
    offsets, data = binary_parts(cells)
    sizes = np.diff(offsets)
    if fixed_cell(field) and (sizes == sizes[0]).all():
        rows = data[offsets[0] : offsets[-1]].reshape(len(cells), -1)
        first = decode_cell(field, rows[0].data)
        header = header_of(rows[0].data)
        # Equal lengths can hide a transposed shape, so the headers must be equal too.
        same_headers = (rows[:, : header.length] == rows[0, : header.length]).all()
        if same_headers and not header.fortran_order and header.dtype == first.dtype and first.size:
            return rows[:, header.length :].copy().view(first.dtype).reshape(len(cells), *first.shape)
    view, bounds = data.data, offsets.tolist()
    return stack(field, [decode_cell(field, view[bounds[i] : bounds[i + 1]]) for i in range(len(cells))])


def _decode_scalars(field: UnischemaField, cells: pa.Array) -> Column:
    # `to_numpy` would import pandas, which takes longer than the rest of a reader's start.
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    kind = kind_of(field.numpy_dtype)
    if kind in "USO":
        return np.fromiter(cells.to_pylist(), object, len(cells))
    start, stop = cells.offset, cells.offset + len(cells)
    data = cells.buffers()[1]
    if pa.types.is_boolean(cells.type):
        values = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")[start:]
    else:
        values = np.frombuffer(data, f"{_storage_kind(cells.type)}{cells.type.byte_width}", stop)[start:]
    if kind == "M":
        unit = {pa.date32(): "D", pa.date64(): "ms"}.get(cells.type) or cells.type.unit
        values = values.astype(f"datetime64[{unit}]")
    return values.astype(field.numpy_dtype)


def binary_parts(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a binary array: cell i is `data[offsets[i] : offsets[i + 1]]`."""
    _, offsets, data = cells.buffers()
    width = np.int64 if pa.types.is_large_binary(cells.type) else np.int32
    bounds = np.frombuffer(offsets, width, cells.offset + len(cells) + 1)[cells.offset :]
    return bounds, np.frombuffer(data or b"", np.uint8)


def _storage_kind(arrow_type: pa.DataType) -> str:
    if pa.types.is_floating(arrow_type):
        return "f"
    return "u" if pa.types.is_unsigned_integer(arrow_type) else "i"
