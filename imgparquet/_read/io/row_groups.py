"""A snapshot's row groups: where they lie, and getting their bytes by memory map or by range requests."""

import os
import sys
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from imgparquet._format.manifest import DataFile
from imgparquet._format.retiring import stat_either_name, under_either_name
from imgparquet._format.snapshot import Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._fs.mounts import is_safe_to_map
from imgparquet._fs.ranges import RangeFile
from imgparquet._fs.retry import with_retries
from imgparquet._read.io.cells import Mapped
from imgparquet._read.io.columns import RowSource
from imgparquet._read.io.layout import LENGTH_BYTES, Range
from imgparquet._read.order.tape import bounds_of
from imgparquet._read.threads import Pool
from imgparquet._schema.unischema import fixed_cell
from imgparquet.errors import DamagedDatasetError, ImgParquetError, NotFoundError, StorageError

if sys.platform != "win32":
    import resource

_REMEMBERED_BYTES = 2**28
_LEAST_ENTRY_BYTES = 2**15  # which also bounds the mappings that entries keep alive
_MAX_MAPPED_BYTES = 2**36  # page tables take 1/512 of what is mapped, and cannot be reclaimed
_SHARE_OF_ADDRESS_SPACE = 1 / 32
_LEAST_ROW_BYTES = 128  # a row's share of a window's own indices
# Fetching this much that nobody wants costs less than another request.
CELL_GAP = 2**17
_CHUNK_GAP = 2**10
_FRUGAL_WASTE = 0.25  # of the bytes that are wanted
FRUGAL_CELL_BYTES = 2**11  # smaller cells are never worth a request each


MakeFetcher = Callable[["RowGroups", Pool], "RemoteFetcher"]


class RowGroups(RowSource):
    """They are numbered through all files in order, and so are rows.

    `remote` makes the fetcher for remote files, where a cache has one of its own.
    """

    def __init__(self, folder: Folder, snapshot: Snapshot, remote: MakeFetcher | None = None) -> None:
        if snapshot.schema is None:
            raise NotFoundError(
                f"{folder.url_of()!r} holds no rows to read: no build has committed there. Build it again."
            )
        self.folder, self.snapshot, self.schema = folder, snapshot, snapshot.schema
        self.remote = remote
        # A mount of other storage counts as remote. Its files are asked, since they may be links.
        path = folder.local_path(snapshot.files[0].path if len(snapshot.files) else "")
        self.is_local = path is not None and is_safe_to_map(path)
        self.counts = snapshot.files.row_groups
        self.bounds = bounds_of(self.counts)
        self._recent = (os.getpid(), Recent())
        self.found_at: dict[str, str] = {}  # the files found to be retired, which saves a request each time

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, (self.folder, self.snapshot, self.remote)

    @property
    def recent(self) -> "Recent":
        if self._recent[0] != os.getpid():  # a fork may have copied its lock while held
            self._recent = (os.getpid(), Recent())
        return self._recent[1]

    @cached_property
    def file_bytes(self) -> int:
        return self.snapshot.files.bytes

    @property
    def is_worth_mapping(self) -> bool:
        """Whether the files should stay mapped from one epoch or reader to the next."""
        return self.is_local and self.file_bytes <= _MAX_MAPPED_BYTES

    @property
    def row_bytes(self) -> int:
        """About what a row takes in a window: its share of the files, or more if they are compressed."""
        stored = self.file_bytes // max(1, int(self.bounds[-1]))
        plain = sum(cell.data_bytes for field in self.schema.fields.values() if (cell := fixed_cell(field)))
        return max(stored, plain, _LEAST_ROW_BYTES)

    def can_map(self) -> bool:
        """Files are mapped whole, so under `ulimit -v` only those that are a small part of the limit."""
        limit = _address_space()
        return self.is_local and (limit is None or self.file_bytes <= limit * _SHARE_OF_ADDRESS_SPACE)

    def locate(self, group: int) -> tuple[DataFile, int]:
        """Return a row group's file, and its number in that file."""
        return self.snapshot.files.locate(group)

    @property
    def identity(self) -> str:
        return self.snapshot.id

    def row_ids(self, rows: np.ndarray) -> np.ndarray:
        return self.snapshot.row_ids(rows)

    def partition_of(self, group: int) -> dict[str, Any]:
        """Return the values that all rows of a row group share, and that take no reading."""
        return self.locate(group)[0].partition

    def home_of(self, row: int) -> tuple["RowGroups", int]:
        return self, row

    def name_row(self, row: int) -> str:
        file, _ = self.locate(int(self.groups_of(row)))
        return f"row {row} (in {self.folder.url_of(file.path)!r})"

    @contextmanager
    def reading(self, file: DataFile) -> Iterator[None]:
        """Turn a failure to read a data file into an error that names the file and the cause."""
        try:
            yield
        except NotFoundError as error:
            raise self._missing(file) from error
        except (OSError, ValueError, LookupError, pa.ArrowException) as error:
            is_ours = isinstance(error, ImgParquetError)
            if isinstance(error, MemoryError) or (is_ours and not isinstance(error, StorageError)):
                raise
            entry = stat_either_name(self.folder, file.path)
            if entry is None:
                raise self._missing(file) from error
            if is_ours and entry.size == file.size:
                raise
            cause = str(error).strip().rstrip(".")
            if entry.size != file.size:
                change = "truncated" if entry.size < file.size else "changed"
                cause = f"it was {change}, and has {entry.size:,} bytes instead of {file.size:,}"
            raise DamagedDatasetError(
                f"The data file {self.folder.url_of(file.path)!r} is damaged: {cause}. "
                "Restore it from a copy, or build the dataset again."
            ) from error

    def _missing(self, file: DataFile) -> NotFoundError:
        url = self.folder.url_of(file.path)
        latest = None if self.snapshot.is_foreign else latest_snapshot(self.folder)
        is_ended = latest is not None and latest.has_ended(self.snapshot.number)
        if latest and (is_ended or not (latest.keeps_history or file.path in latest.files.paths)):
            cause = "a purge, or a vacuum with keep_history, ended" if is_ended else "an overwrite replaced"
            return NotFoundError(
                f"The data file {url!r} is gone: {cause} snapshot {self.snapshot.number}. "
                f"Open the dataset again to read snapshot {latest.number}."
            )
        return NotFoundError(
            f"The data file {url!r} is missing. Restore it from a copy, or build the dataset again."
        )


