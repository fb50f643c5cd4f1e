"""`labels=TABLE`: each image's row in a table, and the label and other values in that row."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from imgparquet._check import column_name
from imgparquet._fs.folder import StorageOptions
from imgparquet._schema.unischema import Hint
from imgparquet._sources.labels.classes import Pinned
from imgparquet._sources.labels.image_labels import (
    Labels,
    labels_from_lists,
    labels_from_names,
    names_in_label,
)
from imgparquet._tables.cell_values import parse_numbers, slip_among_decimals, typed_cells
from imgparquet._tables.header import Clues
from imgparquet._tables.keys import KeyIndex, guessed_index, key_column_for_images, key_text
from imgparquet._tables.reading import check_table, read_table
from imgparquet._tables.table import LABEL_HEADERS, Table, free_name, is_missing
from imgparquet._text import composed, some_of
from imgparquet.errors import NotFoundError, SourceError


class LabelTable:
    def __init__(
        self, source: Any, key_column: str | None, label_column: str | None, storage_options: StorageOptions
    ) -> None:
        for option, name in (("key_column", key_column), ("label_column", label_column)):
            if name is not None:
                column_name(option, name)
        self.source = check_table(source, 'labels, unless it is "folder",', storage_options)
        self.key_column, self.label_column = key_column, label_column

    def match(
        self, paths: Sequence[str], pinned: Pinned | None, *, separator: str | None, taken: list[str]
    ) -> Labels:
        """Label the images. `taken` are the names that the table's other columns cannot keep."""
        try:
            table = read_table(self.source, Clues(self.key_column, self.label_column, paths))
        except NotFoundError as error:
            raise NotFoundError(f'{error} labels is "folder" or a table.') from None
        key_column, label_column, index = self.choose_columns(table, paths)
        keys = index.match_all(paths)
        if not any(keys):
            found = f"are like {some_of(index.row_of, 3)}" if index.row_of else "are blank"
            raise SourceError(
                f"No key in column {key_column!r} of {table.name} matches an image. The keys {found}, "
                f"and the images are like {some_of(paths, 3)}. Check key_column and root."
            )
        values = {name: column for name, column in table.columns.items() if name != key_column}
        index.check_repeats(replace(table, columns=values), keys)

        # Only rows that have an image settle the types and classes, so that a line of totals does no harm.
        labelled = [position for position, key in enumerate(keys) if key is not None]
        rows = [index.row_of[key] for key in keys if key is not None]
        place = np.zeros(len(paths), np.int64)
        place[labelled] = np.arange(len(labelled))
        if separator is None:
            labels = _read_labels(table, label_column, rows, [paths[n] for n in labelled], pinned)
            labels.numbers["label"] = labels.numbers["label"][place]
        else:
            cell_rows = [None if key is None else index.row_of[key] for key in keys]
            labels = _read_lists(table, label_column, cell_rows, paths, pinned, separator)

        labels.missing = {labelled[n]: reason for n, reason in labels.missing.items()}
        labels.missing |= {
            n: "the label table has no row for it" for n, key in enumerate(keys) if key is None
        }
        if others := [name for name in table.columns if name not in (key_column, label_column)]:
            labels.others = _other_columns(table, others, rows, taken)
            labels.numbers["row"] = place
        labels.notes += table.notes + index.note_on_unused(keys, len(table.columns[key_column]))
        return labels

    def choose_columns(self, table: Table, paths: Sequence[str]) -> tuple[str, str, KeyIndex]:
        """Return the key column, the label column, and the index of the keys."""
        label = self.label_column and table.column_for("label_column", self.label_column)
        if self.key_column is not None:
            key = table.column_for("key_column", self.key_column)
            return key, label or _find_label_column(table, key), KeyIndex(table, key)
        key = key_column_for_images(table, paths, label)
        label = label or _find_label_column(table, key)
        return key, label, guessed_index(table, key, "Give key_column to say which names the images.")


def _find_label_column(table: Table, key_column: str) -> str:
    others = [name for name in table.columns if name != key_column]
    for candidates in (table.named(["label"]), table.named(LABEL_HEADERS), others):
        if len(names := [name for name in candidates if name != key_column]) == 1:
            return names[0]
    if not others:
        raise SourceError(
            f"{table.name} has only the column {key_column!r}. Add a column of labels. To keep just the images "
            'that it lists, use labels="folder" and join(table, on="path", missing="drop").'
        )
    raise SourceError(
        f"It is not evident which column of {table.name} holds the labels. "
        f"Give label_column as one of {some_of(others, 20)}, or add them all with join(table, on='path')."
    )


