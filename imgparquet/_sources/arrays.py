"""Rows from arrays in memory."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk, RowNames
from imgparquet._build.source import Listing, Origin, Request, Source
from imgparquet._digests.captured import details_of_lists
from imgparquet._digests.fingerprint import digest
from imgparquet._schema.original import own_copy
from imgparquet._schema.values import array_with_mask
from imgparquet.errors import SourceError

_SECONDS_PER_ROW = 2e-6
_SECONDS_PER_BYTE = 2e-9


def from_arrays(**columns: Any) -> Source:
    """Make one row per leading index. A column is an array, a tensor, or a list with one value per row."""
    if not columns:
        raise SourceError("from_arrays needs a column, as in from_arrays(image=images, label=labels).")
    arrays = {name: _as_column(name, column) for name, column in columns.items()}
    lengths = {name: len(column) for name, column in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise SourceError(f"from_arrays needs columns of one length, but their lengths are {lengths}.")
    return Source(ArraysOrigin(arrays))


@dataclass(frozen=True)
class ArraysOrigin(Origin):
    columns: dict[str, Any]

    def list(self, request: Request) -> Listing:
        count = len(next(iter(self.columns.values())))
        size = count and sum(count * getattr(column[0], "nbytes", 8) for column in self.columns.values())
        cuts = request.cut(
            count, seconds=count * _SECONDS_PER_ROW + size * _SECONDS_PER_BYTE, output_bytes=size
        )
        return Listing(
            slices=[(cut, {n: c[cut.start : cut.stop] for n, c in self.columns.items()}) for cut in cuts],
            read=partial(_read, copy=request.has_functions),
            fingerprint={"inputs": digest(self.columns)},
            details=details_of_lists(
                [c for c in self.columns.values() if isinstance(c, list) or c.dtype.hasobject]
            ),
            sizes=[len(cut) for cut in cuts],
            in_memory=True,
        )


def _as_column(name: str, column: Any) -> Any:
    if hasattr(column, "__array__"):
        try:
            column = array_with_mask(column)
        except (TypeError, RuntimeError) as error:  # a tensor on a GPU, or one that needs gradients
            raise SourceError(f"Column {name!r} cannot be read as an array: {error}") from None
    if (
        not isinstance(column, Sized)
        or isinstance(column, str | bytes | Mapping)
        or not getattr(column, "ndim", 1)
    ):
        raise SourceError(f"Column {name!r} must be an array or a list, not {type(column).__name__}.")
    return column if isinstance(column, np.ndarray) else list(column)  # type: ignore[call-overload]


def _read(part: tuple[range, dict[str, Any]], *, copy: bool) -> Iterator[Chunk]:
    numbers, columns = part
    chunk = Chunk.of_columns(columns, RowNames(numbers))
    return _own_rows(chunk) if copy else iter([chunk])


def _own_rows(chunk: Chunk) -> Iterator[Chunk]:
    """Yield a copy of each row, so that a function that works in place leaves the user's data alone."""
    for where, values in chunk.rows():
        yield Chunk.of_row(where, {name: own_copy(value) for name, value in values.items()})
