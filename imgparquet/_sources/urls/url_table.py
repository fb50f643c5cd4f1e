"""A table of URLs, cut into pieces. Parquet stays in storage until a task reads its own rows."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._digests.captured import contents_digest
from imgparquet._digests.fingerprint import digest
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.names import METADATA, is_hidden
from imgparquet._fs.ranges import RangeFile
from imgparquet._interop.data_files import has_parquet_suffix, list_files
from imgparquet._read.dataset import Dataset, open_dataset, view_of
from imgparquet._schema.unischema import Hint
from imgparquet._sources.listing import files_at
from imgparquet._sources.urls.rules import storable_text
from imgparquet._tables.cell_values import typed_cells
from imgparquet._tables.header import Clues, table_of
from imgparquet._tables.reading import WORKBOOK_SIGNATURES, is_named_json, read_file, read_table
from imgparquet._tables.table import Table, plain
from imgparquet._tables.text_files import decode_text, parse_delimited
from imgparquet._text import some_of
from imgparquet.errors import ImgParquetError, SourceError

# As `plain` spells them, the most telling first: beside an image_url, the url is that of its page.
_URL_HEADERS = ("imageurl", "imgurl", "photoimageurl", "originalurl", "url")

_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_SAMPLED_ROWS = 100
_BATCH_ROWS, _BUFFER_BYTES = 8192, 8 * 2**20

Columns = dict[str, Any]


class TablePiece(ABC):
    """Some rows, which pickle small unless the table was in memory."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def part(self, start: int, stop: int) -> "TablePiece": ...

    @abstractmethod
    def read(self) -> Columns: ...


@dataclass(frozen=True)
class MemoryRows(TablePiece):
    """Not an Arrow table, which a build would write to storage, secrets and all."""

    columns: Columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def part(self, start: int, stop: int) -> "MemoryRows":
        return MemoryRows({name: values[start:stop] for name, values in self.columns.items()})

    def take(self, rows: list[int]) -> "MemoryRows":
        return MemoryRows({name: [values[row] for row in rows] for name, values in self.columns.items()})

    def read(self) -> Columns:
        return self.columns


@dataclass(frozen=True)
class _DatasetRows(TablePiece):
    dataset: Dataset
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, start: int, stop: int) -> "_DatasetRows":
        return _DatasetRows(self.dataset, self.rows[start:stop])

    def read(self) -> Columns:
        return self.dataset[self.rows.start : self.rows.stop]


@dataclass(frozen=True)
class _ParquetRows(TablePiece):
    file: Folder
    size: int
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, start: int, stop: int) -> "_ParquetRows":
        return _ParquetRows(self.file, self.size, self.rows[start:stop])

    def read(self) -> Columns:
        """A row group may hold millions of rows, so it is streamed, and only as far as needed."""
        with _opened(self.file, self.size) as parquet:
            counts = (parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups))
            starts = [0, *accumulate(counts)]
            first, last = np.searchsorted(starts, [self.rows[0], self.rows[-1]], side="right") - 1
            position, kept = starts[first], []
            for batch in parquet.iter_batches(_BATCH_ROWS, list(range(first, last + 1)), use_threads=False):
                if position + len(batch) > self.rows.start:
                    kept.append(batch[max(0, self.rows.start - position) : self.rows.stop - position])
                if (position := position + len(batch)) >= self.rows.stop:
                    break
        table = pa.Table.from_batches(kept)
        columns = _typed(read_table(table, Clues(None)))
        for cells, kind in zip(columns.values(), table.schema.types, strict=True):
            if pa.types.is_struct(getattr(kind, "value_type", kind)):  # JSON text, so an empty list is too
                cells[:] = [json.dumps(cell) if isinstance(cell, list) else cell for cell in cells]
        return columns


@dataclass(frozen=True)
class UrlTable:
    pieces: Sequence[TablePiece]
    columns: list[str]
    url_column: str
    identity: str
    hints: dict[str, Hint] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    needs: list[Folder] = field(default_factory=list)


