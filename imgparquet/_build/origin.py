"""What every kind of source gives a build: slices of input, and a way to read one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil
from typing import Any, ClassVar

from imgparquet._build.chunk import Chunk, Rejection
from imgparquet._fs.folder import Folder
from imgparquet._schema.unischema import Hint
from imgparquet.errors import ImgParquetError, UserFunctionError

# More slices keep more cores busy, but each is a file that every reader has to open. So the first 16 come
# at a tenth of a second each, 64 at a second each, and past that they grow to a size that suits a Parquet
# file. The number of workers plays no part, so that a build gives the same files on any machine.
_FEW_SLICES, _SHORT_SLICE_SECONDS = 16, 0.1
_ENOUGH_SLICES, _SLICE_SECONDS = 64, 1
MAX_SLICE_BYTES = 256 * 2**20
_MAX_SLICE_SECONDS = 120
# What a user's function costs is unknown, so it is given this much per input.
_FUNCTION_SECONDS = 0.004


@dataclass(frozen=True)
class Request:
    """How the build wants its input cut."""

    num_slices: int | None = None
    has_functions: bool = False
    # Partition columns that reach the files unchanged. A listing that knows them puts equal keys together.
    group_by: tuple[str, ...] = ()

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
    ignored: int = 0  # listed, but not an input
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
