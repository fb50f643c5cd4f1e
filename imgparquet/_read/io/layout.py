"""What a data file's footer says of where its chunks and cells lie."""

import base64
import json
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

# pyarrow.parquet exports the same class, but also loads the client of every cloud filesystem.
# tests/test_read/test_private_apis.py fails if it changes.
from pyarrow._parquet import ParquetReader

from imgparquet._format.footer import CELL_SIZES_KEY, SnapshotMismatchError, check_agreement
from imgparquet._format.manifest import DataFile
from imgparquet._format.snapshot import Snapshot
from imgparquet._schema.unischema import UnischemaField, fixed_cell, has_direct_layout
from imgparquet.errors import ImgParquetWarning

Range = tuple[int, int]
LENGTH_BYTES = 4  # before each cell

_TAIL_GUESS = 2**13
_MAX_PAGE_HEADER = 64


class Layout:
    """Raises ValueError where the file is not the one that the snapshot describes."""

    def __init__(self, file: DataFile, read: Callable[[int, int], Any], snapshot: Snapshot) -> None:
        tail = bytes(read(max(0, file.size - _TAIL_GUESS), file.size))
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail[-4:] != b"PAR1" or length > file.size:
            raise ValueError("it does not end with a Parquet footer")
        if length > len(tail):
            tail = bytes(read(file.size - length, file.size - len(tail))) + tail
        reader = ParquetReader()
        reader.open(pa.BufferReader(tail))
        self.metadata = reader.metadata
        self._file, self._data_end = file, file.size - length
        # Only another tool's cells can need converting.
        self._foreign = snapshot.schema if snapshot.is_foreign else None
        self._groups = [self.metadata.row_group(group) for group in range(self.metadata.num_row_groups)]
        try:
            doubts = check_agreement(snapshot, file, self.metadata)
        except SnapshotMismatchError as error:
            raise ValueError(
                f"{error}. If the snapshot was edited, undo that; else the file was replaced"
            ) from None
        for doubt in doubts:
            message = f"The snapshot seems to have been edited since a data file was written: {doubt}."
            warnings.warn(message, ImgParquetWarning, stacklevel=1)
        # A nested column has several leaves. A field may also be one member of it: "column.member".
        columns: dict[str, list[int]] = {}
        members: dict[str, list[int]] = {}
        for leaf, path in enumerate(reader.column_paths):
            columns.setdefault(path[0], []).append(leaf)
            members.setdefault(".".join(path[:2]), []).append(leaf)
        self.leaves = members | columns

    def chunks(self, group: int, name: str) -> list[Range]:
        ranges = []
        for leaf in self.leaves[name]:
            chunk = self._groups[group].column(leaf)
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            if not 0 < start < start + chunk.total_compressed_size <= self._data_end:
                raise ValueError(f"a chunk of {name!r} lies outside the file")
            ranges.append((start, start + chunk.total_compressed_size))
        return ranges

    def decompressed_bytes(self, group: int, name: str) -> int:
        return sum(
            self._groups[group].column(leaf).total_uncompressed_size for leaf in self.leaves.get(name, ())
        )

    def cells(self, group: int, field: UnischemaField) -> tuple[np.ndarray, np.ndarray] | None:
        """Return where each cell starts in the file, and its size; None if only Parquet can tell."""
        # A null leaves out a cell, so a chunk of cells of one size that has any is too short for the test below.
        has_one_size = fixed_cell(field) is not None
        if self._foreign is not None or not (has_direct_layout(field) or has_one_size):
            return None
        leaf = self.leaves[field.name][0]
        chunk = self._groups[group].column(leaf)
        is_plain = not chunk.has_dictionary_page and set(chunk.encodings) <= {"PLAIN", "RLE"}
        is_flat = self.metadata.schema.column(leaf).max_definition_level == field.nullable
        if not (is_plain and is_flat and chunk.compression == "UNCOMPRESSED"):
            return None
        if cell := fixed_cell(field):
            sizes = np.full(self._file.row_groups[group], len(cell.header) + cell.data_bytes)
        elif field.name in self._cell_sizes:
            stored = base64.b64decode(self._cell_sizes[field.name][group])
            sizes = np.frombuffer(stored, "<u4").astype(np.int64)
        else:
            return None
        start, end = self.chunks(group, field.name)[0]
        ends = np.cumsum(sizes + LENGTH_BYTES)
        # The cells must fill the chunk, but for one page header.
        if len(sizes) != self._file.row_groups[group] or not 0 < end - start - ends[-1] <= _MAX_PAGE_HEADER:
            return None
        return ends - sizes + (end - ends[-1]), sizes

    def read(
        self, source: pa.NativeFile, group: int, names: list[str], verify: bool
    ) -> dict[str, pa.ChunkedArray]:
        """Read columns through Parquet, from a source that has at least their chunks."""
        columns = self._read_columns(source, group, names, verify, "us")
        if self._foreign is None:
            return {name: column[0] for name, column in columns.items()}
        from imgparquet._interop.conversion import as_meant

        def converted(name: str, field: UnischemaField) -> pa.ChunkedArray:
            def in_nanoseconds() -> pa.Table:
                return self._read_columns(source, group, [name], verify, "ns")[name]

            is_int96 = self.metadata.schema.column(self.leaves[name][0]).physical_type == "INT96"
            return as_meant(field, columns[name], self._keys, in_nanoseconds if is_int96 else None)

        return {name: converted(name, self._foreign.fields[name]) for name in names}

    def extremes(self, group: int, name: str) -> tuple[Any, Any] | None:
        """Return a scalar chunk's least and greatest value, where the footer has them."""
        statistics = self._groups[group].column(self.leaves[name][0]).statistics
        if not (statistics and statistics.has_min_max):
            return None
        if self._foreign and statistics.logical_type.type in ("DATE", "TIMESTAMP"):
            from imgparquet._interop.conversion import has_julian_dates

            if has_julian_dates(self._keys):
                return None
        return statistics.min, statistics.max

    def _read_columns(
        self, source: pa.NativeFile, group: int, names: list[str], verify: bool, int96_unit: str
    ) -> dict[str, pa.Table]:
        """Return a table for each column, which keeps its field's metadata."""
        # ParquetFile would take a dot in a name for nesting.
        reader = ParquetReader()
        reader.open(
            source,
            metadata=self.metadata,
            pre_buffer=False,
            page_checksum_verification=verify,
            coerce_int96_timestamp_unit=int96_unit,
        )
        leaves = sorted({leaf for name in names for leaf in self.leaves[name]})
        table = reader.read_row_group(group, column_indices=leaves, use_threads=False)
        if table.num_rows != (rows := self._file.row_groups[group]):
            raise ValueError(f"a row group holds {table.num_rows:,} rows instead of {rows:,}")
        whole = set(table.column_names)
        members = table if whole.issuperset(names) else table.flatten()
        return {name: (table if name in whole else members).select([name]) for name in names}

    @cached_property
    def _keys(self) -> dict[bytes, bytes]:
        return self.metadata.metadata or {}

    @cached_property
    def _cell_sizes(self) -> dict[str, list[str]]:
        return json.loads(self._keys.get(CELL_SIZES_KEY, "{}"))