class _UrlClues(Clues):
    """Here a row's key is a URL, whatever it ends with."""

    def __init__(self, url_column: str | None) -> None:
        super().__init__(url_column)
        self.key_headers |= {*_URL_HEADERS, "link"}
        self._headers |= {*self.key_headers, "caption", "text"}

    def is_key(self, cell: str) -> bool:
        return _is_web_url(cell)


def _is_web_url(value: Any) -> bool:
    return isinstance(value, str | bytes) and _WEB_URL.match(url_text(value[:64])) is not None


def url_text(value: Any) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else "" if value is None else str(value)
    return text.strip()


def open_url_table(source: Any, url_column: str | None) -> UrlTable:
    """`source` is what `check_table` returns."""
    if isinstance(source, Folder):
        files = _table_files(source)
        if files is None:
            source = open_dataset(source.url, storage_options=source.options)
        elif all(_is_parquet(*file) for file in files):
            return _in_parquet(files, url_column)
        else:
            return _in_memory([_read_text(file, _UrlClues(url_column)) for file, _ in files], url_column)
    if not isinstance(source, Dataset):
        return _in_memory([read_table(source, _UrlClues(url_column))], url_column)
    view, fields, piece = view_of(source), source.schema.fields, _DatasetRows(source, range(len(source)))
    column = _url_column(f"the dataset {view.name!r}", list(fields), piece, url_column)
    hints = {name: Hint(classes=field.classes) for name, field in fields.items() if field.classes}
    inputs = digest(view.snapshot_id, view.digest)
    return UrlTable([piece], list(fields), column, inputs, hints, [], [one.folder for one in view.sources])


def lists_urls(place: Folder) -> bool:
    """Whether another tool's Parquet has a column of web URLs, and no images."""
    with suppress(ImgParquetError):
        if files := _table_files(place):
            table = _in_parquet(files[:1], None)
            if len(rows := table.pieces[0]) and "image" not in table.columns:
                return _is_web_url(rows.part(0, 1).read()[table.url_column][0])
    return False


def _table_files(place: Folder) -> list[tuple[Folder, Entry]] | None:
    """Return None for a folder that takes a Dataset to read: ours, or one with partitions."""
    entry = place.stat()
    if entry is None or not entry.is_folder:
        return [pair for pair in files_at(place) if pair[0] is place or not is_hidden(pair[1].name)]
    entries = [] if place.stat(METADATA) else list_files(place)
    if not entries or any("=" in entry.name for entry in entries):
        return None
    return [(place.child(entry.name), entry) for entry in entries]


def _is_parquet(file: Folder, entry: Entry) -> bool:
    return has_parquet_suffix(file.url) or (entry.size > 4 and file.read("", 0, 4) == b"PAR1")


def _in_parquet(files: list[tuple[Folder, Entry]], url_column: str | None) -> UrlTable:
    def summary(pair: tuple[Folder, Entry]) -> tuple[_ParquetRows, list[str]]:
        file, entry = pair
        with _opened(file, entry.size) as parquet:
            names = [name.strip() or f"column{n}" for n, name in enumerate(parquet.schema_arrow.names, 1)]
            return _ParquetRows(file, entry.size, range(parquet.metadata.num_rows)), names

    first = files[0][0]
    pieces, names = zip(*first.each(summary, files), strict=True)
    _check_alike({repr(piece.file.url_of()): own for piece, own in zip(pieces, names, strict=True)})
    # pandas saves the row numbers of a filtered frame.
    columns = [name for name in names[0] if name != "__index_level_0__"]
    column = _url_column(repr(first.url_of()), columns, max(pieces, key=len), url_column)
    identity = digest([(file.url_of(), entry.size, entry.modified) for file, entry in files])
    return UrlTable(pieces, columns, column, identity, needs=[first])


def _in_memory(tables: list[Table], url_column: str | None) -> UrlTable:
    _check_alike({table.name: list(table.columns) for table in tables})
    whole = first = tables[0]
    if tables[1:]:
        joined = {name: [cell for table in tables for cell in table.columns[name]] for name in first.columns}
        whole = Table(first.name, joined, delimiter=first.delimiter)
    piece = MemoryRows(_typed(whole))
    column = _url_column(whole.name, list(whole.columns), piece, url_column)
    notes = dict.fromkeys(storable_text(note) for table in (*tables, whole) for note in table.notes)
    # Without its secrets, so that a build can resume with URLs that have been signed again.
    identity = contents_digest([(name, storable(cells)) for name, cells in piece.columns.items()])
    return UrlTable([piece], list(whole.columns), column, identity, notes=list(notes))