class Want(NamedTuple):
    """A column chunk; or, given their starts and sizes, only some of its cells."""

    chunk: Range
    cells: tuple[np.ndarray, np.ndarray] | None = None
    is_frugal: bool = False  # more requests are better than many unwanted bytes


class Extents(NamedTuple):
    """Parts of one file, in ascending order."""

    starts: list[int]
    buffers: list[np.ndarray]


def _address_space() -> int | None:
    """Return the limit that `ulimit -v` has set, if any."""
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def map_file(path: str) -> np.ndarray:
    # Arrow's mapping outlives its descriptor, where Python's `mmap` would hold one open.
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8).view(Mapped)


class LocalFetcher:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._mapped: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()

    def read(self, file: DataFile, start: int, end: int) -> Any:
        return under_either_name(file.path, lambda name: self._folder.read(name, start, end))

    def stamp(self, file: DataFile) -> tuple[int, int]:
        """Return what changes when a file is replaced or repaired, so that nothing kept of it is used."""
        status = self._on_path(file, os.stat)
        # Touching a mapping beyond the end of a file that has shrunk since would kill the process.
        if status.st_size != file.size:
            raise ValueError("its size has changed")
        return status.st_ino, status.st_mtime_ns

    def fetch(self, file: DataFile, wants: list[Want]) -> Extents:
        mapped = self._mapped.get(file.path)
        if mapped is None:
            mapped = self._mapped[file.path] = self._on_path(file, map_file)
        if len(mapped) != file.size:
            raise ValueError("its size has changed")
        return Extents([0], [mapped])

    def for_arrow(self, file: DataFile, extents: Extents) -> pa.NativeFile:
        return pa.BufferReader(extents.buffers[0])

    def _on_path(self, file: DataFile, call: Callable[[str], Any]) -> Any:
        def attempt(name: str) -> Any:
            path = self._folder.path_of(name)
            return with_retries("read", path, lambda: call(path))

        return under_either_name(file.path, attempt)


