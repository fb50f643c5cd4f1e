"""A table in memory, whatever it was read from."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imgparquet._digests.captured import contents_digest
from imgparquet._digests.fingerprint import digest
from imgparquet._schema.unischema import Hint
from imgparquet._text import some_of
from imgparquet.errors import ColumnError, SourceError

# Headers that are evidently a key or a label, as `plain` spells them. The most telling come first.
KEY_HEADERS = (
    *("path", "filepath", "imagepath", "imgpath", "relativepath", "filename", "imagefile", "imagefilename"),
    *("imagename", "imgname", "fname", "file", "image", "img", "photo", "imageid", "imgid"),
    *("id", "key", "name"),
)
LABEL_HEADERS = ("label", "labels", "class", "classname", "classid", "category", "categoryid", "target")
_MAX_COLUMNS = 20_000  # a spreadsheet has 16,384
_MAX_PADDING = 500  # cells of the table for each that the file gives


@dataclass(frozen=True)
class StoredColumn:
    """Some rows of a Dataset's arrays, which may be too large to hold. Workers read the cells that they need."""

    dataset: Any
    name: str
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return self.dataset[self.rows[row]][self.name]

    def __repr__(self) -> str:
        # This is what a resume compares.
        from imgparquet._read.dataset import view_of

        view = view_of(self.dataset)
        snapshot = view.snapshot_id if self.dataset.snapshot is None else self.dataset.snapshot
        return f"{self.name} of {view.name}, snapshot {snapshot}, rows {self.rows}"


@dataclass(frozen=True)
class Table:
    """A column is a list or an array, with None for a missing value."""

    name: str  # for messages
    columns: dict[str, Any]
    lines: Sequence[int] | None = None  # where each row starts, in a text file
    delimiter: str | None = None  # set while the cells are still a CSV's text
    hints: dict[str, Hint] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # doubts that came up in reading it
    memo: dict[str, set[str]] = field(default_factory=dict)  # what takes a pass over every cell to find
    is_workbook: bool = False  # whose numbers have a decimal point, and no leading zeros

    def row(self, number: int) -> dict[str, Any]:
        values = ((name, column[number]) for name, column in self.columns.items())
        # Copied, since several rows may get the same value and a user's function may change it.
        return {name: v.copy() if isinstance(v, np.ndarray | list) else v for name, v in values}

    def where(self, *rows: int) -> str:
        numbers = " and ".join(str(row if self.lines is None else self.lines[row]) for row in rows)
        return f"{self.name}, {'row' if self.lines is None else 'line'}{'s' * (len(rows) > 1)} {numbers}"

    def named(self, headers: Iterable[str]) -> list[str]:
        """Return the columns with these headers, whatever their case and spacing."""
        return [name for header in headers for name in self.columns if plain(name) == plain(header)]

    def column_for(self, option: str, wanted: str) -> str:
        names = [wanted] if wanted in self.columns else self.named([wanted])
        if len(names) != 1:
            raise ColumnError(
                f"{option}={wanted!r} must name one column of {self.name}, "
                f"whose columns are {some_of(self.columns, 20)}."
            )
        return names[0]

    def rows_agree(self, first: int, second: int) -> bool:
        pairs = ((column[first], column[second]) for column in self.columns.values())
        return all(
            a == b if type(a) is type(b) is str else contents_digest(a) == contents_digest(b)
            for a, b in pairs
        )

    def details(self) -> dict[str, str]:
        """Return digests of what `digest` misses: a Dataset's cells, and where a list's numbers end."""
        columns = [column for column in self.columns.values() if not isinstance(column, np.ndarray)]
        return {"the table": contents_digest(columns)} if columns else {}

    def digest(self) -> str:
        return digest(self.columns, [hint.classes for hint in self.hints.values()])


def check_size(columns: int, rows: int, cells: int, name: str) -> None:
    if columns > _MAX_COLUMNS:
        raise SourceError(f"{name} has {columns:,} columns, and {_MAX_COLUMNS:,} is the limit.")
    # Filling in the cells that rows leave out would take memory out of all proportion to the file.
    if columns * rows > max(10**6, _MAX_PADDING * cells):
        raise SourceError(
            f"{name} has {columns:,} columns, but its rows leave nearly all out. Give every row the same columns."
        )


def free_name(name: str, taken: Container[str], beside: Container[str]) -> str:
    """Return the name under which a table's column is stored, if it must make way for one that is `taken`."""
    stored = name
    # Spark and DuckDB take Path and path for one name.
    while stored.casefold() in taken or (stored != name and stored in beside):
        stored = f"table_{stored}"
    return stored


def plain(header: str) -> str:
    return re.sub(r"[\s_#-]+", "", header.casefold())


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float | np.floating) and value != value)
