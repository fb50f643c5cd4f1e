"""From a column of values to a column of Parquet cells."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._schema.codecs import (
    WRITABLE_CODECS,
    CompressedImageCodec,
    ImageFileCodec,
    NdarrayCodec,
    options_of,
)
from imgparquet._schema.dtypes import arrow_scalar_type, cast_exactly, kind_of
from imgparquet._schema.npy import make_header
from imgparquet._schema.original import EncodedCell, original_bytes, untouched_cell
from imgparquet._schema.revision import file_for
from imgparquet._schema.unischema import UnischemaField, is_scalar
from imgparquet._schema.values import as_array, fit_array, is_masked_array, misfit, shape_fits
from imgparquet.errors import ImageError, SchemaError

# A Parquet page holds under 2 GiB, and a row group may end with one whole cell past its budget.
MAX_CELL_BYTES = 2**30


def arrow_field(field: UnischemaField) -> pa.Field:
    return pa.field(
        field.name, arrow_scalar_type(field.numpy_dtype) if is_scalar(field) else pa.binary(), field.nullable
    )


def encode_column(
    field: UnischemaField, values: Sequence[Any] | np.ndarray, wheres: Sequence[str]
) -> pa.Array:
    """Encode one value per row, in under 2 GiB in all. `wheres` is asked for a row's name only in an error.

    An array whose first axis is the rows gives the same cells as a list of those rows, but all at once.
    Arrow arrays are made from buffers, because `pa.array` imports pandas, which would slow each worker's start.
    """
    if isinstance(values, np.ndarray):
        if (cells := _encode_stack(field, values, wheres)) is not None:
            return cells
        values = list(values)  # Text goes this way too, and so does finding the row to blame.
    if NoneType not in set(map(type, values)):
        return _encode_present(field, values, wheres)
    is_present = np.array([value is not None for value in values])
    if not field.nullable:
        advice = "Give it a value, or declare the field with nullable=True."
        raise misfit(field, wheres[int(is_present.argmin())], "None", advice)
    present = np.flatnonzero(is_present).tolist()
    if not present:
        return pa.nulls(len(values), arrow_field(field).type)
    cells = _encode_present(field, [values[i] for i in present], [_Where(wheres, i) for i in present])
    positions = np.maximum(np.cumsum(is_present, dtype=np.int64) - 1, 0)
    buffers = [_bits(is_present), pa.py_buffer(positions)]
    return cells.take(pa.Array.from_buffers(pa.int64(), len(values), buffers))


@dataclass(slots=True)
class _Where:
    """A row's name, which is looked up when a message shows it."""

    wheres: Sequence[object]
    row: int

    def __str__(self) -> str:
        return str(self.wheres[self.row])


def _each(
    encode: Callable[..., Any], field: UnischemaField, values: Sequence[Any], wheres: Sequence[object]
) -> list[Any]:
    return [encode(field, value, _Where(wheres, row)) for row, value in enumerate(values)]


def _encode_stack(field: UnischemaField, stack: np.ndarray, wheres: Sequence[str]) -> pa.Array | None:
    """Return None unless the rows are plain, and all fit the field."""
    plain_kinds = "biufcM" if stack.ndim == 1 else "biufcMUS"
    if is_masked_array(stack) or not stack.size or not shape_fits(stack.shape[1:], field.shape):
        return None
    if stack.dtype.kind not in plain_kinds or not (is_scalar(field) or isinstance(field.codec, NdarrayCodec)):
        return None
    if (fitted := cast_exactly(np.asarray(stack), field.numpy_dtype)) is None:
        return None
    if is_scalar(field):
        return _primitives(field, fitted, wheres)
    header = make_header(fitted.dtype, fitted.shape[1:])
    cell_bytes = len(header) + fitted[:1].nbytes
    offsets = _offsets(field, np.full(len(fitted), cell_bytes), wheres)
    # Arrow's pool reuses its pages, where malloc hands them back after each row group and faults them in again.
    data = pa.allocate_buffer(len(fitted) * cell_bytes)
    cells = np.frombuffer(data, np.uint8).reshape(len(fitted), cell_bytes)
    cells[:, : len(header)] = np.frombuffer(header, np.uint8)
    cells[:, len(header) :].view(fitted.dtype).reshape(fitted.shape, copy=False)[...] = fitted
    return pa.Array.from_buffers(pa.binary(), len(cells), [None, offsets, data])


