"""A view's rows or batches as named tuples, in the types that Petastorm returns."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from math import prod
from typing import Any

import numpy as np

from imgparquet._interop.array_codecs import ListCodec, SparkVectorCodec
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._read.threads import map_ahead
from imgparquet._schema.codecs import NdarrayCodec, ScalarCodec
from imgparquet._schema.decoding import Column
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import MissingExtraError, SchemaError, UserFunctionError
from imgparquet.petastorm.unischema import Unischema

_READ_BYTES = 2**22
_MOST_ROWS = 1024
_ROWS_TO_DECODE = 16
_EXACT_FLOAT_LIMIT = 2**53

Function = Callable[[Any], Any] | None


def row_pass(ds: Dataset, schema: Unischema, func: Function, **options: Any) -> Generator[tuple, None, None]:
    make, stored = schema._row_type()._make, ds.schema.fields
    if func is None:
        _check_has_fields(stored, schema)
        ds = ds.select(schema.fields)
        with ds.reader(batch_size=rows_per_read(ds), **options) as reader:
            for batch in reader:
                yield from map(make, zip(*(values_of(stored[n], batch[n]) for n in batch), strict=True))
        return

    def transform(row: dict[str, Any], _rng: object) -> Any:
        return func({name: value for name in row for value in values_of(stored[name], [row[name]])})

    with ds.reader(transform=transform, **options) as reader:
        for row in reader:
            _check_has_fields(row, schema)
            yield make([row[name] for name in schema.fields])


def batch_pass(
    ds: Dataset, schema: Unischema, func: Function, **options: Any
) -> Generator[tuple, None, None]:
    make = schema._row_type()._make

    def convert(batch: Any) -> tuple:
        if func is not None:
            batch = _transformed_columns(func, batch)
        _check_has_fields(batch, schema)
        return make(array_of(batch[name]) for name in schema.fields)

    with ds.reader(batch_size=max(map(len, view_of(ds).cut_by_row_group()), default=1), **options) as reader:
        threads = 0 if func is None else options["threads"]
        with closing(map_ahead(convert, reader, threads=threads, ahead=threads)) as batches:
            # A transform may drop all the rows of a batch.
            yield from (batch for batch in batches if len(batch[0]))


def _transformed_columns(func: Callable[[Any], Any], batch: dict[str, Any]) -> dict[str, np.ndarray]:
    frame = frame_of(batch)
    try:
        result = func(frame)
    except Exception as error:
        raise UserFunctionError(
            f"The TransformSpec's function raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(result, type(frame)):
        raise UserFunctionError(
            f"The TransformSpec's function must return a DataFrame, not {type(result).__name__}."
        )
    return {name: result[name].to_numpy(copy=True) for name in result.columns}


def _check_has_fields(found: Any, schema: Unischema) -> None:
    if missing := [name for name in schema.fields if name not in found]:
        raise SchemaError(
            f"The TransformSpec's result lacks {some_of(missing)}. Return them, or list them in removed_fields."
        )


def rows_per_read(ds: Dataset) -> int:
    """Return a batch size that is efficient and small in memory, for rows that are handed on one by one."""
    size = 1
    for field in ds.schema.fields.values():
        if None in field.shape or not isinstance(
            field.codec, ScalarCodec | NdarrayCodec | ListCodec | SparkVectorCodec
        ):
            return _ROWS_TO_DECODE
        size += (np.dtype(field.numpy_dtype).itemsize or 1024) * prod(side or 0 for side in field.shape)
    return min(_READ_BYTES // size + 1, _MOST_ROWS)


def values_of(field: UnischemaField, column: Iterable[Any]) -> Iterable[Any]:
    """Return a column's values for single rows, where text and bytes are NumPy scalars too."""
    if field.shape or kind_of(field.numpy_dtype) not in "US":
        return column
    return [None if value is None else field.numpy_dtype(value) for value in column]


def array_of(column: Column) -> np.ndarray:
    """Return one array: stacked if the values allow it, with NaN for a missing number, or else of objects."""
    if isinstance(column, np.ndarray) and column.dtype != object:
        return column
    values = list(column)
    present = [value for value in values if value is not None]
    if len(present) == len(values):
        if all(isinstance(value, str) for value in values):
            return np.array(values, str)
        if all(isinstance(v, np.ndarray | list | np.number | int | float) for v in values) and (
            len(set(map(np.shape, values))) == 1
        ):
            return np.array(values)
    elif present and all(map(_fits_a_float, present)):
        return np.array(values, present[0].dtype if isinstance(present[0], np.floating) else np.float64)
    return np.fromiter(values, object, len(values))


def frame_of(batch: dict[str, Column]) -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise MissingExtraError(
            "make_batch_reader gives a TransformSpec pandas DataFrames. Run: pip install pandas"
        ) from error

    def series(column: Column) -> np.ndarray:
        array = column if isinstance(column, np.ndarray) else array_of(column)
        return array if array.ndim == 1 else np.fromiter(array, object, len(array))

    return pd.DataFrame({name: series(column) for name, column in batch.items()})


def _fits_a_float(value: Any) -> bool:
    return isinstance(value, np.floating) or (
        isinstance(value, np.integer) and abs(int(value)) <= _EXACT_FLOAT_LIMIT
    )
