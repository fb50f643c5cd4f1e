"""Large input files, plain or compressed, handed to tasks in pieces.

A task fetches the pieces of a plain file itself. A compressed file can only be read from its start,
so it is unpacked once, into a temporary file, and its pieces travel with their slice.
"""

import io
import weakref
from collections.abc import Iterable, Iterator, Sequence
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from imgparquet._build.source import Request
from imgparquet._fs.compression import DAMAGE, decompressed
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.ranges import RangeFile
from imgparquet._fs.retry import temporary_file_error
from imgparquet._schema.buffers import bytes_column, number_column, numbers_in
from imgparquet._sources.fetching import read_exactly
from imgparquet.errors import ImgParquetError, NotFoundError, SourceError

_BLOCK_BYTES = 2**20
_REQUEST_BYTES = 8 * 2**20
# A slice that travels is held in memory. Only `num_files` makes larger ones.
_MAX_TRAVELLING_BYTES = 300 * 2**20
_WORTH_PROCESSES_SECONDS = 2


class FilePiece(NamedTuple):
    file: int  # its place among the inputs
    start: int  # offsets count uncompressed bytes
    end: int
    first: int  # the number of its first row or line


Contents = Iterator[tuple[FilePiece, bytes]]


def entry_of(place: Folder) -> Entry:
    entry = place.stat()
    if entry is None:
        raise NotFoundError(f"{place.url_of()!r} does not exist. Check the path.")
    return entry


def copying_seconds(rows: int, size: int) -> float:
    """Estimate the CPU time of writing rows that need no decoding."""
    return rows * 3e-6 + size * 2e-9


def suits_threads(request: Request, seconds: float) -> bool:
    return seconds < _WORTH_PROCESSES_SECONDS and not request.has_functions


class InputFiles:
    """The listing's side: it reads files in order, then packs slices."""

    def __init__(self, files: Sequence[tuple[Folder, Entry]]) -> None:
        self.places = [place for place, _ in files]
        self.sizes = [entry.size for _, entry in files]
        self.identity = [(place.url_of(), entry.size, entry.modified) for place, entry in files]
        self._scratch: IO[bytes] | None = None
        self._scratch_start: dict[int, int] = {}

    def blocks(self, file: int) -> Iterator[bytes]:
        """Yield a file's uncompressed bytes. Finish with one file before starting the next."""
        buffered = io.BufferedReader(_ExactRanges(self.places[file], "", self.sizes[file]), _REQUEST_BYTES)
        stream = decompressed(buffered, buffered.peek())
        offset = 0
        with stream:
            while block := self._next_block(file, stream, offset):
                if stream is not buffered:
                    self._keep(file, block)
                offset += len(block)
                yield block

    def is_compressed(self, file: int) -> bool:
        return file in self._scratch_start

    def read(self, piece: FilePiece) -> bytes:
        if self._scratch is None or not self.is_compressed(piece.file):
            return read_exactly(self.places[piece.file], piece.start, piece.end)
        self._scratch.seek(self._scratch_start[piece.file] + piece.start)
        return self._scratch.read(piece.end - piece.start)

    def needed_by_workers(self) -> list[Folder]:
        return [place for file, place in enumerate(self.places) if not self.is_compressed(file)][:1]

    def pack(self, slices: list[list[FilePiece]], request: Request) -> tuple[Iterable[Any], bool]:
        """Return a listing's slices, which `contents` opens, and whether they must be read in turn."""
        if self._scratch is None:
            return slices, False
        largest = max(sum(p.end - p.start for p in part if self.is_compressed(p.file)) for part in slices)
        if request.num_slices and largest > _MAX_TRAVELLING_BYTES:
            # Only this process has the unpacked file.
            return (((piece, self.read(piece)) for piece in part) for part in slices), True
        return map(self._table, slices), False

    def _table(self, part: list[FilePiece]) -> pa.Table:
        """Return a row for each piece, with its bytes if no task could fetch them."""
        cells = [
            bytes_column([self.read(piece) if self.is_compressed(piece.file) else b""]) for piece in part
        ]
        numbers = map(number_column, np.array(part, np.int64).T)
        return pa.Table.from_arrays([*numbers, pa.chunked_array(cells)], [*FilePiece._fields, "data"])

    def _next_block(self, file: int, stream: IO[bytes], offset: int) -> bytes:
        try:
            return stream.read(_BLOCK_BYTES)
        except ImgParquetError:
            raise
        except DAMAGE as error:
            raise SourceError(
                f"{self.places[file].url_of()!r} is damaged or cut short: unpacking it failed after "
                f"offset {offset:,} ({error}). Download or compress it again."
            ) from None

    def _keep(self, file: int, block: bytes) -> None:
        try:
            if self._scratch is None:
                self._scratch = TemporaryFile(prefix="imgparquet-")  # noqa: SIM115
                weakref.finalize(self, self._scratch.close)
            self._scratch_start.setdefault(file, self._scratch.seek(0, io.SEEK_END))
            self._scratch.write(block)
            self._scratch.flush()
        except OSError as error:
            raise temporary_file_error(error) from error


def contents(places: Sequence[Folder], part: Any) -> Contents:
    """Yield each piece of a packed slice with its bytes."""
    if isinstance(part, Iterator):
        return part
    if isinstance(part, pa.Table):
        pieces = map(FilePiece, *(numbers_in(part, name).tolist() for name in FilePiece._fields))
        cells = (cell.as_py() for cell in part["data"])
    else:
        pieces, cells = part, (b"" for _ in part)
    return (
        (piece, data or read_exactly(places[piece.file], piece.start, piece.end))
        for piece, data in zip(pieces, cells, strict=True)
    )


class _ExactRanges(RangeFile):
    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        end = self.seek(min(start + size, self._size) if size >= 0 else self._size)
        return read_exactly(self._folder, start, end) if end > start else b""