def _encode_present(field: UnischemaField, values: Sequence[Any], wheres: Sequence[object]) -> pa.Array:
    if is_scalar(field):
        return _encode_scalars(field, values, wheres)
    if isinstance(field.codec, NdarrayCodec):
        return _encode_ndarrays(field, values, wheres)
    cells = _each(_encode_cell, field, values, wheres)
    return _binary(field, cells, map(len, cells), wheres)


def _encode_ndarrays(field: UnischemaField, values: Sequence[Any], wheres: Sequence[object]) -> pa.Array:
    dtype = np.dtype(field.numpy_dtype)
    pieces: list[Any] = []
    sizes = []
    for row, value in enumerate(values):
        fits = type(value) is np.ndarray and value.dtype == dtype and value.shape == field.shape
        array = value if fits else fit_array(field, value, _Where(wheres, row))
        header = make_header(array.dtype, array.shape)
        pieces += header, array if array.flags.c_contiguous and dtype.kind != "M" else array.tobytes()
        sizes.append(len(header) + array.nbytes)
    return _binary(field, pieces, sizes, wheres)


def _encode_cell(field: UnischemaField, value: Any, where: object) -> bytes:
    codec, cell = field.codec, untouched_cell(value)
    if cell and _stores_alike(cell.field, field):
        if not shape_fits(cell.field.shape, field.shape):
            fit_array(field, value, where)
        return cell.data
    if not isinstance(codec, WRITABLE_CODECS):
        raise SchemaError(f"Field {field.name!r} has {codec}, which can only be read. Use NdarrayCodec.")
    try:
        if isinstance(codec, ImageFileCodec):
            return _own_file(field, codec, cell if cell and cell.field.codec._holds_files else value, where)
        return codec._encode(fit_array(field, value, where))
    except ImageError as error:
        raise misfit(field, where, "an image that cannot be stored", f"{error}") from None


def _stores_alike(first: UnischemaField, second: UnischemaField) -> bool:
    ours, theirs = first.codec, second.codec
    if isinstance(ours, CompressedImageCodec) and isinstance(theirs, CompressedImageCodec):
        ours = replace(ours, quality=theirs.quality)  # which plays no part in reading
    return ours == theirs and first.numpy_dtype == second.numpy_dtype


def _own_file(field: UnischemaField, codec: ImageFileCodec, value: Any, where: object) -> bytes:
    """Return the file that the value is, or came from. Only pixels that have none, or were changed, are encoded."""
    from imgparquet._images.decode import decode

    options = options_of(codec)
    if isinstance(value, EncodedCell):
        stored_by = value.field.codec
        first_layout = isinstance(stored_by, ImageFileCodec) and options_of(stored_by).first_layout
        data = file_for(options, value.data, replace(options, first_layout=first_layout), None)
        fit_array(field, decode(data, options).pixels, where)
        return data
    if isinstance(value, bytes):
        corrected = replace(options, first_layout=False)
        decoded = decode(value, corrected)
        fit_array(field, decoded.pixels, where)
        return file_for(options, value, corrected, decoded.revised)
    pixels = fit_array(field, value, where)
    if original := original_bytes(value, options):
        return original
    png = codec._encode(pixels)
    if not np.array_equal(codec._decode(memoryview(png), field.shape), pixels):
        found = f"pixels of shape {pixels.shape} that {codec} would read back differently"
        advice = 'For images that a function changes, use store="array" or "png", or leave keep_encoded out.'
        raise misfit(field, where, found, advice)
    return png


