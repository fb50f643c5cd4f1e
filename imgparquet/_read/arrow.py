"""A dataset's decoded values as Arrow, with arrays as nested lists."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._schema.decoding import Column
from imgparquet._schema.dtypes import arrow_scalar_type, dtype_name, kind_of
from imgparquet._schema.roles import may_be_image
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import UnsupportedError

_BATCH_BYTES = 2**24
_MAX_BATCH_ROWS = 2**15
_WINDOW_MB = 64
# What is assumed of a size that varies. A batch that proves far larger is cut, since offsets have 32 bits.
_TEXT_BYTES, _ANY_LENGTH, _ANY_SIDE = 256, 64, 512
_MAX_BATCH_VALUES = 2**27


def record_batches(
    fields: list[UnischemaField], rows: int, reader_for: Callable[..., Any]
) -> pa.RecordBatchReader:
    schema = pa.schema({field.name: nested(_value_type(field), field) for field in fields})
    batch_size = min(_BATCH_BYTES // max(1, sum(map(_usual_bytes, fields))) + 1, _MAX_BATCH_ROWS)

    def batches() -> Iterator[pa.RecordBatch]:
        if rows:
            with reader_for(batch_size=batch_size, window_mb=_WINDOW_MB) as reader:
                for batch in reader:
                    yield from _converted([batch[name] for name in schema.names], schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def nested(value_type: pa.DataType, field: UnischemaField) -> pa.DataType:
    """Return the type with a list for each of the field's dimensions."""
    for _ in field.shape:
        value_type = pa.list_(value_type)
    return value_type


def to_arrow_column(values: Column, target: pa.DataType) -> pa.Array:
    """Convert a batch's column, without making an object of every number."""
    if not pa.types.is_list(target):
        return _scalars(values, target)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        count, length, *rest = values.shape
        offsets, absent = np.arange(count + 1) * length, None
        inner: Column = values.reshape(count * length, *rest)
    else:
        offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
        absent = pa.array([value is None for value in values], pa.bool_())
        filled = [value for value in values if value is not None and len(value)]
        if len({(value.dtype.kind, value.shape[1:]) for value in filled}) > 1:
            items = pa.concat_arrays([to_arrow_column(value, target.value_type) for value in filled])
            return pa.ListArray.from_arrays(offsets, items, target, mask=absent)
        inner = np.concatenate(filled) if filled else []
    return pa.ListArray.from_arrays(offsets, to_arrow_column(inner, target.value_type), target, mask=absent)


def _scalars(values: Column, target: pa.DataType) -> pa.Array:
    if all(value is None for value in values):
        return pa.nulls(len(values), target)
    if pa.types.is_temporal(target):  # Arrow reads a list of NumPy dates only as an array
        return pa.array(np.array(values, "datetime64")).cast(target)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return pa.array(values).cast(target)
    items = [value.item() if isinstance(value, np.generic | np.ndarray) else value for value in values]
    if any(isinstance(item, complex) for item in items):
        items = [None if item is None else (item.real, item.imag) for item in items]
    return pa.array(items, pa.float32() if target == pa.float16() else target).cast(target)


def _converted(columns: list[Column], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    if (half := len(columns[0]) // 2) and sum(map(_count_values, columns)) > _MAX_BATCH_VALUES:
        for rows in (slice(half), slice(half, None)):
            yield from _converted([column[rows] for column in columns], schema)
    else:
        yield pa.record_batch(list(map(to_arrow_column, columns, schema.types)), schema=schema)


def _count_values(value: Any) -> int:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return sum(map(_count_values, value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "size", 1)


def _value_type(field: UnischemaField) -> pa.DataType:
    dtype = field.numpy_dtype
    if dtype in (np.longdouble, np.clongdouble):
        raise UnsupportedError(
            f"Column {field.name!r} is {dtype_name(dtype)}, which Arrow has no type for. Leave it out with select()."
        )
    if kind_of(dtype) == "c":
        return pa.struct(dict.fromkeys(("real", "imag"), pa.from_numpy_dtype(np.finfo(dtype).dtype)))
    return pa.float32() if dtype is np.float16 else arrow_scalar_type(dtype)  # SQL has no half floats


def _usual_bytes(field: UnischemaField) -> int:
    is_picture = may_be_image(field) and field.shape.count(None) > 1
    count = prod((_ANY_SIDE if is_picture else _ANY_LENGTH) if size is None else size for size in field.shape)
    return count * (np.dtype(field.numpy_dtype).itemsize or _TEXT_BYTES)
