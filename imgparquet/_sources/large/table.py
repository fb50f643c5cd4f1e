"""A label table that tasks read in pieces, and join to the images on exact paths.

Whatever this cannot take, such as an untidy CSV or keys that only resemble the paths, is left to the client.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from heapq import nsmallest
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from imgparquet._build.chunk import Chunk
from imgparquet._build.runs import KEY, Run, rows_at_once, write_run
from imgparquet._build.scratch import ScratchSpace
from imgparquet._format.workspace import Workspace
from imgparquet._fs.folder import Folder
from imgparquet._fs.names import has_image_extension
from imgparquet._fs.ranges import open_parquet
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._schema.buffers import bytes_column, number_column, numbers_in
from imgparquet._sources.fetching import to_bytes
from imgparquet._sources.image_chunks import ImageChunks
from imgparquet._sources.labels.label_table import LabelTable
from imgparquet._tables.cell_values import typed_cells
from imgparquet._tables.header import Clues
from imgparquet._tables.keys import KeyIndex, file_name_columns, key_text
from imgparquet._tables.reading import from_arrow_column, open_if_dataset, read_table
from imgparquet._tables.table import Table, is_missing
from imgparquet._tables.text_files import decode_text, delimited_rows, parse_delimited
from imgparquet.errors import ImgParquetError, SourceError

CELL = "cell "  # starts the names of a page's columns that come from the table
_HEAD_BYTES, _HEAD_ROWS = 2**16, 1000
_BYTES_PER_ROW = 128
_LONGEST_LINE = 2**20
_PROBED_KEYS = 16
_SAMPLED = 1024
_SHOWN = 6


class NeedsWholeListingError(Exception):
    """Only the client, with all images at once, can tell what the labels mean."""


@dataclass(frozen=True)
class _NumberedRows(Table):
    """Some rows of a table that has no lines."""

    def where(self, *rows: int) -> str:
        assert self.lines is not None
        return Table(self.name, {}).where(*(self.lines[row] for row in rows))


@dataclass
class Leftovers:
    """The images and the rows that found no partner. Both samples keep the same stems, so that near misses meet."""

    paths: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    first_keys: list[tuple[int, str]] = field(default_factory=list)  # with their lines
    rows: int = 0

    def add(self, other: "Leftovers") -> None:
        self.paths = nsmallest(_SAMPLED, self.paths + other.paths, key=_stem_hash)
        self.keys = nsmallest(_SAMPLED, self.keys + other.keys, key=_stem_hash)
        self.first_keys = nsmallest(_SHOWN, self.first_keys + other.first_keys)
        self.rows += other.rows

    def may_match(self) -> bool:
        with suppress(SourceError):
            return any(map(KeyIndex(Table("", {"": self.keys}), "").find, self.paths))
        return True


class _Piece(NamedTuple):
    runs: list[Run]
    lines: int
    with_nulls: set[str]


@dataclass(frozen=True)
class LargeTable:
    source: Any  # a file, or a Dataset
    size: int  # a file's bytes
    head: Table
    key_column: str
    label_column: str
    first_byte: int = 0  # of a CSV's rows
    first_lines: Sequence[int] = ()  # of each piece
    with_nulls: frozenset[str] = frozenset()

    @property
    def place(self) -> Folder:
        return view_of(self.source).folder if isinstance(self.source, Dataset) else self.source

    def sort(self, scratch: ScratchSpace, images: int) -> tuple["LargeTable", list[Run]]:
        """Return the table with what its pieces have shown, and its rows as runs sorted by key."""
        step = rows_at_once(images)
        if isinstance(self.source, Dataset):
            starts = range(0, len(self.source), step)
        elif self.head.delimiter:
            starts = range(self.first_byte, self.size, step * _BYTES_PER_ROW)
        else:
            starts = range(open_parquet(self.source, "", self.size).num_row_groups)
        parts = [range(start, min(start + starts.step, starts.stop)) for start in starts]
        pieces = scratch.map("Reading labels", read_labels, (self, scratch.workspace, step), parts)
        first = self.head.lines[0] if self.head.lines else 0
        return replace(
            self,
            first_lines=list(accumulate((piece.lines for piece in pieces), initial=first)),
            with_nulls=frozenset().union(*(piece.with_nulls for piece in pieces)),
        ), [run for piece in pieces for run in piece.runs]

    def join(
        self, images: pa.Table | None, paths: list[str], rows: pa.Table | None
    ) -> tuple[pa.Table | None, Leftovers]:
        """Add each image's cells and "line", which are null if it has no row. `rows` are those of its range."""
        if rows is None:
            for name in ["line", *(CELL + name for name in self.head.columns)]:
                images = images and images.append_column(name, [pa.nulls(len(images))])
            return images, Leftovers(nsmallest(_SAMPLED, paths, key=_stem_hash))
        lines = numbers_in(rows, "line") + np.array(self.first_lines)[numbers_in(rows, "piece")]
        rows = rows.drop_columns([KEY, "piece", "line"]).append_column("line", [number_column(lines)])
        table = self.as_table(rows)
        index = KeyIndex(table, self.key_column)
        keys = [key if key in index.row_of else None for key in map(key_text, paths)]
        values = {name: cells for name, cells in table.columns.items() if name != self.key_column}
        index.check_repeats(replace(table, columns=values), keys)
        used = {key for key in keys if key is not None}
        unused = [key for key in index.row_of if key not in used]
        leftovers = Leftovers()
        leftovers.add(
            Leftovers(
                [path for path, key in zip(paths, keys, strict=True) if key is None],
                unused,
                [(int(lines[index.row_of[key]]), key) for key in unused],
                len(rows) - sum(len(index.rows(key)) for key in used),
            )
        )
        matched = rows.take(
            pa.array([None if key is None else index.row_of[key] for key in keys], pa.int64())
        )
        for name in matched.column_names:
            images = images and images.append_column(name, matched[name])
        return images, leftovers

    def as_table(self, rows: pa.Table) -> Table:
        """Return the joined rows as the client would have read them."""
        rows = rows.filter(rows["line"].is_valid())
        columns = {name: from_arrow_column(rows[CELL + name]) for name in self.head.columns}
        columns |= {name: list(columns[name]) for name in self.with_nulls}
        kind = Table if self.head.delimiter else _NumberedRows
        return kind(self.head.name, columns, rows["line"].to_pylist(), self.head.delimiter, self.head.hints)

    def labels_of(self, rows: pa.Table) -> LabelTable:
        return LabelTable(self.as_table(rows), self.key_column, self.label_column, None)

    def label_cells(self, rows: pa.Table) -> list[Any]:
        return rows[CELL + self.label_column].to_pylist()

    def other_cells(self, rows: pa.Table) -> dict[str, list[Any]]:
        """Return the other columns that hold text or may make partitions."""
        columns = {name: rows[CELL + name] for name in self._others}
        return {
            name: cells.to_pylist() for name, cells in columns.items() if not pa.types.is_nested(cells.type)
        }

    def typed(self, rows: pa.Table, others: Table | None) -> list[Any]:
        """Return the other columns for the images that have rows. `others` has a CSV's cells as values."""
        if others and self.head.delimiter:
            return [pa.array(cells) for cells in others.columns.values()]
        return [rows[CELL + name].filter(rows["line"].is_valid()) for name in self._others]

    def with_other_cells(
        self, table: pa.Table, rows: pa.Table, others: Table | None, types: list[pa.DataType]
    ) -> pa.Table:
        """Put each image's other cells beside it, in place of its "row" in `others`."""
        typed = self.typed(rows, others)
        if self.head.delimiter and [cells.type for cells in typed] != types:
            raise NeedsWholeListingError
        for name, cells in zip(others.columns if others else (), typed, strict=True):
            table = table.append_column(CELL + name, cells.take(table["row"]))
        return table.drop_columns("row") if others else table

    @property
    def _others(self) -> list[str]:
        return [name for name in self.head.columns if name not in (self.key_column, self.label_column)]

    def batches(self, part: range, rows: int) -> Iterator[tuple[pa.Table, Sequence[int], int]]:
        """Yield some rows, their lines within the piece, and how many lines the piece has had."""
        if self.head.delimiter:
            yield self._text_rows(part)
            return
        if isinstance(self.source, Dataset):
            tables: Any = [pa.table(self.source[part.start : part.stop])]
        else:
            batches = open_parquet(self.source, "", self.size).iter_batches(
                rows, [part.start], use_threads=False
            )
            tables = (pa.Table.from_batches([batch]) for batch in batches)
        done = 0
        for table in tables:
            yield (
                table.rename_columns(list(self.head.columns)),
                range(done, done + len(table)),
                done + len(table),
            )
            done += len(table)

    def _text_rows(self, part: range) -> tuple[pa.Table, Sequence[int], int]:
        """Return the rows that start within these bytes."""
        start = max(part.start - 1, self.first_byte)
        data = self.source.read("", start, min(self.size, part.stop + _LONGEST_LINE))
        end = data.find(b"\n", part.stop - 1 - start) + 1 or len(data)
        if not data.endswith(b"\n", 0, end) and start + end < self.size:
            raise NeedsWholeListingError
        begin = 0 if part.start == self.first_byte else data.find(b"\n") + 1 or end
        assert self.head.delimiter
        try:
            lines = io.StringIO(decode_text(data[begin:end], ""), newline="").readlines()
            rows = dict(delimited_rows(lines, self.head.delimiter, ""))
        except SourceError:
            raise NeedsWholeListingError from None
        titles = tuple(self.head.columns)
        if any(len(row) != len(titles) or row == titles or row[0][:1] == "#" for row in rows.values()):
            raise NeedsWholeListingError
        columns = [pa.array([row[n] for row in rows.values()], pa.large_string()) for n in range(len(titles))]
        return pa.table(columns, names=titles), [line - 1 for line in rows], len(lines)