def _read_labels(
    table: Table, column: str, rows: list[int], paths: list[str], pinned: Pinned | None
) -> Labels:
    """Return labels for the images that have these rows."""
    cells = [table.columns[column][row] for row in rows]
    for row, cell in zip(rows, cells, strict=True):
        if isinstance(cell, list | tuple | dict | np.ndarray):
            raise SourceError(
                f"{table.where(row)}: the label holds several values. "
                "Give label_separator to take them all, or add the column with join(table, on='path')."
            )
    values = [None if is_missing(cell) else cell for cell in cells]
    if classes := table.hints.get(column, Hint()).classes:  # a dataset's numbers stand for its names
        pinned, name_of = pinned or [dict(enumerate(classes))], dict(enumerate(classes))
        values = [None if value is None else name_of.get(value, value) for value in values]
    elif pinned is None and any(isinstance(value, str) for value in values):
        values = _as_numbers(table, column, rows) or values
    present = [value for value in values if value is not None]
    if not present:
        raise _all_blank(table, column)
    has_floats = any(issubclass(kind, float | np.floating | Decimal) for kind in set(map(type, present)))
    if pinned is None and has_floats and not any(isinstance(value, str) for value in present):
        labels = Labels({"label": np.array([0.0 if value is None else float(value) for value in values])})
    else:
        names = [None if v is None else v.strip() if isinstance(v, str) else key_text(v) for v in values]
        labels = labels_from_names(paths, names, pinned)
        labels.notes += _note_on_lookalikes(set(filter(None, names)), table) if pinned is None else []
    for position, (cell, value) in enumerate(zip(cells, values, strict=True)):
        if value is None:
            labels.missing[position] = (
                f"its label is {'blank' if is_missing(cell) else repr(cell)} in the table"
            )
    return labels


def _read_lists(
    table: Table,
    column: str,
    rows: list[int | None],
    paths: Sequence[str],
    pinned: Pinned | None,
    separator: str,
) -> Labels:
    """Return several labels for each image. A blank cell says that it has none."""
    cells = (None if row is None else table.columns[column][row] for row in rows)
    lists = [
        names_in_label(
            None if is_missing(cell) else key_text(cell) if isinstance(cell, float) else cell, separator
        )
        for cell in cells
    ]
    if not any(lists):
        raise _all_blank(table, column)
    own = table.hints.get(column, Hint()).classes  # a dataset's numbers stand for its names
    if own:
        name_of = {str(number): name for number, name in enumerate(own)}
        lists = [[name_of.get(name, name) for name in names] for names in lists]
    labels = labels_from_lists(paths, lists, pinned or ([dict(enumerate(own))] if own else None))
    labels.notes += _note_on_lookalikes(set().union(*lists), table) if pinned is None else []
    return labels


def _all_blank(table: Table, column: str) -> SourceError:
    return SourceError(f"The column {column!r} of {table.name} is blank for every image. Check label_column.")


def _as_numbers(table: Table, column: str, rows: list[int]) -> list[Any] | None:
    """Return the labels as numbers, if that is what their text says."""
    if table.delimiter is None:
        texts = ["" if is_missing(cell) else str(cell).strip() for cell in table.columns[column]]
        table = replace(table, columns={column: texts})
    cells = table.columns[column]
    if (numbers := parse_numbers(table, column, rows)) is not None:
        return [numbers.get(cells[row]) for row in rows]
    # One slip among measurements would otherwise make a class of each of them.
    if (row := slip_among_decimals(table, column, rows)) is not None:
        raise SourceError(
            f"{table.where(row)}: the label {cells[row]!r} is not a number written like the others. "
            "Correct it, or give classes if the labels are names."
        )
    return None


def _note_on_lookalikes(names: set[str], table: Table) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for name in sorted(set(map(composed, names))):
        bare = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;\0")
        spellings.setdefault(" ".join(bare.replace("_", " ").split()), []).append(name)
    alike = [name for group in spellings.values() if len(group) > 1 for name in group]
    note = f"Labels in {table.name} that look alike are different classes: {some_of(alike, 6)}."
    return [note] if alike else []


def _other_columns(table: Table, names: list[str], rows: list[int], taken: list[str]) -> Table:
    others = Table(table.name, {})
    for name in names:
        kept = free_name(name, taken, table.columns)
        if kept != name:
            table.notes.append(
                f"The column {name!r} of {table.name} is stored as {kept!r}, since its name is taken."
            )
        others.columns[kept] = typed_cells(table, name, rows)
        if name in table.hints:
            others.hints[kept] = table.hints[name]
    return others
