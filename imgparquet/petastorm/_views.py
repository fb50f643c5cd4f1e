"""From Petastorm's URLs, filters, predicates and shards to a Dataset."""

import os
from contextlib import suppress
from typing import Any

import numpy as np

from imgparquet._check import whole_number
from imgparquet._fs.folder import Folder, StorageOptions
from imgparquet._fs.urls import open_folder
from imgparquet._interop.opening import foreign_snapshot
from imgparquet._interop.picking import common_root, names_in
from imgparquet._read.dataset import Dataset, open_dataset, view_of
from imgparquet._read.io.cache import open_cache
from imgparquet._read.io.row_groups import RowGroups
from imgparquet._read.views import View
from imgparquet._schema.dtypes import kind_of
from imgparquet._text import counted
from imgparquet.errors import OptionError, UnsupportedError, UserFunctionError
from imgparquet.petastorm._tuples import frame_of, rows_per_read, values_of
from imgparquet.petastorm.errors import NoDataAvailableError
from imgparquet.petastorm.predicates import PredicateBase

_NO_CACHE_LIMIT = 2**50


def open_urls(
    given: Any,
    storage_options: StorageOptions,
    filesystem: Any,
    cache_type: str | None,
    cache_location: Any,
    cache_size_limit: int | None,
) -> Dataset:
    """Open a URL, or a list of files and folders as one dataset."""
    urls = list(given) if isinstance(given, list | tuple) else [given]
    if not urls:
        raise OptionError("The list of URLs is empty. Give at least one.")
    if filesystem is not None:
        if not hasattr(filesystem, "unstrip_protocol"):
            raise UnsupportedError(
                "filesystem= takes only an fsspec filesystem. Pass storage_options instead."
            )
        urls = [filesystem.unstrip_protocol(os.fspath(url)) for url in urls]
        storage_options = filesystem.storage_options
    if cache_type not in (None, "null", "local-disk"):
        raise OptionError(f"cache_type must be 'null' or 'local-disk', not {cache_type!r}.")
    if cache_type == "local-disk" and cache_location is None:
        raise OptionError("cache_type='local-disk' needs a folder in cache_location.")
    cache_dir = cache_location if cache_type == "local-disk" else None
    limit = whole_number("cache_size_limit", cache_size_limit or _NO_CACHE_LIMIT, 1)

    folders = [open_folder(url, storage_options) for url in urls]
    if len(urls) == 1 and (urls[0] is given or _is_folder(folders[0])):
        return open_dataset(
            urls[0], cache_dir=cache_dir, cache_mb=limit / 2**20, storage_options=storage_options
        )
    root = common_root(folders, "Make a reader for each.")
    snapshot = foreign_snapshot(root, names_in(root, folders))
    return Dataset(View.whole(RowGroups(root, snapshot, cache_dir and open_cache(cache_dir, limit))))


def _is_folder(folder: Folder) -> bool:
    entry = folder.stat()
    return entry is not None and entry.is_folder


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
    groups = view_of(ds).cut_by_row_group()
    start, stop = len(ds) * number // count, len(ds) * (number + 1) // count
    keep = np.zeros(len(ds), bool)
    for group in (group for first in range(min(count, len(groups))) for group in groups[first::count]):
        part = group[max(start, 0) : max(stop, 0)]
        keep[part.start : part.stop] = True
        start, stop = start - len(group), stop - len(group)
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
