"""`Source.join`: adding a table's columns to each row."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from imgparquet._build.chunk import NamedRow, Rejection
from imgparquet._build.steps import RowStep
from imgparquet._check import column_name, flag, one_of
from imgparquet._digests.fingerprint import digest
from imgparquet._fs.folder import StorageOptions
from imgparquet._schema.unischema import Hint, UnischemaField
from imgparquet._schema.values import as_array
from imgparquet._tables.cell_values import typed_cells
from imgparquet._tables.header import Clues
from imgparquet._tables.keys import KeyIndex, guessed_index, key_column_for_join, key_text
from imgparquet._tables.reading import check_table, is_dataset, open_if_dataset, read_table
from imgparquet._tables.table import StoredColumn, Table, is_missing
from imgparquet._text import printable, some_of
from imgparquet.errors import ColumnError, ImgParquetWarning, SchemaError, SourceError

_MISSING = ("reject", "drop", "keep", "null", "error")
_NO_ROW = "has no row whose key is"


def join_step(table: Any, *, on: str, missing: str, many: bool, storage_options: StorageOptions) -> "Join":
    """Read the table now, so that its faults show before a build starts."""
    column_name("on", on)
    one_of("missing", missing, _MISSING)
    many = flag("many", many, takes_numbers=False)
    source = open_if_dataset(check_table(table, "join", storage_options))
    whole = read_table(source, Clues(on))
    key_column = key_column_for_join(whole, on)
    if whole.named([on]):
        index = KeyIndex(whole, key_column)
    else:
        index = guessed_index(whole, key_column, "Call the one that names the images 'path'.")
    count = len(whole.columns[key_column])
    values = Table(
        whole.name,
        {name: typed_cells(whole, name, range(count)) for name in whole.columns if name != key_column},
        whole.lines,
        hints={name: hint for name, hint in whole.hints.items() if name != key_column},
    )
    for note in whole.notes:
        warnings.warn(note, ImgParquetWarning, stacklevel=3)
    blank: set[int] = set()
    if many:
        # A row with nothing but its key is how a table says that an image has no boxes.
        if not any(isinstance(column, StoredColumn) for column in values.columns.values()):
            blank = {row for row in range(count) if all(is_missing(c[row]) for c in values.columns.values())}
        values = _as_arrays(values, blank)
    else:
        index.check_repeats(values, index.repeats)
    return Join(on, missing, many, index, values, count, blank, source if is_dataset(source) else None)


@dataclass(frozen=True, repr=False)
class Join(RowStep):
    on: str
    missing: str
    many: bool
    index: KeyIndex
    values: Table
    count: int
    blank: set[int]
    dataset: Any  # the joined Dataset or None, for resumes and the feature store's lineage

    def apply_to_row(self, row: NamedRow) -> Iterable[dict[str, Any] | Rejection]:
        self._check_columns(row)
        value = row.values[self.on]
        key = self.index.find(value)
        if key is None and self.missing not in ("keep", "null"):
            reason = f"{self.values.name} {_NO_ROW} {key_text(value)!r}"
            if self.missing == "error":
                raise SourceError(
                    f"Cannot join {printable(row.where)}: {reason}. Add one, or change `missing`."
                )
            return (Rejection(row.where, reason),) if self.missing == "reject" else ()
        if self.many:
            rows = (
                [] if key is None else [number for number in self.index.rows(key) if number not in self.blank]
            )
            added = {name: _gather(column, rows) for name, column in self.values.columns.items()}
        else:
            added = (
                dict.fromkeys(self.values.columns) if key is None else self.values.row(self.index.row_of[key])
            )
        return (row.values | added,)

    @property
    def reviews_paths(self) -> bool:
        return self.on == "path"

    def review(self, paths: Sequence[str]) -> list[str]:
        """Given all the images' paths, refuse a key that fits several, and return notes on unused rows."""
        if not self.reviews_paths:
            return []
        keys = self.index.match_all(paths)
        for path in (path for path, key in zip(paths, keys, strict=True) if key is None):
            if (key := self.index.find(path)) is not None:
                raise SourceError(
                    f"{self.values.where(self.index.row_of[key])}: the key {key!r} is one image's path, and "
                    f"also fits {path!r}, which has no row. Add a row for it."
                )
        return self.index.note_on_unused(keys, self.count)

    def may_accept(self, rejection: Rejection) -> bool:
        return _NO_ROW in rejection.reason and (
            self.on != "path" or self.index.find(rejection.path) is not None
        )

    def digest(self) -> str:
        return digest(
            self.on, self.missing, self.many, self.index.row_of, self.index.repeats, self.values.digest()
        )

    def holders(self) -> dict[str, Any]:
        # A joined dataset's arrays are read by the tasks, so no digest has seen them.
        joined = {} if self.dataset is None else {"the joined dataset": self.dataset}
        return {**self.values.details(), **joined}

    def update_hints(self, hints: dict[str, Hint]) -> dict[str, Hint]:
        return hints | self.values.hints

    def _check_columns(self, row: NamedRow) -> None:
        if self.on not in row.values:
            raise ColumnError(
                f"join is on {self.on!r}, but {printable(row.where)} has only {some_of(row.values, 20)}."
            )
        if not isinstance(value := row.values[self.on], str) and np.ndim(value):
            raise SchemaError(
                f"join is on {self.on!r}, which has the shape {np.shape(value)} in {printable(row.where)}. "
                "Join on text or a number, such as 'path'."
            )
        if not row.values.keys().isdisjoint(self.values.columns):
            clashes = [name for name in self.values.columns if name in row.values]
            raise SchemaError(
                f"Both {printable(row.where)} and {self.values.name} have {some_of(clashes)}. "
                "Rename the table's, or leave the source's out with select()."
            )


def _as_arrays(table: Table, blank: set[int]) -> Table:
    """Make each column one array to gather from, and declare that the first dimension varies."""
    arrays = Table(table.name, {}, table.lines)
    for name, column in table.columns.items():
        hint = table.hints.get(name, Hint())
        if hint.field and isinstance(column, StoredColumn):
            arrays.columns[name], dtype, shape = column, hint.field.numpy_dtype, hint.field.shape
        else:
            is_ready = isinstance(column, np.ndarray) and column.dtype != object
            arrays.columns[name] = array = column if is_ready else _stack(table, name, blank)
            dtype, shape = array.dtype, array.shape[1:]
        arrays.hints[name] = replace(hint, field=UnischemaField(name, dtype, (None, *shape)))
    return arrays


def _stack(table: Table, name: str, blank: set[int]) -> np.ndarray:
    cells = table.columns[name]
    example = next((cell for cell in cells if cell is not None), "")
    # An array has no None: a gap is NaN among numbers, and empty among texts.
    gap = "" if isinstance(example, str) else np.full(np.shape(example), np.nan)
    filled = [example if row in blank else gap if cell is None else cell for row, cell in enumerate(cells)]
    if isinstance(example, str) and all(isinstance(cell, str) for cell in filled):
        return np.array(filled, np.dtypes.StringDType())  # fixed width would pad all to the longest
    return as_array(filled, name, table.name)


def _gather(column: Any, rows: list[int]) -> Any:
    if isinstance(column, StoredColumn):
        return [column[row] for row in rows]
    gathered = column[rows]
    return np.array(gathered.tolist(), np.str_) if gathered.dtype.kind == "T" else gathered
