"""A table of changes, and the one row of a dataset that each of its keys names."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from imgparquet._build.known import scan_column
from imgparquet._check import column_name
from imgparquet._format.keys import deleted_among
from imgparquet._fs.folder import Folder, StorageOptions
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._read.views import View
from imgparquet._tables.header import Clues
from imgparquet._tables.keys import KeyIndex, guessed_index, key_column_for_join, key_text
from imgparquet._tables.reading import check_table, read_table
from imgparquet._tables.table import StoredColumn, Table, is_missing
from imgparquet._text import counted, some_of
from imgparquet.errors import ImgParquetWarning, SourceError


@dataclass(frozen=True)
class Matched:
    table: Table  # without its column of keys
    table_rows: list[int]
    rows: np.ndarray  # the snapshot's row for each of those, ascending

    def warn_of_doubts(self) -> None:
        for note in self.table.notes:
            warnings.warn(note, ImgParquetWarning, stacklevel=4)


def match_table(ds: Dataset, given: Any, on: Any, taker: str, *, keys_only: bool = False) -> Matched:
    """Read a table as `join` does. Each key must name exactly one row of the view."""
    view = view_of(ds)
    # A `select` narrows what is read, and not what an edit may look at.
    view = replace(view, columns=tuple(view.source.schema.fields))
    view.scalar_field(column_name("on", on), "on")
    table = read_table(check_table(given, taker, _options_for(given, view.folder)), Clues(on))
    key_column = "column1" if list(table.columns) == ["column1"] else key_column_for_join(table, on)
    if table.named([on]):
        index = KeyIndex(table, key_column)
    else:
        _check_is_a_header(view, on, table, key_column)
        index = guessed_index(table, key_column, "Call the one that names the images 'path'.")
    others = replace(
        table, columns={n: cells for n, cells in table.columns.items() if n != key_column and not keys_only}
    )
    _check_keys(table.columns[key_column], others, index)

    found = _rows_by_key(view, on, table, key_column, index)
    if unmatched := [key for key in index.row_of if key not in found]:
        among = "this view of " if len(view.rows) < view.snapshot.rows else ""
        more = f", nor {counted(len(unmatched) - 1, 'more key')}" if unmatched[1:] else ""
        raise SourceError(
            f"{table.where(index.row_of[unmatched[0]])}: no row of {among}{ds.url!r} has the {on} "
            f"{unmatched[0]!r}{more}. Nothing was changed. Correct such keys, or take their rows out of the table."
        )
    for key, matches in found.items():
        if len(matches) > 1:
            raise SourceError(
                f"{table.where(index.row_of[key])}: the key {key!r} fits {len(matches):,} rows of {ds.url!r} "
                f"({some_of(matches.values(), 3)}). Nothing was changed. Use keys that each name one row, "
                "or pick the rows with where()."
            )
    pairs = sorted((next(iter(matches)), index.row_of[key]) for key, matches in found.items())
    return Matched(others, [number for _, number in pairs], np.array([row for row, _ in pairs], np.int64))


def rows_in_table(ds: Dataset, table: Any, on: str) -> Dataset:
    """Return a view of the rows that a table's keys name. Its other columns play no part."""
    matched = match_table(ds, table, on, "--table", keys_only=True)
    matched.warn_of_doubts()
    return Dataset(View.whole(view_of(ds).only_source)).subset(matched.rows)


def _options_for(table: Any, folder: Folder) -> StorageOptions:
    """A table on the dataset's kind of storage is opened with the dataset's options."""
    return folder.options if str(table).startswith(f"{folder.protocol}://") else None


def _check_is_a_header(view: View, on: str, table: Table, title: str) -> None:
    """The first key of a list passes for a header if it looks unlike the others."""
    has_header = table.delimiter is not None and title != "column1"
    if has_header and any(title in values for _, values in scan_column(view, on)):
        raise SourceError(
            f"{table.name} begins with {title!r}, which looks like a header but is the {on} of a row. "
            f"Nothing was changed. Put a line with the columns' names above it, such as {on!r}."
        )


def _check_keys(keys: Any, values: Table, index: KeyIndex) -> None:
    columns = [cells for cells in values.columns.values() if not isinstance(cells, StoredColumn)]
    for row, key in enumerate(keys):
        if is_missing(key) and not all(is_missing(cells[row]) for cells in columns):
            raise SourceError(f"{values.where(row)}: the key is blank. Fill it in, or delete that row.")
    for key, (first, *rest) in index.repeats.items():
        if different := [row for row in rest if not values.rows_agree(first, row)]:
            raise SourceError(
                f"{values.where(first, different[0])}: the key {key!r} has rows that differ. Keep one."
            )


def _rows_by_key(
    view: View, on: str, table: Table, key_column: str, index: KeyIndex
) -> dict[str, dict[int, Any]]:
    """Return the rows that each key fits, with their values.

    A key that is the whole value of a row fits no other, even once that row is deleted.
    """
    found: dict[str, dict[int, Any]] = defaultdict(dict)
    for rows, values in scan_column(view, on):
        for row, value in zip(rows.tolist(), values, strict=True):
            if not is_missing(value) and (key := key_text(value)) in index.row_of:
                found[key][row] = value
    if len(found) == len(index.row_of):
        return found
    exact = set(found) | deleted_among(view.folder, view.snapshot, on, list(index.row_of))
    rest = [
        None if is_missing(cell) or key_text(cell) in exact else cell for cell in table.columns[key_column]
    ]
    index = KeyIndex(replace(table, columns={key_column: rest}), key_column)
    for rows, values in scan_column(view, on):
        for row, value in zip(rows.tolist(), values, strict=True):
            if (loose := index.find(value)) is not None and key_text(value) not in exact:
                found[loose][row] = value
    return found