def _read_text(file: Folder, clues: Clues) -> Table:
    data, name = read_file(file), repr(file.url_of())
    if data.startswith(WORKBOOK_SIGNATURES) or is_named_json(file) or re.match(rb'\s*\{\s*"', data):
        return read_table(file, clues)
    text = decode_text(data, name)
    lines = {n: line for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if _is_plain_list(lines.values(), file):
        return table_of({n: (line.strip(),) for n, line in lines.items()}, name, "\t", clues)
    try:
        return parse_delimited(text, name, clues)
    except SourceError:
        # Published caption sets are tab-separated with no quoting, and their captions hold stray quotes.
        rows = {n: tuple(map(str.strip, line.split("\t"))) for n, line in lines.items()}
        if len(widths := set(map(len, rows.values()))) != 1 or widths == {1}:
            raise
        return table_of(rows, name, "\t", clues)


def _is_plain_list(lines: Iterable[str], file: Folder) -> bool:
    """Whether each line is one URL, in which a comma or a semicolon parts nothing."""
    rows = [line.strip() for line in lines if not line.startswith("#")]
    if (
        any(re.search(r'^"|\t', row) for row in rows)
        or 2 * sum(map(_is_web_url, rows)) < len(rows)
        or not rows
    ):
        return False
    if not _is_web_url(rows[0]):
        return plain(rows[0]) in _URL_HEADERS
    marks = " " if re.search(r"\.txt(\.\w+)?$", file.url, re.IGNORECASE) else " ,;|"
    return not any(all(mark in row for row in rows) for mark in marks)


def _typed(table: Table) -> Columns:
    rows = range(len(next(iter(table.columns.values()), ())))
    if not rows:
        raise SourceError(f"There are no rows in {table.name}. A table needs a row for each URL.")
    return {name: typed_cells(table, name, rows) for name in table.columns}


def storable(value: Any) -> Any:
    """Return a cell or a column with the secrets stripped from every URL in it."""
    if isinstance(value, str):
        return storable_text(value)
    if isinstance(value, bytes) and _is_web_url(value):
        return storable_text(url_text(value)).encode()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
        return storable(value.tolist())
    return [storable(item) for item in value] if isinstance(value, list | tuple) else value


def _url_column(name: str, columns: list[str], piece: TablePiece, wanted: str | None) -> str:
    headers = Table(name, dict.fromkeys(columns))
    if wanted is not None:
        return headers.column_for("url_column", wanted)
    if evident := headers.named(_URL_HEADERS):
        return evident[0]
    sample = piece.part(0, _SAMPLED_ROWS).read() if len(piece) else {}
    found = [column for column, cells in sample.items() if 2 * sum(map(_is_web_url, cells)) >= len(cells)]
    if len(found) != 1:
        problem = f"Several columns of {name} hold" if found else f"No column of {name} holds"
        raise SourceError(
            f"{problem} http or https URLs. Give url_column (--url-column) as one of {some_of(found or columns, 20)}."
        )
    return found[0]


def _check_alike(columns: dict[str, list[str]]) -> None:
    first, expected = next(iter(columns.items()))
    for name, own in columns.items():
        if set(own) != set(expected):
            raise SourceError(
                f"{first} has the columns {some_of(expected, 20)}, but {name} has {some_of(own, 20)}. "
                "Give files that have the same columns."
            )


@contextmanager
def _opened(file: Folder, size: int) -> Iterator[Any]:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(
            RangeFile(file, "", size), buffer_size=_BUFFER_BYTES, pre_buffer=False
        ) as parquet:
            yield parquet
    except ImgParquetError:
        raise
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise SourceError(
            f"{file.url_of()!r} is not a whole Parquet file ({error}). Write it again."
        ) from None
