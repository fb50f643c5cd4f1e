"""Reading a table from a file, a workbook, a DataFrame, an Arrow table or a Dataset."""

import io
import os
import re
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._fs.compression import DAMAGE, decompressed, is_compressed
from imgparquet._fs.folder import Folder, StorageOptions
from imgparquet._fs.names import is_hidden
from imgparquet._fs.urls import open_folder
from imgparquet._schema.codecs import CompressedImageCodec, CompressedNdarrayCodec
from imgparquet._schema.unischema import Hint
from imgparquet._tables.header import Clues, TextRows, table_of
from imgparquet._tables.table import StoredColumn, Table
from imgparquet._tables.text_files import decode_text, parse_delimited, parse_json
from imgparquet._text import some_of
from imgparquet.errors import MissingExtraError, NotFoundError, OptionError, SourceError

WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_MAX_FILE_BYTES = 2**32
_BLOCK_BYTES = 2**24


def check_table(table: Any, option: str, storage_options: StorageOptions) -> Any:
    """Return what `read_table` takes, without touching storage."""
    if isinstance(table, str | os.PathLike):
        return open_folder(table, storage_options)
    if (
        isinstance(table, Table)
        or is_dataset(table)
        or _is_pandas(table)
        or hasattr(table, "__arrow_c_stream__")
    ):
        return table
    raise OptionError(
        f"{option} takes a CSV, TSV, JSON Lines, Parquet or Excel file, a DataFrame or a Dataset, "
        f"not {type(table).__name__}."
    )


def is_dataset(value: Any) -> bool:
    from imgparquet._read.dataset import Dataset

    return isinstance(value, Dataset)


def open_if_dataset(source: Any) -> Any:
    """Return the Dataset for a folder of Parquet files, and anything else as it is."""
    from imgparquet._read.dataset import open_dataset

    if isinstance(source, Folder) and (entry := source.stat()) and entry.is_folder:
        return open_dataset(source.url, storage_options=source.options)
    return source


def read_table(source: Any, clues: Clues) -> Table:
    source = open_if_dataset(source)
    if isinstance(source, Table):
        return source
    if isinstance(source, Folder):
        table = _from_file(source, clues)
    elif is_dataset(source):
        table = _from_dataset(source)
    else:
        table = _from_pandas(source) if _is_pandas(source) else _from_arrow(source, "the table")
    if not any(map(len, table.columns.values())):
        raise SourceError(f"There are no rows in {table.name}. A table needs a row for each key.")
    return table


def read_file(file: Folder) -> bytes:
    """Return a file's content, unpacked if it is compressed or alone in a zip."""
    if (entry := file.stat()) is None:
        raise NotFoundError(f"The file {file.url_of()!r} does not exist. Check the path.")
    _check_length(entry.size, file)
    data = file.read("")
    try:
        if (stream := _unpacking(data, file)) is None:
            return data
        unpacked = io.BytesIO()
        while block := stream.read(_BLOCK_BYTES):
            _check_length(unpacked.tell() + unpacked.write(block), file)
        return unpacked.getvalue()
    except SourceError:
        raise
    except (*DAMAGE, RuntimeError) as error:  # zipfile's, for a password
        raise SourceError(
            f'{file.url_of()!r} cannot be unpacked ({error}). Fetch it again, or save it as "CSV UTF-8".'
        ) from None


def is_named_json(file: Folder) -> bool:
    return re.search(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zst|zip))?$", file.url.lower()) is not None


def _unpacking(data: bytes, file: Folder) -> Any:
    if not data.startswith(b"PK\3\4"):
        return decompressed(io.BytesIO(data), data) if is_compressed(data) else None
    archive = zipfile.ZipFile(io.BytesIO(data))
    members = [info for info in archive.infolist() if not info.is_dir() and not is_hidden(info.filename)]
    _check_length(sum(info.file_size for info in members), file)
    return archive.open(members[0]) if len(members) == 1 else None  # a workbook is a zip of several


def _check_length(length: int, file: Folder) -> None:
    if length > _MAX_FILE_BYTES:
        raise SourceError(
            f"{file.url_of()!r} holds more than {_MAX_FILE_BYTES // 2**30} GiB, the limit for a table. "
            "Split it, or leave out columns."
        )


def _from_file(file: Folder, clues: Clues) -> Table:
    data, name = read_file(file), repr(file.url_of())
    if data.startswith(WORKBOOK_SIGNATURES):
        return _from_workbook(data, name, clues)
    if data.startswith(b"PAR1") or file.url.lower().endswith(".parquet"):
        import pyarrow.parquet as pq

        try:
            return _from_arrow(pq.ParquetFile(pa.BufferReader(data)).read(), name)
        except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
            raise SourceError(f"{name} is not a whole Parquet file ({error}). Write it again.") from None
    text = decode_text(data, name)
    if is_named_json(file) or re.match(r'\s*\{\s*"', text):
        return parse_json(text, name, clues)
    return parse_delimited(text, name, clues)


