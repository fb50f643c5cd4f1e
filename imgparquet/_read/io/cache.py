"""Byte ranges of remote files, kept on a local disk within a size limit.

An entry is one file: the bytes, then their checksum. Entries appear by rename and are never changed,
so processes can share them and map them. The locks end with their process.
"""

import os
import re
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from imgparquet._format.manifest import DataFile
from imgparquet._fs.folder import Url
from imgparquet._fs.mounts import is_safe_to_map
from imgparquet._fs.retry import temporary_file_error
from imgparquet._fs.urls import open_folder
from imgparquet._read.io.layout import Range
from imgparquet._read.io.row_groups import (
    MakeFetcher,
    RemoteFetcher,
    RowGroups,
    Want,
    map_file,
)
from imgparquet._read.threads import Pool
from imgparquet.errors import ImgParquetError, ImgParquetWarning, OptionError

_CHECKSUM_BYTES = 8
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(chunk|draft)")
_LEDGER = "imgparquet-cache-size"
_POLL_SECONDS = 0.002
_FULL_AFTER_EVICTION = 0.9  # so that the folder is not listed for every new entry
_WORTH_A_CHUNK = 0.5  # of its bytes
_WORTH_SHARING = 1.25
_WORTH_AN_ENTRY = 2**16  # bytes
_SCRATCH_WINDOWS = 2
_LEAST_SCRATCH_BYTES = 2**28


