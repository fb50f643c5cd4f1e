"""Our columns in the types that Petastorm returns."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from imgparquet._interop.array_codecs import ListCodec, SparkVectorCodec
from imgparquet._read.dataset import Dataset
from imgparquet._schema.codecs import NdarrayCodec, ScalarCodec
from imgparquet._schema.decoding import Column
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import MissingExtraError

_READ_BYTES = 2**22
_MOST_ROWS = 1024
_ROWS_TO_DECODE = 16
_EXACT_FLOAT_LIMIT = 2**53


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
