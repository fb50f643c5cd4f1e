"""Files read by retried range requests."""

import io
from typing import Any

from imgparquet._fs.folder import Folder


def open_parquet(folder: Folder, name: str, size: int) -> Any:
    """Open a Parquet file that checks its pages as they are read."""
    import pyarrow.parquet as pq  # slow to import, and readers need only RangeFile

    return pq.ParquetFile(RangeFile(folder, name, size), page_checksum_verification=True)


class RangeFile(io.RawIOBase):
    """A file of known size that holds no descriptor or connection. Unlike `Folder.open`, it retries reads."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._folder = folder
        self._name = name
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._size, self._position + size)
        data = self._folder.read(self._name, self._position, end) if end > self._position else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