@dataclass(frozen=True)
class Cache:
    folder: str
    limit: int  # bytes
    is_scratch: bool = False  # it only passes chunks from one process to others

    def has(self, key: str) -> bool:
        return os.path.exists(f"{self._stem(key)}.chunk")

    def get(self, key: str, fetch: Callable[[], bytes]) -> np.ndarray:
        """Return an entry's bytes, fetching them if it is absent or damaged."""
        stem = self._stem(key)
        if (found := self._entry(stem)) is not None:
            return found
        data = None
        try:
            os.makedirs(self.folder, exist_ok=True)
            # Ranks and loader workers want the same chunks at the same time; one of them fetches.
            try:
                with _locked(stem):
                    if (found := self._entry(stem)) is not None:
                        return found
                    data = fetch()
                    self._add(stem, data)
            finally:
                _remove(f"{stem}.lock")
        except ImgParquetError:
            raise
        except OSError as error:
            message = (
                f"{temporary_file_error(error)} Until then, each worker fetches for itself."
                if self.is_scratch
                else f"Could not write to cache_dir {self.folder!r}: {error.strerror}. Reading on without it."
            )
            warnings.warn(message, ImgParquetWarning, stacklevel=1)
        return np.frombuffer(fetch() if data is None else data, np.uint8)

    def _stem(self, key: str) -> str:
        return os.path.join(self.folder, xxh3_128_hexdigest(os.fsencode(key)))

    def _entry(self, stem: str) -> np.ndarray | None:
        return _sound_entry(stem, self._load)

    @cached_property
    def _load(self) -> Callable[[str], np.ndarray]:
        return map_file if is_safe_to_map(self.folder) else _read_file

    def _add(self, stem: str, data: bytes) -> None:
        size = len(data) + _CHECKSUM_BYTES
        if size > self.limit:
            return
        checksum = xxh3_64_digest(data)
        # Writing under the ledger's lock keeps the limit exact, and any draft found there is a dead one.
        path = os.path.join(self.folder, _LEDGER)
        with _locked(path), open(path, "r+b" if os.path.exists(path) else "w+b", buffering=0) as ledger:
            recorded = ledger.read(32).strip()
            used = int(recorded) if recorded.isdigit() else self.limit
            if used + size > self.limit:
                used = self._evict(size)
            if used + size > self.limit:
                return
            ledger.seek(0)
            ledger.write(b"%32d" % (used + size))
            try:
                with open(f"{stem}.draft", "wb") as draft:
                    draft.writelines([data, checksum])
                os.replace(f"{stem}.draft", f"{stem}.chunk")
            finally:
                _remove(f"{stem}.draft")

    def _evict(self, needed: int) -> int:
        """Make room by deleting the entries used longest ago. Return the bytes that stay."""
        entries = []
        for entry in os.scandir(self.folder):
            if _OWN_NAME.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    entries.append((entry.stat().st_atime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in entries)
        if used + needed > self.limit:
            for _, size, path in sorted(entries):
                if used + needed <= self.limit * _FULL_AFTER_EVICTION:
                    break
                if _remove(path):
                    used -= size
        return used


class CachedFetcher(RemoteFetcher):
    """Fetches whole column chunks, so that any later choice of rows finds them.

    Of a dataset that is larger than the cache, chunks would be evicted before their other rows are wanted.
    It then fetches a chunk only if `sharers` like itself want much of it, and otherwise just the cells.
    """

    takes_whole_chunks = True

    def __init__(self, source: RowGroups, requests: Pool, *, cache: Cache, sharers: int = 1) -> None:
        super().__init__(source, requests)
        self._cache, self._sharers = cache, sharers
        self._fits = source.file_bytes <= cache.limit and not cache.is_scratch
        self._not_kept: set[str] = set()

    def read(self, file: DataFile, start: int, end: int) -> Any:
        key, fetch = self._key(file, start, end), partial(RemoteFetcher.read, self, file, start, end)
        return fetch() if key in self._not_kept else self._cache.get(key, fetch)

    def _ranges(self, file: DataFile, wants: list[Want]) -> list[Range]:
        return sorted({part for want in wants for part in self._parts(file, want)})

    def _parts(self, file: DataFile, want: Want) -> list[Range]:
        if self._fits or want.cells is None or self._cache.has(self._key(file, *want.chunk)):
            return [want.chunk]
        parts = super()._ranges(file, [want])
        share = self._sharers * sum(end - start for start, end in parts) / (want.chunk[1] - want.chunk[0])
        # A scratch cache serves no later epoch, so it pays only where the sharers' ranges overlap.
        if share >= (_WORTH_SHARING if self._cache.is_scratch else _WORTH_A_CHUNK):
            return [want.chunk]
        least = float("inf") if self._cache.is_scratch else _WORTH_AN_ENTRY
        self._not_kept.update(self._key(file, start, end) for start, end in parts if end - start < least)
        return parts

    def _key(self, file: DataFile, start: int, end: int) -> str:
        return f"{self._folder.url} {file.path} {file.checksum or self._snapshot.id} {start} {end}"


class Team(NamedTuple):
    """Processes on one machine that each read some rows of the same windows, and a folder for what they fetch."""

    size: int
    folder: str | None

    def fetcher(self, source: RowGroups, window_bytes: int) -> MakeFetcher | None:
        """Return what makes each member fetch through one cache: the dataset's, or else the team's own."""
        if source.remote:
            return partial(source.remote, sharers=self.size)  # type: ignore[call-arg]
        if self.folder is None or self.size == 1:
            return None
        cache = Cache(
            self.folder, max(_SCRATCH_WINDOWS * window_bytes, _LEAST_SCRATCH_BYTES), is_scratch=True
        )
        return partial(CachedFetcher, cache=cache, sharers=self.size)


def open_cache(cache_dir: Url, limit: int) -> MakeFetcher:
    """Return what makes a dataset fetch through the cache."""
    path = open_folder(cache_dir).local_path() if isinstance(cache_dir, str | os.PathLike) else None
    if path is None:
        raise OptionError(f"cache_dir must be a folder on a local disk, not {cache_dir!r}.")
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise OptionError(
            f"cache_dir {path!r} cannot be used: {error.strerror}. Choose another folder."
        ) from None
    return partial(CachedFetcher, cache=Cache(path, limit))


def _read_file(path: str) -> np.ndarray:
    return np.frombuffer(Path(path).read_bytes(), np.uint8)


def _sound_entry(stem: str, load: Callable[[str], np.ndarray]) -> np.ndarray | None:
    path = f"{stem}.chunk"
    try:
        status, entry = os.stat(path), load(path)
        if len(entry) != status.st_size or not _is_sound(
            path, load, status.st_ino, status.st_size, status.st_mtime_ns
        ):
            return None
    except OSError:
        return None
    with suppress(OSError):  # another user's entry, or one just evicted
        os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
    return entry[:-_CHECKSUM_BYTES]


@lru_cache(maxsize=2**14)
def _is_sound(path: str, load: Callable[[str], np.ndarray], *version: int) -> bool:
    """Hash an entry once for each version of it, not once for each row that is read from it."""
    entry = load(path)
    return xxh3_64_digest(entry[:-_CHECKSUM_BYTES].data) == entry[-_CHECKSUM_BYTES:].tobytes()


def _locked(path: str) -> AbstractContextManager[Any]:
    from filelock import FileLock  # slow to import, and a warm cache takes no lock

    return FileLock(f"{path}.lock", poll_interval=_POLL_SECONDS)


def _remove(path: str) -> bool:
    """Return False if the file stays, as it does on Windows while a process has it open or mapped."""
    try:
        Path(path).unlink(missing_ok=True)
    except PermissionError:
        return False
    return True
