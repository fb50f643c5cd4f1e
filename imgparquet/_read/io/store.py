"""One snapshot's row groups, and what a process remembers of them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from imgparquet._format.manifest import DataFile
from imgparquet._format.snapshot import Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._read.order.tape import bounds_of
from imgparquet._schema.unischema import fixed_cell
from imgparquet.errors import DamagedDatasetError, ImgParquetError, NotFoundError, StorageError

if TYPE_CHECKING:
    from imgparquet._read.io.cache import Cache

_REMEMBERED_BYTES = 2**28
_LEAST_ENTRY_BYTES = 2**15  # which also bounds the mappings that entries keep alive
_MAX_MAPPED_BYTES = 2**36  # page tables take 1/512 of what is mapped, and cannot be reclaimed
_LEAST_ROW_BYTES = 128  # a row's share of a window's own indices


class Store:
    """Row groups are numbered through all files in order, and so are rows."""

    def __init__(self, folder: Folder, snapshot: Snapshot, cache: "Cache | None" = None) -> None:
        if snapshot.schema is None:
            raise NotFoundError(
                f"{folder.url_of()!r} holds no rows to read: no build has committed there. Build it again."
            )
        self.folder, self.snapshot, self.schema, self.cache = folder, snapshot, snapshot.schema, cache
        self.counts = snapshot.files.row_groups
        self.bounds = bounds_of(self.counts)
        self._recent = (os.getpid(), Recent())

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder, self.snapshot, self.cache)

    @property
    def recent(self) -> "Recent":
        if self._recent[0] != os.getpid():  # a fork may have copied its lock while held
            self._recent = (os.getpid(), Recent())
        return self._recent[1]

    @cached_property
    def _file_bytes(self) -> int:
        return self.snapshot.files.bytes

    @property
    def is_worth_mapping(self) -> bool:
        """Whether the files should stay mapped from one epoch or reader to the next."""
        return self.folder.local_path() is not None and self._file_bytes <= _MAX_MAPPED_BYTES

    @property
    def row_bytes(self) -> int:
        """About what a row takes in a window: its share of the files, or more if they are compressed."""
        stored = self._file_bytes // max(1, int(self.bounds[-1]))
        plain = sum(cell.data_bytes for field in self.schema.fields.values() if (cell := fixed_cell(field)))
        return max(stored, plain, _LEAST_ROW_BYTES)

    def groups_of(self, rows: Any) -> Any:
        return self.bounds.searchsorted(rows, side="right") - 1

    def locate(self, group: int) -> tuple[DataFile, int]:
        """Return a row group's file, and its number in that file."""
        return self.snapshot.files.locate(group)

    def name_row(self, row: int) -> str:
        file, _ = self.locate(int(self.groups_of(row)))
        return f"row {row} (in {self.folder.url_of(file.path)!r})"

    def damaged_row(self, row: int, error: DamagedDatasetError) -> DamagedDatasetError:
        return DamagedDatasetError(
            f"Could not read {self.name_row(row)}. {str(error).rstrip('.')}. `imgparquet verify` finds damaged files."
        )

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
            entry = self.folder.stat(file.path)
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
        if latest and file.path not in latest.files.paths:
            return NotFoundError(
                f"The data file {url!r} is gone: an overwrite replaced snapshot {self.snapshot.number}. "
                f"Open the dataset again to read snapshot {latest.number}."
            )
        return NotFoundError(
            f"The data file {url!r} is missing. Restore it from a copy, or build the dataset again."
        )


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