def _from_workbook(data: bytes, name: str, clues: Clues) -> Table:
    """Read the only sheet that is filled, or else the only one that has the table."""
    sheets = read_sheets(data, name)
    for is_telling in (lambda cells: any(map(clues.is_key, cells)), clues.wants):
        sheets = {
            title: rows for title, rows in sheets.items() if any(map(is_telling, rows.values()))
        } or sheets
    if len(sheets) > 1:
        raise SourceError(
            f"It is not evident which sheet of {name} holds the table: {some_of(sheets, 10)}. "
            "Save that sheet alone, or give pandas.read_excel(file, sheet_name=...) as the table."
        )
    return replace(table_of(next(iter(sheets.values()), {}), name, "\t", clues), is_workbook=True)


def read_sheets(data: bytes, name: str) -> dict[str, TextRows]:
    """Return the filled rows of each sheet that is shown and has any."""
    try:
        import python_calamine as calamine
    except ImportError as error:
        raise MissingExtraError(
            f'{name} is a workbook. Run: pip install "imgparquet[excel]", or save it as "CSV UTF-8".'
        ) from error
    try:
        with calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
            sheets = {title: _sheet_rows(book.get_sheet_by_name(title)) for title in shown}
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception, and its class cannot be imported
        raise SourceError(
            f'{name} is not a workbook that can be read ({error}). Save the table as "CSV UTF-8".'
        ) from None
    return {title: rows for title, rows in sheets.items() if rows}


def _sheet_rows(sheet: Any) -> TextRows:
    rows = sheet.to_python(skip_empty_area=False)
    # A label that is merged over several rows belongs to each of them.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    texts = (
        (number, tuple(map(_cell_text, row)))
        for number, row in enumerate(rows, 1)
        if row.count("") < len(row)
    )
    return {number: cells for number, cells in texts if any(cells)}


def _cell_text(value: Any) -> str:
    # A workbook holds whole numbers as floats.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(int(value) if is_whole else value).strip()


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _from_pandas(frame: Any) -> Table:
    # An index that has a name, or is not just row numbers, is likely to hold the keys.
    has_keys = any(frame.index.names) or frame.index.dtype.kind not in "iu"
    frame = frame.to_frame() if frame.ndim == 1 else frame
    if has_keys and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    columns = [
        series.to_numpy(copy=True)
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufcM"
        else [None if absent else value for value, absent in zip(series, series.isna(), strict=True)]
        for _, series in frame.items()
    ]
    return _table("the DataFrame", [str(title) for title in frame.columns], columns)


def _from_arrow(source: Any, name: str) -> Table:
    try:
        table = pa.RecordBatchReader.from_stream(source).read_all()
    except (pa.ArrowException, TypeError) as error:
        raise OptionError(f"This {type(source).__name__} is no table with named columns ({error}).") from None
    return _table(name, table.column_names, [from_arrow_column(column) for column in table.columns])


def from_arrow_column(column: pa.ChunkedArray) -> Any:
    """Keep the width of numbers, which Python's own types would lose."""
    kind = column.type
    if _is_number(kind):
        if len(column) and not column.null_count:
            return np.from_dlpack(column.combine_chunks())
        scalar = kind.to_pandas_dtype()
        return [None if value is None else scalar(value) for value in column.to_pylist()]
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and _is_number(kind.value_type):
        return [
            np.from_dlpack(cell.values) if cell.is_valid and not cell.values.null_count else cell.as_py()
            for cell in column
        ]
    return column.to_pylist()


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _from_dataset(dataset: Any) -> Table:
    from imgparquet._read.dataset import name_of

    columns, hints = {}, {}
    for name, field in dataset.schema.fields.items():
        view = dataset.select([name])
        columns[name] = StoredColumn(view, name, range(len(view))) if field.shape else view[:][name]
        # Other codecs would lose detail on being applied again, or can only be read.
        is_exact = field.codec in (CompressedNdarrayCodec(), CompressedImageCodec("png"))
        hints[name] = Hint(classes=field.classes, field=field if is_exact else replace(field, codec=None))
    return Table(f"the dataset {name_of(dataset)!r}", columns, hints=hints)


def _table(name: str, titles: list[str], columns: list[Any]) -> Table:
    titles = [title.strip() or f"column{number}" for number, title in enumerate(titles, 1)]
    named = dict(zip(titles, columns, strict=True))
    if len(named) < len(titles):
        raise SourceError(f"Two columns of {name} are named {max(named, key=titles.count)!r}. Rename one.")
    return Table(name, named)
