"""Showing Arrow the fetched parts of a remote file as if it were all there."""

from bisect import bisect_right
from typing import Any

from imgparquet._format.manifest import DataFile
from imgparquet._fs.folder import Folder
from imgparquet._fs.ranges import RangeFile
from imgparquet._read.io.fetch import Extents


class SparseFile(RangeFile):
    """Whatever else Arrow asks for is fetched then: for some old writers it reads past a chunk's end."""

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
