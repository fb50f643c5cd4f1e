"""Rows from a pandas or Dask DataFrame. Only its own methods are called, so pandas is never imported here."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk, Doubt, RowNames
from imgparquet._build.source import Listing, Origin, Request, computing, numbered_partitions
from imgparquet._sources.arrays import ArraysOrigin
from imgparquet._text import some_of
from imgparquet.errors import SourceError

# How an array begins once Dask has made text of it: numbers with no commas between them.
_PRINTED = re.compile(r"\[+ *-?[0-9.]+ +-?[0-9.]+[] ]")


def frame_origin(frame: Any) -> Origin:
    names = [*frame.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SourceError(f"The DataFrame has several columns named {some_of(repeated)}. Rename them.")
    if not names or not all(isinstance(name, str) for name in names):
        raise SourceError(
            f"The DataFrame's columns must be named by text, but they are {names!r:.200}. "
            "Name them, as with frame.rename(columns=str)."
        )
    return _DaskFrame(frame) if hasattr(frame, "to_delayed") else ArraysOrigin(_columns_of(frame))


@dataclass(frozen=True)
class _DaskFrame(Origin):
    frame: Any

    def list(self, request: Request) -> Listing:
        from dask.base import tokenize

        frame = self.frame.repartition(npartitions=request.num_slices) if request.num_slices else self.frame
        return Listing(numbered_partitions(frame), _read_partition, {"inputs": tokenize(self.frame)})

    def holders(self) -> dict[str, Any]:
        # Its token covers neither the code of an imported function nor the globals that it uses.
        return {"the DataFrame": dict(self.frame.dask)}

    def explaining_errors(self) -> AbstractContextManager[None]:
        return computing("the DataFrame")


def _read_partition(part: tuple[int, Any]) -> Iterator[Chunk]:
    number, frame = part
    chunk = Chunk.of_columns(
        _columns_of(frame), RowNames(range(len(frame)), suffix=f" of partition {number}")
    )
    doubts = [
        Doubt(
            chunk.wheres[0],
            f"{name!r} is text that looks like a printed array. Dask makes text of such columns, "
            "unless dask.config.set({'dataframe.convert-string': False}) comes first",
        )
        for name, values in chunk.columns.items()
        if len(values) and isinstance(values[0], str) and _PRINTED.match(values[0])
    ]
    yield replace(chunk, doubts=doubts)


def _columns_of(frame: Any) -> dict[str, Any]:
    """A named index is data, such as the key of a `groupby`. One with no name only counts the rows."""
    levels = [name for name in frame.index.names if isinstance(name, str) and name not in frame.columns]
    return {name: _values_of(frame.index.get_level_values(name)) for name in levels} | {
        name: _values_of(frame[name]) for name in frame.columns
    }


def _values_of(column: Any) -> Any:
    """Return an array, or a list with None for each missing value. NaN among floats is a value."""
    if getattr(column.dtype, "tz", None):
        column = column.array.tz_convert(None)  # to UTC
    if isinstance(column.dtype, np.dtype) and not column.dtype.hasobject:
        return column.to_numpy()
    is_missing = np.asarray(column.isna())
    present = iter(column[~is_missing].to_numpy())
    return [None if missing else next(present) for missing in is_missing.tolist()]
