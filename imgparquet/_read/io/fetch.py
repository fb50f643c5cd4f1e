"""Getting a data file's bytes: by memory map, by range requests, or through the cache."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from imgparquet._format.manifest import DataFile
from imgparquet._fs.folder import Folder
from imgparquet._fs.retry import with_retries
from imgparquet._read.io.layout import LENGTH_BYTES, Range
from imgparquet._read.workers import Pool

if TYPE_CHECKING:
    from imgparquet._read.io.cache import Cache

# Fetching this much that nobody wants costs less than another request.
_CELL_GAP = 2**17
_CHUNK_GAP = 2**10


class Want(NamedTuple):
    """A column chunk; or, given their starts and sizes, only some of its cells."""

    chunk: Range
    cells: tuple[np.ndarray, np.ndarray] | None = None


class Extents(NamedTuple):
    """Parts of one file, in ascending order."""

    starts: list[int]
    buffers: list[np.ndarray]


def map_file(path: str) -> np.ndarray:
    # Arrow's mapping outlives its descriptor, where Python's `mmap` would hold one open.
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


class LocalFetcher:
    is_mapped = True

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._mapped: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()

    def read(self, file: DataFile, start: int, end: int) -> Any:
        return self._folder.read(file.path, start, end)

    def stamp(self, file: DataFile) -> tuple[int, int]:
        """Return what changes when a file is replaced or repaired, so that nothing kept of it is used."""
        path = self._folder.path_of(file.path)
        status = with_retries("read", path, lambda: os.stat(path))
        # Touching a mapping beyond the end of a file that has shrunk since would kill the process.
        if status.st_size != file.size:
            raise ValueError("its size has changed")
        return status.st_ino, status.st_mtime_ns

    def fetch(self, file: DataFile, wants: list[Want]) -> Extents:
        mapped = self._mapped.get(file.path)
        if mapped is None:
            path = self._folder.path_of(file.path)
            mapped = self._mapped[file.path] = with_retries("read", path, lambda: map_file(path))
        if len(mapped) != file.size:
            raise ValueError("its size has changed")
        return Extents([0], [mapped])


class RemoteFetcher:
    is_mapped = False

    def __init__(self, folder: Folder, requests: Pool) -> None:
        self._folder, self._requests = folder, requests

    def read(self, file: DataFile, start: int, end: int) -> Any:
        # The footer is read first. Past a file's end S3 answers with an error, but HDFS's driver panics.
        asks_size = end == file.size and self._folder.protocol not in ("s3", "s3a")
        if asks_size and getattr(self._folder.stat(file.path), "size", None) != file.size:
            raise ValueError("its size has changed")
        data = self._folder.read(file.path, start, end)
        if len(data) != end - start:
            raise ValueError(f"bytes {start:,} to {end:,} came back as {len(data):,} bytes")
        return data

    def fetch(self, file: DataFile, wants: list[Want]) -> Extents:
        ranges = self._ranges(wants)
        parts = self._requests.map(lambda part: self.read(file, *part), ranges)
        return Extents([start for start, _ in ranges], [np.frombuffer(part, np.uint8) for part in parts])

    def _ranges(self, wants: list[Want]) -> list[Range]:
        ranges = []
        for chunk, cells in wants:
            if cells is None:
                ranges.append(chunk)
            else:
                ranges += _coalesced(cells[0] - LENGTH_BYTES, cells[0] + cells[1], _CELL_GAP)
        starts, ends = np.array(ranges).T
        return _coalesced(starts, ends, _CHUNK_GAP)


class CachedFetcher(RemoteFetcher):
    """Fetches whole column chunks, so that any later choice of rows finds them."""

    is_mapped = True

    def __init__(self, folder: Folder, requests: Pool, cache: "Cache", snapshot_id: str) -> None:
        super().__init__(folder, requests)
        self._cache, self._snapshot_id = cache, snapshot_id

    def read(self, file: DataFile, start: int, end: int) -> Any:
        key = f"{self._folder.url} {file.path} {file.checksum or self._snapshot_id} {start} {end}"
        return self._cache.get(key, lambda: RemoteFetcher.read(self, file, start, end))

    def _ranges(self, wants: list[Want]) -> list[Range]:
        return sorted({want.chunk for want in wants})


def _coalesced(starts: np.ndarray, ends: np.ndarray, gap: int) -> list[Range]:
    """Join ranges that are equal or do not overlap, where at most `gap` bytes lie between them."""
    starts, ends = np.sort(starts), np.sort(ends)
    breaks = starts[1:] - ends[:-1] > gap
    return list(zip(starts[np.r_[True, breaks]].tolist(), ends[np.r_[breaks, True]].tolist(), strict=True))
