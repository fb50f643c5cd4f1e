"""The Source: lazy rows, with what is known of their schema."""

import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from imgparquet._build.chunk import Rejection
from imgparquet._build.origin import Listing, Origin, Request
from imgparquet._build.steps import Filter, FunctionStep, Map, Pipeline, Select, Step, has_map, join_pipeline
from imgparquet._dask.tasks import Box
from imgparquet._fs.folder import StorageOptions
from imgparquet._schema.original import EncodedCell
from imgparquet._text import counted
from imgparquet.errors import ImgParquetWarning, OptionError, SourceError

if TYPE_CHECKING:
    from dask.bag import Bag


class Source:
    """Lazy dict rows for `write_dataset`. Make one with `from_images`, `from_arrays` or their kin.

    Each method returns a new Source. A file that fails travels through as a rejection,
    so functions see only good rows.
    """

    def __init__(self, origin: Origin, steps: tuple[Step, ...] = ()) -> None:
        self._origin = origin
        self._steps = steps

    def map(self, fn: Callable[[dict[str, Any]], Mapping[str, Any]]) -> "Source":
        """Replace each row with `fn(row)`."""
        return self._then(Map("map", fn))

    def flat_map(self, fn: Callable[[dict[str, Any]], Iterable[Mapping[str, Any]]]) -> "Source":
        """Replace each row with the rows that `fn(row)` returns or yields."""
        return self._then(Map("flat_map", fn))

    def filter(self, fn: Callable[[dict[str, Any]], object]) -> "Source":
        """Keep the rows for which `fn(row)` is true."""
        return self._then(Filter("filter", fn))

    def select(self, columns: str | Sequence[str]) -> "Source":
        """Keep these columns, in this order."""
        return self._then(Select(column_names(columns, "select")))

    def join(
        self,
        table: Any,
        *,
        on: str,
        missing: str = "reject",
        many: bool = False,
        storage_options: StorageOptions = None,
    ) -> "Source":
        """Add the columns of the table's row whose key matches the column `on`.

        The table is a CSV, TSV, JSON Lines or Parquet file, a DataFrame or a Dataset. A row with no match is
        rejected, or as `missing` says. With `many`, all matching rows are gathered into arrays.
        """
        from imgparquet._build.join import join_step

        return self._then(
            join_step(table, on=on, missing=missing, many=many, storage_options=storage_options)
        )

    def to_bag(self) -> "Bag":
        """List the inputs, and return the good rows as a Dask bag. Rejections become warnings."""
        import dask.bag
        from dask import delayed

        listing = list_inputs(self, request_for(self._steps))
        for note in listing.notes:
            warnings.warn(note, ImgParquetWarning, stacklevel=2)
        _warn_of(listing.rejections)
        pipeline = delayed(Box(join_pipeline(listing, self._steps, {})[0]), name=uuid.uuid4().hex)
        return dask.bag.from_delayed([delayed(_good_rows)(pipeline, Box(part)) for part in listing.slices])

    def __repr__(self) -> str:
        steps = [getattr(step, "method", type(step).__name__.lower()) for step in self._steps]
        return (
            f"<Source: {', '.join([type(self._origin).__name__.strip('_').removesuffix('Origin'), *steps])}>"
        )

    def _then(self, step: Step) -> "Source":
        return Source(self._origin, (*self._steps, step))


def parts_of(source: Source) -> tuple[Origin, tuple[Step, ...]]:
    return source._origin, source._steps


def holders_in(source: Source) -> dict[str, Any]:
    holders = source._origin.holders()
    for number, step in enumerate(source._steps, 1):
        for name, value in step.holders().items():
            holders[f"{name} (step {number})" if name in holders else name] = value
    return holders


def list_inputs(source: Source, request: Request) -> Listing:
    listing = source._origin.list(request)
    notes = list(listing.notes)
    may_be_dropped = may_be_renamed = False
    for step in source._steps if listing.paths else ():
        may_be_dropped |= isinstance(step, FunctionStep)
        may_be_renamed |= isinstance(step, Map)
        try:
            found = step.review(listing.paths)
        except SourceError as error:
            if not may_be_dropped:
                raise
            notes.append(f"{error} Ignore this if a function before the join drops or renames those images.")
        else:
            notes += [] if may_be_renamed else found
    return replace(listing, notes=notes, paths=())


def request_for(
    steps: Sequence[Step], num_slices: int | None = None, partition_by: Sequence[str] = ()
) -> Request:
    has_functions = any(isinstance(step, FunctionStep) for step in steps)
    return Request(num_slices, has_functions, () if has_map(steps) else tuple(partition_by))


def column_names(columns: Any, option: str) -> tuple[str, ...]:
    names = tuple(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else (columns,)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise OptionError(f"{option} takes a column's name or a list of different names, not {columns!r}.")
    return tuple(map(str, names))


def _good_rows(pipeline: Box, part: Box) -> list[dict[str, Any]]:
    joined: Pipeline = pipeline.value
    chunks = list(joined.chunks(part.value))
    _warn_of([rejection for chunk in chunks for rejection in chunk.rejections])
    return [
        {
            name: np.asarray(value) if isinstance(value, EncodedCell) else value
            for name, value in row.values.items()
        }
        for chunk in chunks
        for row in chunk.rows()
    ]


def _warn_of(rejections: list[Rejection]) -> None:
    if rejections:
        path, reason = rejections[0]
        message = f"The bag leaves out {counted(len(rejections), 'input')}, such as {path!r}: {reason}"
        warnings.warn(message, ImgParquetWarning, stacklevel=3)
