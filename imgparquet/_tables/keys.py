"""Which column of a table holds its keys, and which rows a path or another value stands for."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import compress
from typing import Any

import numpy as np

from imgparquet._fs.names import has_image_extension
from imgparquet._tables.table import KEY_HEADERS, LABEL_HEADERS, Table, is_missing
from imgparquet._text import composed, counted, some_of
from imgparquet.errors import SourceError

_MAX_DEPTH = 32
_MAX_DIGITS = 20
_SAMPLE_SIZE = 1000


def key_column_for_join(table: Table, on: str) -> str:
    """A join has not seen its rows yet, so only the table itself can tell."""
    # Tables seldom call their column of file names "path".
    if on == "path" and not table.named([on]):
        if evident := table.named(KEY_HEADERS):
            return evident[0]
        if len(names := file_name_columns(table)) == 1:
            return names[0]
        if not names and "column1" in table.columns:  # a list with no header
            return "column1"
    return table.column_for("on", on)


def key_column_for_images(table: Table, paths: Sequence[str], label_column: str | None) -> str:
    """Return the column whose header says that it is the key, or else the one that matches the most images."""
    evident = [name for name in table.named(KEY_HEADERS) if name != label_column]
    unlikely = {label_column, *table.named(LABEL_HEADERS), *evident}
    others = [name for name in table.columns if name not in unlikely]
    sample = paths[:: len(paths) // _SAMPLE_SIZE + 1]

    @cache
    def matches(name: str) -> int:
        try:
            return len(set(map(KeyIndex(table, name).find, sample)) - {None})
        except SourceError:
            return 0

    if len(evident) == 1 and (len(others) < 2 or matches(evident[0])):
        return evident[0]
    best = max([*evident, *others], key=matches, default=None)
    rivals = [name for name in others if best in others and matches(name) == matches(best)]
    if best is None or (len(rivals) > 1 and (matches(best) or len(table.columns) > 2)):
        raise SourceError(
            f"It is not evident which column of {table.name} names the images, such as {paths[0]!r}. "
            f"Give key_column as one of {some_of(table.columns, 20)}."
        )
    return best


def guessed_index(table: Table, column: str, advice: str) -> "KeyIndex":
    """Index a column that the user did not name, unless a column of file names contradicts it.

    An `id` that only counts rows fits numbered images by chance.
    """
    index, rivals = KeyIndex(table, column), file_name_columns(table)
    for rival in rivals if column not in rivals else ():
        for row, cell in enumerate(table.columns[rival][:_SAMPLE_SIZE]):
            key = None
            with suppress(SourceError):  # a bare name may fit several longer keys, and then says nothing
                key = index.find(cell)
            if key is not None and row not in index.rows(key):
                raise SourceError(
                    f"{table.where(row, index.row_of[key])}: {cell!r} has one row by the column {rival!r}, "
                    f"and another by {column!r}. {advice}"
                )
    return index


class KeyIndex:
    """The keys of one column, as text."""

    def __init__(self, table: Table, column: str) -> None:
        self._table = Table(table.name, {}, table.lines)  # for messages, without the cells
        self.row_of: dict[str, int] = {}
        self.repeats: dict[str, list[int]] = {}  # all the rows of each key that has several
        cells = table.columns[column]
        if not isinstance(cells, list | np.ndarray):
            raise SourceError(f"The column {column!r} of {table.name} holds arrays, so it cannot be the key.")
        kinds = set(map(type, cells))
        self._has_numbers = table.is_workbook or any(issubclass(k, int | float | np.number) for k in kinds)
        for row, cell in enumerate(cells):
            if not is_missing(cell) and (first := self.row_of.setdefault(key := key_text(cell), row)) != row:
                self.repeats.setdefault(key, [first]).append(row)

    def rows(self, key: str) -> list[int]:
        return self.repeats.get(key) or [self.row_of[key]]

    def find(self, value: Any) -> str | None:
        """Return the key that a value matches. An image's path may also match by its end, or its stem."""
        if is_missing(value):
            return None
        text = key_text(value)
        if text in self.row_of:
            return text
        if isinstance(value, int | np.integer):
            return self._only(text, self._keys_by_number.get(text, ()))
        if has_image_extension(text):
            stem = text.rpartition(".")[0]
            if (key := self._find_path(text) or self._find_path(stem)) is not None:
                return key
            text = stem.rpartition("/")[2]
        # A column of numbers cannot have kept leading zeros.
        number = _as_number(text) if self._has_numbers else None
        return number if number in self.row_of else None

    def match_all(self, paths: Sequence[str]) -> list[str | None]:
        """Return each image's key. Two images may not share one, unless it is the whole path of either."""
        keys = [self.find(path) for path in paths]
        is_exact = [key == key_text(path) for key, path in zip(keys, paths, strict=True)]
        exact = set(compress(keys, is_exact))
        owner: dict[str, str] = {}
        for position, (key, path) in enumerate(zip(keys, paths, strict=True)):
            if key in exact:
                keys[position] = key if is_exact[position] else None
            elif key is not None and owner.setdefault(key, path) != path:
                raise SourceError(
                    f"{self._table.where(self.row_of[key])}: the key {key!r} fits both {owner[key]!r} and "
                    f"{path!r}. Write the keys as relative paths, with their extensions."
                )
        return keys

    def check_repeats(self, values: Table, keys: Iterable[str | None]) -> None:
        """Refuse any of these keys that has several rows, unless they hold the same values."""
        for key in keys:
            rows = self.repeats.get(key or "", [])
            if different := [row for row in rows[1:] if not values.rows_agree(rows[0], row)]:
                raise SourceError(
                    f"{self._table.where(rows[0], different[0])}: the key {key!r} has rows that differ. "
                    "Keep one, or gather them with join(table, on=..., many=True)."
                )

    def note_on_unused(self, keys: Sequence[str | None], total_rows: int) -> list[str]:
        used = set(keys) - {None}
        unused = total_rows - sum(len(self.rows(key)) for key in used if key is not None)
        return note_on_unused(unused, (key for key in self.row_of if key not in used), self._table.name)

    def _find_path(self, path: str) -> str | None:
        if path in self.row_of:
            return path
        if longer := self._keys_by_end.get(path):
            return self._only(path, longer)
        for end in path_ends(path):
            if end in self.row_of:
                return end
        return None

    def _only(self, value: str, keys: Sequence[str]) -> str | None:
        if len(keys) > 1:
            raise SourceError(
                f"{self._table.where(*(self.row_of[key] for key in keys[:2]))}: both {keys[0]!r} and "
                f"{keys[1]!r} fit {value!r}. Remove one, or set root so that paths are written like the keys."
            )
        return keys[0] if keys else None

    @cached_property
    def _keys_by_end(self) -> dict[str, list[str]]:
        """Keys may start above the root, as in C:/data/cat/1.jpg."""
        keys: dict[str, list[str]] = {}
        for key in self.row_of:
            for end in path_ends(key):
                keys.setdefault(end, []).append(key)
        return keys

    @cached_property
    def _keys_by_number(self) -> dict[str | None, list[str]]:
        keys: dict[str | None, list[str]] = {}
        for key in self.row_of:
            keys.setdefault(_as_number(key), []).append(key)
        return keys


def note_on_unused(rows: int, keys: Iterable[str], table: str) -> list[str]:
    examples = some_of(keys) or "their keys are blank"
    return [f"No image was found for {counted(rows, 'row')} of {table}: {examples}."] if rows else []


def key_text(value: Any) -> str:
    if not isinstance(value, str):
        # A blank cell makes pandas turn a column of integers into floats.
        is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
        value = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
        value = str(int(value) if is_whole else value)
    return composed(value.strip().replace("\\", "/").removeprefix("./"))


def path_ends(path: str) -> list[str]:
    """Return b/c.jpg and c.jpg for a/b/c.jpg."""
    ends: list[str] = []
    while "/" in path and len(ends) < _MAX_DEPTH:
        ends.append(path := path.partition("/")[2])
    return ends


def file_name_columns(table: Table) -> list[str]:
    """Return the columns that start with an image's file name."""
    firsts = {name: cells[0] for name, cells in table.columns.items() if isinstance(cells, list | np.ndarray)}
    return [name for name, cell in firsts.items() if isinstance(cell, str) and has_image_extension(cell)]


def _as_number(text: str) -> str | None:
    return str(int(text)) if text.isdecimal() and len(text) <= _MAX_DIGITS else None