class RemoteFetcher:
    takes_whole_chunks = False

    def __init__(self, source: RowGroups, requests: Pool) -> None:
        self._folder, self._snapshot, self._requests = source.folder, source.snapshot, requests
        self._found_at = source.found_at

    def stamp(self, file: DataFile) -> None:
        return None  # asking would cost a request

    def for_arrow(self, file: DataFile, extents: Extents) -> pa.NativeFile:
        return pa.PythonFile(_FetchedFile(self._folder, file, extents), "r")

    def read(self, file: DataFile, start: int, end: int) -> Any:
        def attempt(name: str) -> bytes:
            # The footer is read first. Past a file's end S3 answers with an error, but HDFS's driver panics.
            if end == file.size and self._folder.protocol not in ("s3", "s3a"):
                if (entry := self._folder.stat(name)) is None:
                    raise NotFoundError(f"{self._folder.url_of(name)!r} does not exist.")
                if entry.size != file.size:
                    raise ValueError("its size has changed")
            data = self._folder.read(name, start, end)
            if name != file.path:
                self._found_at[file.path] = name
            return data

        data = under_either_name(self._found_at.get(file.path, file.path), attempt)
        if len(data) != end - start:
            raise ValueError(f"bytes {start:,} to {end:,} came back as {len(data):,} bytes")
        return data

    def fetch(self, file: DataFile, wants: list[Want]) -> Extents:
        ranges = self._ranges(file, wants)
        # This thread fetches the longest: malloc keeps as much for each thread as it has ever held.
        longest = max(ranges, key=lambda part: part[1] - part[0])
        others = {
            one: self._requests.submit(partial(self.read, file, *one)) for one in ranges if one != longest
        }
        own = self.read(file, *longest)
        parts = [own if one == longest else others[one].result() for one in ranges]
        return Extents([start for start, _ in ranges], [_as_array(part) for part in parts])

    def _ranges(self, file: DataFile, wants: list[Want]) -> list[Range]:
        ranges = []
        for chunk, cells, is_frugal in wants:
            if cells is None:
                ranges.append(chunk)
            else:
                starts, ends = cells[0] - LENGTH_BYTES, cells[0] + cells[1]
                ranges += _coalesced(starts, ends, _frugal_gap(starts, ends) if is_frugal else CELL_GAP)
        starts, ends = np.array(ranges).T
        return _coalesced(starts, ends, _CHUNK_GAP)


AnyFetcher = LocalFetcher | RemoteFetcher


class _FetchedFile(RangeFile):
    """Shows Arrow the fetched parts of a remote file as if it were all there.

    Whatever else Arrow asks for is fetched then: for some old writers it reads past a chunk's end.
    """

    def __init__(self, folder: Folder, file: DataFile, extents: Extents) -> None:
        super().__init__(folder, file.path, file.size)
        self._extents = extents

    def read(self, size: int = -1) -> Any:
        position = self.tell()
        index = bisect_right(self._extents.starts, position) - 1
        start, buffer = position - self._extents.starts[index], self._extents.buffers[index]
        if size < 0 or not 0 <= start <= len(buffer) - size:
            return super().read(size)
        self.seek(position + size)
        return buffer[start : start + size].data


def _as_array(data: Any) -> np.ndarray:
    return data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)


def _frugal_gap(starts: np.ndarray, ends: np.ndarray) -> int:
    """Return the widest gap between cells to fetch along with them, if the narrower ones are fetched too."""
    wanted = int((ends - starts).sum())
    if wanted < FRUGAL_CELL_BYTES * len(starts):
        return CELL_GAP
    gaps = np.sort(np.sort(starts)[1:] - np.sort(ends)[:-1])
    too_wide = gaps[gaps.cumsum() > wanted * _FRUGAL_WASTE]
    return min(CELL_GAP, int(too_wide[0]) - 1) if len(too_wide) else CELL_GAP


def _coalesced(starts: np.ndarray, ends: np.ndarray, gap: int) -> list[Range]:
    """Join ranges that are equal or do not overlap, where at most `gap` bytes lie between them."""
    starts, ends = np.sort(starts), np.sort(ends)
    breaks = starts[1:] - ends[:-1] > gap
    return list(zip(starts[np.r_[True, breaks]].tolist(), ends[np.r_[breaks, True]].tolist(), strict=True))


class Recent:
    """The footers and column chunks used last, within a budget in bytes."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        size = max(size, _LEAST_ENTRY_BYTES)
        with self._lock:
            self._bytes += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = (value, size)
            while self._bytes > _REMEMBERED_BYTES and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]