def _encode_scalars(field: UnischemaField, values: Sequence[Any], wheres: Sequence[object]) -> pa.Array:
    kind, types = kind_of(field.numpy_dtype), set(map(type, values))
    if kind in "US":
        cells = _plain_text(field, values, types) or _each(_encode_text, field, values, wheres)
        return _binary(field, cells, map(len, cells), wheres).view(arrow_scalar_type(field.numpy_dtype))
    if kind == "O":
        return pa.concat_arrays(_each(_encode_decimal, field, values, wheres))

    column = None
    if len(types) == 1 and issubclass(value_type := types.pop(), int | float | np.number):
        column = np.array(values)
        # Huge Python integers turn into floats or objects.
        intact = value_type is not int or column.dtype.kind in "iu"
        column = cast_exactly(column, field.numpy_dtype) if intact else None
    if column is None:
        column = np.array(_each(fit_array, field, values, wheres), field.numpy_dtype)
    return _primitives(field, column, wheres)


def _primitives(field: UnischemaField, column: np.ndarray, wheres: Sequence[object]) -> pa.Array:
    arrow_type, validity = arrow_scalar_type(field.numpy_dtype), None
    if column.dtype.kind == "M":
        if (is_missing := np.isnat(column)).any():
            if not field.nullable:
                raise misfit(field, wheres[int(is_missing.argmax())], "NaT", "Use None for a missing time.")
            validity = _bits(~is_missing)
        column = column.astype(np.int32 if arrow_type == pa.date32() else np.int64)
    # A copy is contiguous, and stays as it is when the caller fills its array again.
    data = _bits(column) if column.dtype == bool else pa.py_buffer(column.copy())
    return pa.Array.from_buffers(arrow_type, len(column), [validity, data])


def _plain_text(field: UnischemaField, values: Sequence[Any], types: set[type]) -> Sequence[bytes] | None:
    """Return the cells, if no value needs a closer look."""
    if field.numpy_dtype is np.bytes_:
        return values if types <= {bytes, np.bytes_} else None
    try:
        return list(map(str.encode, values))
    except (TypeError, UnicodeEncodeError):
        return None


def _encode_text(field: UnischemaField, value: Any, where: object) -> bytes:
    is_text = field.numpy_dtype is np.str_
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    # NumPy would drop trailing zero bytes, so plain text and bytes never pass through it.
    if not isinstance(value, str if is_text else bytes):
        value = fit_array(field, value, where).item()
    try:
        return value.encode() if is_text else value
    except UnicodeEncodeError:
        raise misfit(field, where, f"{value!r}, which is not valid Unicode", "Store it as bytes.") from None


def _encode_decimal(field: UnischemaField, value: Any, where: object) -> pa.Array:
    try:
        return pa.array([as_array(value, field.name, where).item()], arrow_scalar_type(field.numpy_dtype))
    except (pa.ArrowException, TypeError):
        advice = "Give a Decimal with at most 20 digits before the point and 18 after it."
        raise misfit(field, where, repr(value), advice) from None


def _binary(
    field: UnischemaField, pieces: Sequence[Any], sizes: Iterable[int], wheres: Sequence[object]
) -> pa.Array:
    cell_bytes = np.fromiter(sizes, np.int64)
    buffers = [None, _offsets(field, cell_bytes, wheres), pa.py_buffer(b"".join(pieces))]
    return pa.Array.from_buffers(pa.binary(), len(cell_bytes), buffers)


def _offsets(field: UnischemaField, cell_bytes: np.ndarray, wheres: Sequence[object]) -> pa.Buffer:
    if (largest := cell_bytes.max(initial=0)) > MAX_CELL_BYTES:
        advice = "A cell holds at most 1 GiB. Cut the value into tiles."
        raise misfit(field, wheres[int(cell_bytes.argmax())], f"{largest:,} bytes", advice)
    ends = np.cumsum(np.append(0, cell_bytes))
    if ends[-1] >= 2**31:
        raise OverflowError(f"{ends[-1]:,} bytes of {field.name!r} are too many to encode at once.")
    return pa.py_buffer(ends.astype(np.int32))


def _bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
