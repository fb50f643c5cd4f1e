"""Filters, predicates and shards, each as a view."""

from contextlib import suppress
from typing import Any

import numpy as np

from imgparquet._check import whole_number
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._schema.dtypes import kind_of
from imgparquet._text import counted
from imgparquet.errors import OptionError, UserFunctionError
from imgparquet.petastorm._values import frame_of, rows_per_read, values_of
from imgparquet.petastorm.errors import NoDataAvailableError
from imgparquet.petastorm.predicates import PredicateBase


def filtered(ds: Dataset, filters: Any) -> Dataset:
    return ds.where(_typed(ds, filters)) if filters else ds


def matching(ds: Dataset, predicate: Any, *, by_frame: bool) -> Dataset:
    """With `by_frame`, the predicate is first offered many rows at once, as in `make_batch_reader`."""
    if predicate is None:
        return ds
    if not isinstance(predicate, PredicateBase):
        raise OptionError(
            f"predicate must come from imgparquet.petastorm.predicates, or extend its PredicateBase: {predicate!r}."
        )
    inputs = ds.select(sorted(predicate.get_fields()))
    masks = [np.zeros(0, bool)]
    with inputs.reader(batch_size=rows_per_read(inputs)) as reader:
        for batch in reader:
            mask = _ask_of_frame(predicate, batch) if by_frame else None
            masks.append(_ask_of_rows(predicate, inputs, batch) if mask is None else mask)
    return ds.subset(np.concatenate(masks))


def shard(ds: Dataset, cur_shard: int | None, shard_count: int | None) -> Dataset:
    """Return rows that depend on no seed, since each process may have its own.

    Row groups are dealt out in turn, as Petastorm deals them, and then the shards are evened out.
    """
    if cur_shard is None and shard_count is None:
        return ds
    count, number = whole_number("shard_count", shard_count, 1), whole_number("cur_shard", cur_shard, 0)
    if number >= count:
        raise OptionError(f"cur_shard must be from 0 to {count - 1}, not {number}.")
    if len(ds) < count:
        raise NoDataAvailableError(f"{counted(len(ds), 'row')} cannot fill {counted(count, 'shard')}.")
    runs = view_of(ds).cut_by_row_group()
    start, stop = len(ds) * number // count, len(ds) * (number + 1) // count
    keep = np.zeros(len(ds), bool)
    for run in (run for turn in range(min(count, len(runs))) for run in runs[turn::count]):
        part = run[max(start, 0) : max(stop, 0)]
        keep[part.start : part.stop] = True
        start, stop = start - len(run), stop - len(run)
    return ds.subset(keep)


def _typed(ds: Dataset, filters: Any) -> Any:
    """Petastorm compares folder names in the filter's own type, so "1" and 1 both match `part=1`."""
    if not isinstance(filters, list | tuple):
        return filters
    if len(filters) != 3 or not isinstance(filters[0], str):
        return [_typed(ds, part) for part in filters]
    name, operator, value = filters
    if name in view_of(ds).snapshot.partition_by:
        convert: Any = {"i": int, "u": int, "U": str}.get(kind_of(ds.schema.fields[name].numpy_dtype))
        is_many = isinstance(value, list | tuple | set | frozenset)
        with suppress(ValueError):
            values = [
                convert(v) if convert and isinstance(v, str | int) else v
                for v in (value if is_many else [value])
            ]
            value = values if is_many else values[0]
    return name, operator, value


def _ask_of_frame(predicate: PredicateBase, batch: dict[str, Any]) -> np.ndarray | None:
    # One written for single values fails here, or gives one answer, and is then asked row by row.
    with suppress(Exception):
        frame = frame_of(batch)
        mask = np.asarray(predicate.do_include(frame))
        if mask.shape == (len(frame),) and mask.dtype == bool:
            return mask
    return None


def _ask_of_rows(predicate: PredicateBase, inputs: Dataset, batch: dict[str, Any]) -> np.ndarray:
    rows = zip(*map(values_of, inputs.schema.fields.values(), batch.values()), strict=True)
    try:
        return np.array([bool(predicate.do_include(dict(zip(batch, row, strict=True)))) for row in rows])
    except Exception as error:
        raise UserFunctionError(
            f"The predicate on {list(batch)} raised {type(error).__name__}: {error}"
        ) from error
