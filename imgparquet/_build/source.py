"""The Source, which is lazy rows, and what its Origin gives a build: slices of input, and a way to read one."""

import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from imgparquet._build.chunk import Chunk, Rejection
from imgparquet._build.known import Known, StampsIn
from imgparquet._build.rejections import Rejections
from imgparquet._build.scratch import ScratchSpace
from imgparquet._build.steps import Filter, FunctionStep, Map, Pipeline, Select, Step, has_map, join_pipeline
from imgparquet._dask.tasks import Box
from imgparquet._fs.folder import Folder, StorageOptions
from imgparquet._schema.original import EncodedCell
from imgparquet._schema.unischema import Hint
from imgparquet._text import counted
from imgparquet.errors import ImgParquetError, ImgParquetWarning, OptionError, SourceError, UserFunctionError

# More slices keep more cores busy, but each is a file that every reader has to open. So the first 16 come
# at a tenth of a second each, 64 at a second each, and past that they grow to a size that suits a Parquet
# file. The number of workers plays no part, so that a build gives the same files on any machine.
_FEW_SLICES, _SHORT_SLICE_SECONDS = 16, 0.1
_ENOUGH_SLICES, _SLICE_SECONDS = 64, 1
MAX_SLICE_BYTES = 256 * 2**20
_MAX_SLICE_SECONDS = 120
# What a user's function costs is unknown, so it is given this much per input.
_FUNCTION_SECONDS = 0.004

if TYPE_CHECKING:
    from dask.bag import Bag


@dataclass(frozen=True)
class Request:
    """How the build wants its input cut."""

    num_slices: int | None = None
    has_functions: bool = False
    # Partition columns that reach the files unchanged. A listing that knows them puts equal keys together.
    group_by: tuple[str, ...] = ()
    # With `skip_existing`, what a listing may leave out before it is fetched. The build filters the rest.
    known: Known | None = None
    scratch: ScratchSpace | None = None  # without it, a listing is made in this process, however large

    def cut(self, count: int, *, seconds: float, output_bytes: float) -> list[range]:
        """Cut `count` inputs into slices, given rough totals of their CPU time and stored size."""
        seconds += count * _FUNCTION_SECONDS * self.has_functions
        short_slices = _ENOUGH_SLICES if self.has_functions else _FEW_SLICES  # a function may be far slower
        wanted = self.num_slices or max(
            min(ceil(seconds / _SHORT_SLICE_SECONDS), short_slices),
            min(ceil(seconds / _SLICE_SECONDS), _ENOUGH_SLICES),
            ceil(output_bytes / MAX_SLICE_BYTES),
            ceil(seconds / _MAX_SLICE_SECONDS),
        )
        slices = max(1, min(wanted, count))
        return [range(*ends) for ends in pairwise(count * index // slices for index in range(slices + 1))]


@dataclass(frozen=True)
class Listing:
    # Each goes to one task, so it pickles small: a range, say. A pyarrow Table is spooled to storage
    # and given back to `read`, and a Dask Delayed is computed first.
    slices: Iterable[Any]
    # Runs on workers and accounts for each input. It is sent once per worker, so it may be large.
    read: Callable[[Any], Iterable[Chunk]]
    # Digests that a resume compares, under plural names for its message: "inputs", "labels", "image options".
    fingerprint: dict[str, str]
    sizes: list[int] | None = None  # inputs per slice, where known; the progress bar counts them
    details: dict[str, str] = field(default_factory=dict)  # more digests; see `resume.Fingerprint`
    is_recognizable: bool = True  # the same inputs would get the same fingerprint
    hints: dict[str, Hint] = field(default_factory=dict)
    rejections: list[Rejection] = field(default_factory=list)  # listed, but in no slice
    stored_rejections: Rejections = field(default_factory=Rejections)  # the same, if tasks have listed
    ignored: int = 0  # listed, but not an input
    filtered: int = 0  # listed, but `Request.known`, and so in no slice
    stamps_in: StampsIn | None = None  # for the inputs that tasks reject
    notes: list[str] = field(default_factory=list)  # sentences for the user; each becomes a warning
    grouped: bool = False  # rows with equal `group_by` values are adjacent
    needs: list[Folder] = field(default_factory=list)  # a file or folder that workers must be able to see
    paths: Sequence[str] = ()  # the `path` of every row, where the listing knows it
    in_turn: bool = False  # the slices can be read only in this process, one after another
    in_memory: bool = False  # the data is in this process, so threads beat sending it to others


class Origin(ABC):
    """Where a Source's rows come from. It checks its options when made, and touches storage in `list`."""

    # Whether a slow listing means much work for other processes, which may then start meanwhile.
    lists_many_files: ClassVar[bool] = False

    @abstractmethod
    def list(self, request: Request) -> Listing: ...

    def holders(self) -> dict[str, Any]:
        """Return the user's objects that make the rows, under names for a resume's messages."""
        return {}

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Return a context for the tasks, if the user's code runs where they cannot catch its errors."""
        return nullcontext()


@contextmanager
def computing(collection: str) -> Iterator[None]:
    """A Dask collection's own functions run before our task does, so their errors arrive as they were raised."""
    try:
        yield
    except ImgParquetError:
        raise
    except Exception as error:
        raise UserFunctionError(f"Computing {collection} raised {type(error).__name__}: {error}") from error


def numbered_partitions(collection: Any) -> list[Any]:
    """Return a slice for each partition of a Dask collection: its number, and its contents."""
    from dask import delayed

    return [delayed(_pair)(number, part) for number, part in enumerate(collection.to_delayed())]


def _pair(number: int, contents: Any) -> tuple[int, Any]:
    return number, contents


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
        pipeline = delayed(
            Box(join_pipeline(listing.read, listing.hints, self._steps, {})[0]), name=uuid.uuid4().hex
        )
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
    if any(step.reviews_paths for step in source._steps):
        request = replace(request, scratch=None)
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