@dataclass(frozen=True)
class TableChunks:
    """Reads a slice that has the cells of a table's other columns in it."""

    chunks: ImageChunks

    @classmethod
    def around(cls, chunks: Any) -> Callable[[pa.Table], Iterator[Chunk]]:
        return cls(replace(chunks, others=None)) if chunks.others else chunks

    def __call__(self, part: pa.Table) -> Iterator[Chunk]:
        names = [name for name in part.column_names if name.startswith(CELL)]
        cells = Table("", {name.removeprefix(CELL): from_arrow_column(part[name]) for name in names})
        others = Table("", {name: typed_cells(cells, name, range(len(part))) for name in cells.columns})
        rows = number_column(np.arange(len(part)))
        return replace(self.chunks, others=others)(part.drop_columns(names).append_column("row", [rows]))


def large_table(labels: LabelTable, root: Folder) -> LargeTable | None:
    """Return the table if its start shows that tasks can join it. The client explains whatever is wrong."""
    with suppress(ImgParquetError, NeedsWholeListingError, pa.ArrowException, OSError):
        source, size, first_byte = open_if_dataset(labels.source), 0, 0
        if isinstance(source, Dataset) and not any(each.shape for each in source.schema.fields.values()):
            head = read_table(source.subset(range(min(len(source), _HEAD_ROWS))), Clues(None))
        elif isinstance(source, Folder) and (entry := source.stat()):
            size, (head, first_byte) = entry.size, _head_of(source, entry.size, labels)
        else:
            return None
        for column in file_name_columns(head):
            paths = [key_text(cell) for cell in head.columns[column] if not is_missing(cell)]
            if any(root.each(root.stat, [path for path in paths[:_PROBED_KEYS] if ".." not in path])):
                key_column, label_column, _ = labels.choose_columns(head, paths)
                is_usable = key_column == column and not head.notes
                return LargeTable(source, size, head, column, label_column, first_byte) if is_usable else None
    return None


