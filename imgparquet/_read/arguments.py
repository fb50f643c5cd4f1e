"""The columns and rows that users name, checked against a view."""

import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from imgparquet._read.io.columns import is_scalar
from imgparquet._read.views import View
from imgparquet._schema.unischema import UnischemaField, describe_field
from imgparquet._text import counted, some_of
from imgparquet.errors import ColumnError, OptionError, RowIndexError


def field_named(view: View, name: Any) -> UnischemaField:
    if not isinstance(name, str) or name not in view.columns:
        left_out = isinstance(name, str) and name in view.store.schema.fields
        advice = " An earlier select left it out." if left_out else ""
        raise ColumnError(
            f"There is no column {name!r}. The columns are {some_of(view.columns, 20)}.{advice}"
        )
    return view.store.schema.fields[name]


def scalar_field(view: View, name: Any, use: str) -> UnischemaField:
    field = field_named(view, name)
    if not is_scalar(field):
        raise OptionError(f"{use} needs a column of scalars, but {name!r} is {describe_field(field)}.")
    return field


def positions_of(indices: Any, size: int) -> np.ndarray:
    """Return a fresh array of positions from a slice, a mask or indices; from one index, a 0-d array."""
    if isinstance(indices, str):
        raise OptionError(f"Rows are indexed by number. For a column, use ds.select([{indices!r}])[:].")
    try:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(size))
        has_no_array = isinstance(indices, Iterable) and not hasattr(indices, "__array__")
        array = np.asarray(list(indices) if has_no_array else indices)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype == bool and array.ndim == 1:
        if len(array) != size:
            raise RowIndexError(f"The mask has {len(array):,} values, but there are {counted(size, 'row')}.")
        return np.flatnonzero(array)
    is_huge = array.dtype == object and all(type(index) is int for index in array.flat)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu" and not is_huge):
        raise OptionError(
            f"Expected a row's index, a slice, a list of indices or a mask, not {reprlib.repr(indices)}."
        )
    outside = np.asarray((array < -size) | (array >= size))
    if outside.any():
        raise RowIndexError(f"There is no row {array[outside][0]} in a dataset of {counted(size, 'row')}.")
    array = array.astype(np.int64)
    return np.where(array < 0, array + size, array)
