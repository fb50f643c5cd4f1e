"""The distinct values of a column of scalars, and which of them each row of a view has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from imgparquet._read.io.columns import Scalars, scalar_dtype
from imgparquet._read.io.loader import KeepingLoader, RowLoader
from imgparquet._read.views import View
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import OptionError

_NULL_KEY = 2**63
_MAX_VALUES = 1_000_000
_KEPT_ROWS = 2**22
_COUNTED_RANGE = 2**20  # integers that lie this close together are counted, which is quicker than sorting


class ValueScan(NamedTuple):
    values: list[Any]  # Python's, in the order found. A null or NaN is None.
    indices: np.ndarray  # of each row's value, in storage order


def scan_values(view: View, field: UnischemaField, use: str) -> ValueScan:
    known: defaultdict[Any, int] = defaultdict(count().__next__)
    # One array goes back to the system when it is freed, where many small ones would not.
    scanned, done = np.empty(len(view.rows), np.uint8), 0

    def indices_of(values: Iterable[Any]) -> np.ndarray:
        indices = np.fromiter(map(known.__getitem__, values), np.int32)
        if len(known) > _MAX_VALUES:
            raise OptionError(
                f"{use} takes a column of at most {_MAX_VALUES:,} distinct values, and {field.name!r} has more. "
                "Choose one that sorts the rows into classes or sources."
            )
        return indices.astype(np.min_scalar_type(len(known)))

    # A reader will want the column again, and finds a small one still there.
    kind = KeepingLoader if view.source.bounds[-1] <= _KEPT_ROWS else RowLoader
    with view.loader([field.name], kind) as loader:
        for groups in view.rows.scans(view.groups):
            if all(field.name in view.source.partition_of(group) for group in groups):
                shared = (as_scanned(field, view.source.partition_of(group)[field.name]) for group in groups)
                part = indices_of(shared).repeat(view.rows.counts[groups])
            else:
                loaded = loader.load(view.rows.rows_in_all(groups))
                values, indices = _listed(loaded.columns[field.name])
                part = indices_of(values)[indices]
            scanned = scanned.astype(part.dtype, copy=False)
            scanned[done : done + len(part)] = part
            done += len(part)
    return ValueScan(list(known), scanned)


def cut_into_scans(view: View, per_row: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the row groups of each of the view's scans, with their part of an array."""
    for groups in view.rows.scans(view.groups):
        yield groups, per_row[view.rows.firsts[groups[0]] : view.rows.firsts[groups[-1] + 1]]


def as_scanned(field: UnischemaField, value: Any) -> Any:
    """Return what a scan would give for this value."""
    if value is None or kind_of(field.numpy_dtype) not in "fM":
        return value
    with np.errstate(over="ignore"):
        stored = np.array(value).astype(field.numpy_dtype).item()
    return stored if stored == stored else None


def keys_of(field: UnischemaField, values: list[Any]) -> np.ndarray:
    """Return the integers by which a scan's values are hashed. None may not be among them."""
    return as_integers(Scalars(np.array(values, scalar_dtype(field))))


def as_integers(column: Any) -> np.ndarray:
    scalars: Scalars = column
    present = ~scalars.null_mask()
    values = scalars.values[present]
    keys = np.full(len(present), _NULL_KEY, np.uint64)
    if values.dtype == object:
        keys[present] = np.fromiter(map(_digest, values), np.uint64, len(values))
    elif values.dtype.kind == "f":
        # Adding zero makes -0.0 and 0.0 one key.
        keys[present] = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).view(np.uint64)
    else:
        keys[present] = values.astype(np.int64).view(np.uint64)
    return keys


def _digest(value: str | bytes | Decimal) -> int:
    return xxh3_64_intdigest(value if isinstance(value, bytes) else str(value).encode())


def _listed(column: Any) -> tuple[list[Any], Any]:
    """Return a list of values, perhaps with repeats, and the index into it that gives the column."""
    values, nulls = column.values, column.null_mask()
    if values.dtype.kind == "f":
        nulls = nulls | np.isnan(values)
    if nulls.any():
        present, inner = _listed(Scalars(values[~nulls]))
        indices = np.full(len(values), len(present))
        indices[~nulls] = np.arange(len(present))[inner]
        return [*present, None], indices
    if values.dtype == object or not len(values):
        return values.tolist(), slice(None)
    if values.dtype.kind in "iu" and values.min() >= 0 and values.max() < _COUNTED_RANGE:
        numbers = values.astype(np.intp, copy=False)
        is_there = np.bincount(numbers) > 0
        return np.flatnonzero(is_there).tolist(), (is_there.cumsum() - 1)[numbers]
    distinct, indices = np.unique(values, return_inverse=True)
    return distinct.tolist(), indices
