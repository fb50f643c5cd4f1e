"""The fetch stage: listed files, the Arrow columns in which they reach a task, and how it gets their bytes."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from imgparquet._fs.folder import Folder
from imgparquet._fs.walking import TreeWalk
from imgparquet._read.threads import map_ahead
from imgparquet._schema.buffers import bytes_column, cells_in, number_column, numbers_in
from imgparquet.errors import ImageError, ImgParquetError, SourceError

# A file that is known to be unusable arrives as the error that says why.
Fetched = bytes | ImageError

_CONCURRENT_REQUESTS = 32
_OPEN_AHEAD_FILES = 32
_OPEN_AHEAD_BYTES = 8 * 2**20
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Windows would change line ends
_PREFETCH_FILES = 256
_PREFETCH_BYTES = 64 * 2**20


class File(NamedTuple):
    name: str  # relative to the root; bytes that are not UTF-8 are kept as surrogates
    size: int
    offset: int = 0  # in its archive
    length: int = 0  # of its record in a zip
    method: int = 0  # of its compression in a zip
    stamp: int = 0  # changes with the content: a time, or a zip's CRC


def file_columns(role: str, files: Sequence[File], fields: Sequence[str]) -> dict[str, pa.Array]:
    """Return columns such as "image name" and "image size", for the first few `fields` of each file."""
    # Surrogates pass as they are, so that each name comes back the same under any locale.
    columns = {f"{role} name": bytes_column([file.name.encode("utf-8", "surrogatepass") for file in files])}
    for position, name in enumerate(fields[1:], 1):
        columns[f"{role} {name}"] = number_column(np.array([file[position] for file in files], np.int64))
    return columns


def files_in(table: pa.Table, role: str) -> list[File]:
    numbers = [
        numbers_in(table, name).tolist()
        for f in File._fields[1:]
        if (name := f"{role} {f}") in table.column_names
    ]
    return list(map(File, names_in(table, role), *numbers))


def names_in(table: pa.Table, role: str) -> list[str]:
    return [name.decode("utf-8", "surrogatepass") for name in cells_in(table[f"{role} name"])]


def to_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def to_name(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def path_of(name: str) -> str:
    r"""Return a name as text that Parquet can hold: a byte that is not UTF-8 is spelled like \xe9."""
    return name if name.isascii() else to_bytes(name).decode("utf-8", "backslashreplace")


@dataclass(frozen=True)
class FileFetcher:
    """Reads the files of a folder. It goes to workers, so it holds no listing."""

    folder: Folder
    fields: ClassVar[tuple[str, ...]] = File._fields[:2]  # those that `fetch` looks at
    is_stream: ClassVar[bool] = False  # whether it must read from the start to reach any file

    def fetch(self, files: Sequence[File]) -> Iterator[Fetched]:
        """Yield each file's bytes, in order."""
        if (root := self.folder.local_path()) is None:
            return prefetched(lambda file: self.folder.read(file.name), files)
        return self._fetch_local(root, files)

    def _fetch_local(self, root: str, files: Sequence[File]) -> Iterator[Fetched]:
        # With the size known, a bare descriptor takes half the system calls of `open`, which shows on tiny images.
        for start in range(0, len(files), _OPEN_AHEAD_FILES):
            some = files[start : start + _OPEN_AHEAD_FILES]
            descriptors = [_open_ahead(f"{root}/{file.name}", file.size) for file in some]
            try:
                for file, descriptor in zip(some, descriptors, strict=True):
                    try:
                        data = b"" if descriptor is None else os.read(descriptor, file.size + 1)
                    except OSError:
                        data = b""
                    yield data if len(data) == file.size else self._read_carefully(root, file)
            finally:
                for descriptor in descriptors:
                    if descriptor is not None:
                        os.close(descriptor)

    def _read_carefully(self, root: str, file: File) -> Fetched:
        """Read with retries, and explain a failure."""
        path = f"{root}/{file.name}"
        try:
            return self.folder.read(file.name)
        except ImgParquetError:
            # A broken link was listed with its own size. Any other has lost its target since.
            if os.path.islink(path) and os.lstat(path).st_size == file.size and not os.path.exists(path):
                return ImageError(f"it is a broken symbolic link to {os.readlink(path)!r}")
            raise


@dataclass
class Found:
    """Everything that a source holds, images or not."""

    fetcher: FileFetcher
    files: list[File]
    ignored: int = 0  # listed, but left out of `files`
    unreadable: dict[str, str] = field(default_factory=dict)  # reasons, by the names of some `files`
    notes: list[str] = field(default_factory=list)
    rest: TreeWalk | None = None  # if `files` are only the first


def prefetched(read: Callable[[File], Fetched], files: Sequence[File]) -> Iterator[Fetched]:
    """Yield `read(file)` in order, while threads run a bounded way ahead."""
    least = _PREFETCH_BYTES // _PREFETCH_FILES
    return map_ahead(
        read,
        files,
        threads=_CONCURRENT_REQUESTS,
        ahead=_PREFETCH_BYTES,
        cost=lambda file: max(file.size, least),
    )


def read_exactly(file: Folder, start: int, end: int) -> bytes:
    """A short reply must not pass for the end of the file."""
    data = file.read("", start, end) if end > start else b""
    if len(data) != end - start:
        raise SourceError(
            f"{file.url_of()!r} gave {len(data):,} bytes at offset {start:,}, not {end - start:,}. "
            "It has changed since it was listed, or its server cannot send part of a file. Build from a copy."
        )
    return data


def _open_ahead(path: str, size: int) -> int | None:
    """Open a file and have the disk start on it: a first build would otherwise wait for each in turn."""
    if not size:
        return None  # opening a pipe would wait for ever
    descriptor = None
    try:
        descriptor = os.open(path, _READ_BYTES)
        if sys.platform == "linux":
            os.posix_fadvise(descriptor, 0, min(size, _OPEN_AHEAD_BYTES), os.POSIX_FADV_WILLNEED)
    except OSError:
        pass  # the careful read explains it
    return descriptor


def order_hashes(names: Sequence[str], seed: int) -> np.ndarray:
    salt = b"%d/" % seed
    return np.array([xxh3_64_intdigest(salt + to_bytes(name)) for name in names], np.uint64)
