"""The encoded cells of a data file and its side files, and picking and replacing some of them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._build.chunk import Chunk, evened
from imgparquet._format.footer import check_agreement
from imgparquet._format.manifest import DataFile
from imgparquet._fs.ranges import open_parquet
from imgparquet._read.io.row_groups import RowGroups
from imgparquet._read.threads import map_ahead
from imgparquet._schema.buffers import number_column
from imgparquet._schema.encoding import arrow_field, encode_column
from imgparquet._schema.unischema import UnischemaField, is_scalar
from imgparquet.errors import SchemaError

_LARGE_FILE_BYTES = 2**20
_MAX_SLICES = 64  # past this, copying the cells together costs less than writing each run of them
MAX_CHUNK_BYTES = 1900 * 2**20  # a column of a row group is one Parquet page, which holds under 2 GiB


class FileCells:
    """Reads whole row groups. Their checksums are checked, so that an edit never passes damage off as sound."""

    def __init__(self, source: RowGroups, file: DataFile) -> None:
        self._source, self._file = source, file
        self._opened: dict[str, Any] = {}

    def row_groups(self, fields: Sequence[UnischemaField]) -> Iterator[dict[str, pa.ChunkedArray]]:
        """Yield each row group's columns. In a large file, the next is read while the caller writes."""
        groups, ahead = range(len(self._file.row_groups)), int(self._file.size >= _LARGE_FILE_BYTES)
        return map_ahead(partial(self._read, fields), groups, threads=ahead, ahead=ahead)

    def _read(self, fields: Sequence[UnischemaField], group: int) -> dict[str, pa.ChunkedArray]:
        tables: dict[str, pa.Table] = {}
        columns = {}
        for field in fields:
            side = self._file.side_of(field.name)
            if side is None and field.name in self._source.snapshot.added:
                columns[field.name] = nulls(field, self._file.row_groups[group])
                continue
            holder = self._file.side_as_file(side) if side else self._file
            with self._source.reading(holder):
                if holder.path not in tables:
                    tables[holder.path] = self._open(holder).read_row_group(group, use_threads=False)
                columns[field.name] = tables[holder.path][field.name]
        return columns

    @cached_property
    def compression(self) -> str | None:
        """The option that the file was built with. Without one, only scalars are compressed, with snappy."""
        first = self._footer.row_group(0)
        used = {first.column(number).compression.lower() for number in range(first.num_columns)}
        fields = self._source.schema.fields
        are_scalars = all(is_scalar(fields[name]) for name in self._footer.schema.names if name in fields)
        if "uncompressed" in used or (are_scalars and used == {"snappy"}):
            return None
        return used.pop().removesuffix("_raw")

    @property
    def full_group_bytes(self) -> int:
        """About the size that its row groups were cut to; 0 if it has only one, which says nothing."""
        count = len(self._file.row_groups)
        return (
            max(self._footer.row_group(group).total_byte_size for group in range(count)) if count > 1 else 0
        )

    @cached_property
    def _footer(self) -> Any:
        with self._source.reading(self._file):
            return self._open(self._file).metadata

    def _open(self, file: DataFile) -> Any:
        if file.path not in self._opened:
            parquet = open_parquet(self._source.folder, file.path, file.size)
            check_agreement(None, file, parquet.metadata)
            self._opened[file.path] = parquet
        return self._opened[file.path]


def table_of(fields: Sequence[UnischemaField], columns: dict[str, pa.ChunkedArray]) -> pa.Table:
    return pa.Table.from_arrays([columns[f.name] for f in fields], schema=pa.schema(map(arrow_field, fields)))


def nulls(field: UnischemaField, count: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.nulls(count, arrow_field(field).type)])


def picked(cells: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Return these rows. Where they are a few runs of neighbours, no cell is copied."""
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    if len(starts) > _MAX_SLICES:
        return cells.take(number_column(rows))
    runs = zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True)
    return pa.chunked_array([part for run in runs for part in cells.slice(*run).chunks], cells.type)


def spliced(
    field: UnischemaField, old: pa.ChunkedArray, rows: np.ndarray, new: pa.ChunkedArray
) -> pa.ChunkedArray:
    """Return `old` with the `new` cells in these rows. A single new cell goes in all of them."""
    order = np.arange(len(old))
    order[rows] = len(old) + np.arange(len(new))
    repeats = len(rows) if len(new) == 1 else 1
    _check_size(field, old.nbytes * (len(rows) < len(old)) + new.nbytes * repeats, len(old))
    kept = old.chunks if len(rows) < len(old) else nulls(field, len(old)).chunks
    return picked(pa.chunked_array([*kept, *new.chunks], new.type), order)


def encoded(field: UnischemaField, chunks: Iterable[Chunk]) -> pa.ChunkedArray:
    cells, size, rows = [], 0, 0
    for chunk in evened(chunks):
        cells.append(encode_column(field, chunk.columns[field.name], chunk.wheres))
        size, rows = size + cells[-1].nbytes, rows + len(chunk)
        _check_size(field, size, rows)
    return pa.chunked_array(cells, arrow_field(field).type)


def _check_size(field: UnischemaField, size: int, rows: int) -> None:
    if size > MAX_CHUNK_BYTES:
        raise SchemaError(
            f"The values of {field.name!r} for {rows:,} rows of one row group take more than "
            f"{MAX_CHUNK_BYTES // 2**20:,} MiB, which is the limit. Nothing was changed. "
            "Copy the dataset with from_dataset and a smaller row_group_mb, or add the column there with map()."
        )
