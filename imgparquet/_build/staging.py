"""Gathering encoded rows into row groups, and those into staged files."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from imgparquet._format.manifest import DataFile
from imgparquet._format.parquet_writer import DataFileWriter
from imgparquet._format.workspace import Workspace, new_id
from imgparquet._schema.unischema import Unischema

# The values of the partition columns; empty for an unpartitioned dataset.
Key = tuple[Any, ...]

_MAX_BUFFERED_BYTES = 64 * 2**20


@dataclass(frozen=True)
class FileLayout:
    partition_by: list[str]
    row_group_bytes: int
    compression: str | None


class StagedFile(NamedTuple):
    file: DataFile
    keys: list[Key]  # of each row group


class FileStager:
    """Writes one staged file at a time. A row group holds one key; a file may hold many, until regrouped."""

    def __init__(self, workspace: Workspace, layout: FileLayout) -> None:
        self._workspace = workspace
        self._layout = layout
        self._writer: DataFileWriter | None = None
        self._keys: list[Key] = []
        self._buffers: dict[Key, list[pa.Table]] = defaultdict(list)
        self._buffered_bytes: dict[Key, int] = defaultdict(int)
        self._total_bytes = 0

    def __enter__(self) -> "FileStager":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and self._writer is not None:
            self._writer.abort(error)

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def open(self, schema: Unischema) -> None:
        # The name is unique, so a task that runs twice never writes over itself.
        name = self._workspace.name(f"{new_id()}.staged")
        layout = self._layout
        self._writer = DataFileWriter(
            self._workspace.folder, name, schema, layout.partition_by, layout.compression
        )
        self._keys = []

    def add(self, key: Key, table: pa.Table) -> None:
        budget = self._layout.row_group_bytes
        row_bytes = max(1, table.nbytes // len(table))
        while len(table):
            room = (budget - self._buffered_bytes[key]) // row_bytes
            if room < 1 and self._buffers[key]:
                self._flush(key)
                continue
            head, table = table.slice(0, max(1, room)), table.slice(min(len(table), max(1, room)))
            self._buffers[key].append(head)
            self._buffered_bytes[key] += len(head) * row_bytes
            self._total_bytes += len(head) * row_bytes
        if self._total_bytes > max(_MAX_BUFFERED_BYTES, budget):
            self._flush_all()

    def close(self) -> StagedFile:
        assert self._writer is not None
        self._flush_all()
        file = self._writer.finish(dict(zip(self._layout.partition_by, self._keys[0], strict=True)))
        self._writer = None
        return StagedFile(file, self._keys)

    def _flush_all(self) -> None:
        for key in list(self._buffers):
            self._flush(key)

    def _flush(self, key: Key) -> None:
        assert self._writer is not None
        self._writer.write_row_group(pa.concat_tables(self._buffers.pop(key)))
        self._keys.append(key)
        self._total_bytes -= self._buffered_bytes.pop(key)