def _head_of(file: Folder, size: int, labels: LabelTable) -> tuple[Table, int]:
    """Return a file's first rows, and where they start in a CSV."""
    data, name = file.read("", 0, min(size, _HEAD_BYTES)), repr(file.url_of())
    clues = Clues(labels.key_column, labels.label_column)
    if data.startswith(b"PAR1"):
        batches = open_parquet(file, "", size).iter_batches(_HEAD_ROWS, use_threads=False)
        first = next((batch for batch in batches if len(batch)), None)
        return replace(read_table(pa.table(first or {}), clues), name=name), 0
    lines = data[: data.rfind(b"\n") + 1].splitlines(keepends=True)
    if b"\0" in data or data.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"{", b"[")):
        raise NeedsWholeListingError
    head = parse_delimited(decode_text(b"".join(lines), name), name, clues)
    if not head.lines:
        raise NeedsWholeListingError
    start, end = (sum(map(len, lines[:count])) for count in (head.lines[0] - 1, len(lines)))
    rows, *_ = LargeTable(file, end, head, "", "", start)._text_rows(range(start, end))
    if rows.to_pydict() != head.columns:
        raise NeedsWholeListingError
    return head, start


def read_labels(job: tuple[LargeTable, Workspace, int], index: int, part: range) -> _Piece:
    table, workspace, at_once = job
    runs, count, with_nulls = [], 0, set()
    try:
        for rows, lines, count in table.batches(part, at_once):  # noqa: B007
            with_nulls |= {name for name in rows.column_names if rows[name].null_count}
            keys = (
                b"" if is_missing(cell) else to_bytes(key_text(cell))
                for cell in rows[table.key_column].to_pylist()
            )
            columns = {
                KEY: bytes_column(list(keys)),
                "piece": number_column(np.full(len(rows), index, np.int32)),
                "line": number_column(np.array(lines, np.int64)),
                **{CELL + name: _plain(rows[name]) for name in rows.column_names},
            }
            runs += [write_run(workspace, pa.table(columns))] if len(rows) else []
    except (pa.ArrowException, UnicodeError):
        raise NeedsWholeListingError from None
    return _Piece(runs, count, with_nulls)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each block would hold the whole of a dictionary."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _stem_hash(path: str) -> int:
    name = key_text(path).rpartition("/")[2]
    stem = name.rpartition(".")[0] if has_image_extension(name) else name
    return xxh3_64_intdigest(to_bytes(stem.lstrip("0")))
