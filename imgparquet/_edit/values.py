"""The values that an update or a new column gives, checked and put in the order of their rows."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk, RowNames, evened
from imgparquet._build.inference import Blueprint, Observation, unify
from imgparquet._digests.captured import contents_digest
from imgparquet._edit.keys import Matched, match_table
from imgparquet._edit.typed import cells_as_values, with_class_numbers, with_decimals_rounded
from imgparquet._format.manifest import DataFile
from imgparquet._read.dataset import Dataset, view_of
from imgparquet._read.views import View
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import Hint, UnischemaField
from imgparquet._schema.values import as_array
from imgparquet._tables.cell_values import typed_cells
from imgparquet._tables.table import StoredColumn, Table, is_missing, plain
from imgparquet._text import counted, printable, some_of
from imgparquet.errors import ColumnError, OptionError, SchemaError

_STORED_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Same:
    """One value for any number of rows, which is sent and encoded once."""

    value: Any


@dataclass(frozen=True)
class Assignment:
    rows: np.ndarray  # ascending, each once
    columns: dict[str, Any]  # a `Same`, or a value for each row: an array, a list or a `StoredColumn`
    wheres: RowNames

    def between(self, start: int, stop: int) -> "Assignment":
        """Return the part for these rows, which it counts from `start`."""
        part = slice(*self.rows.searchsorted([start, stop]).tolist())
        columns = {name: _taken(values, part) for name, values in self.columns.items()}
        return Assignment(self.rows[part] - start, columns, self.wheres[part])

    def by_row_group(self, file: DataFile) -> Iterator["Assignment"]:
        """Divide the part for one file."""
        return starmap(self.between, pairwise(accumulate(file.row_groups, initial=0)))

    def chunks(self, name: str) -> Iterator[Chunk]:
        values = self.columns[name]
        if isinstance(values, Same):
            yield Chunk({name: [values.value]}, ["the new value"])
        elif isinstance(values, StoredColumn):
            for start in range(0, len(values), _STORED_ROWS_AT_ONCE):
                part = slice(start, start + _STORED_ROWS_AT_ONCE)
                batch = values.dataset[list(values.rows[part])]
                yield Chunk.of_columns({name: batch[values.name]}, self.wheres[part])
        elif len(values):
            yield Chunk({name: values}, self.wheres)


def values_for_update(ds: Dataset, values: Any, on: Any) -> tuple[Assignment, list[UnischemaField]]:
    """Also return the fields of the columns that change, with any new classes."""
    view = view_of(ds)
    fields = view.source.schema.fields
    if on is None:
        given = _mapping(values, "update_rows")
        known = {name: _existing(name, fields) for name in given}
        assignment = _by_position(view, {name: _one_or_each(given[name], known[name]) for name in given})
    else:
        matched = _matched(ds, values, on, "update_rows")
        titles = {_column_for(title, matched.table, fields): title for title in matched.table.columns}
        if len(titles) < len(matched.table.columns):
            raise ColumnError(f"Two columns of {matched.table.name} differ only in spelling. Remove one.")
        known = {name: fields[name] for name in titles}
        assignment = _by_key(matched, {name: _cells(matched, titles[name], known[name]) for name in titles})
        matched.warn_of_doubts()
    columns = {}
    for name, given_values in assignment.columns.items():
        known[name], columns[name] = _fitted(known[name], given_values, assignment.wheres)
    return replace(assignment, columns=columns), list(known.values())


def values_for_new_columns(ds: Dataset, values: Any, on: Any) -> tuple[Assignment, list[UnischemaField]]:
    """Also return the fields that the values need."""
    view = view_of(ds)
    hints: dict[str, Hint] = {}
    if on is None:
        given = _mapping(values, "add_columns")
        assignment = _by_position(view, {name: _one_or_each(given[name], None) for name in given})
    else:
        matched = _matched(ds, values, on, "add_columns")
        table, hints = matched.table, matched.table.hints
        assignment = _by_key(matched, {n: typed_cells(table, n, matched.table_rows) for n in table.columns})
        matched.warn_of_doubts()
    check_new_names(list(assignment.columns), view.source.schema.fields)
    return assignment, [_new_field(name, assignment, hints.get(name, Hint())) for name in assignment.columns]


def check_new_names(names: Sequence[Any], fields: Mapping[str, UnischemaField]) -> None:
    # DuckDB and Spark do not tell names apart by letter case.
    taken = {name.casefold(): name for name in fields}
    for name in names:
        if not isinstance(name, str) or not name:
            raise SchemaError(f"A column's name must be non-empty text, not {name!r}.")
        if name.casefold() in taken:
            raise SchemaError(
                f"There is already a column {taken[name.casefold()]!r}, so {name!r} cannot be added. Change its "
                "values with update_rows (imgparquet update), drop it first, or choose another name."
            )
        taken[name.casefold()] = name


def _mapping(values: Any, taker: str) -> Mapping[Any, Any]:
    if not isinstance(values, Mapping) or not values:
        function = ", a function of a batch" if taker == "add_columns" else ""
        raise OptionError(
            f"{taker} takes a dict from columns to values{function}, or a table together with on=, as in "
            f'on="path". It was given {_shown(values)}.'
        )
    return values


def _shown(value: Any) -> str:
    return reprlib.repr(value) if isinstance(value, str | Mapping | set) else f"a {type(value).__name__}"


def _existing(name: Any, fields: Mapping[str, UnischemaField]) -> UnischemaField:
    if name not in fields:
        raise ColumnError(
            f"There is no column {name!r} to update. The columns are {some_of(fields, 20)}. "
            "A new one comes from add_columns (imgparquet add-columns)."
        )
    return fields[name]


def _column_for(title: str, table: Table, fields: Mapping[str, UnischemaField]) -> str:
    alike = [title] if title in fields else [name for name in fields if plain(name) == plain(title)]
    if len(alike) != 1:
        raise ColumnError(
            f"The column {title!r} of {table.name} is none of the dataset's, which are {some_of(fields, 20)}. "
            "Rename it or take it out of the table. A new column comes from add_columns (imgparquet add-columns)."
        )
    return alike[0]


def _matched(ds: Dataset, table: Any, on: Any, taker: str) -> Matched:
    matched = match_table(ds, table, on, taker)
    if not matched.table.columns:
        raise ColumnError(f"There are only keys in {matched.table.name}. Give it a column of values too.")
    return matched


def _cells(matched: Matched, title: str, field: UnischemaField) -> Any:
    table, rows = matched.table, matched.table_rows
    if table.delimiter is not None:
        return cells_as_values(field, table, title, rows)
    cells, classes = typed_cells(table, title, rows), table.hints.get(title, Hint()).classes
    if classes and field.classes is not None and classes != field.classes[: len(classes)]:
        # Another dataset numbers its classes in its own way.
        names = dict(enumerate(classes))
        to_names = np.frompyfunc(lambda label: names.get(label, label), 1, 1)
        return [to_names(cells[row]) for row in range(len(cells))]
    if kind_of(field.numpy_dtype) != "f" and not field.shape and not isinstance(cells, StoredColumn):
        return [None if cell != cell and is_missing(cell) else cell for cell in cells]  # pandas's blank
    return cells


def _by_key(matched: Matched, columns: dict[str, Any]) -> Assignment:
    table = matched.table
    numbers = matched.table_rows if table.lines is None else [table.lines[row] for row in matched.table_rows]
    wheres = RowNames(numbers, f"{table.name}, {'row' if table.lines is None else 'line'} ")
    return Assignment(matched.rows, columns, wheres)


def _by_position(view: View, columns: dict[str, Any]) -> Assignment:
    count = len(view.rows)
    each = {name: values for name, values in columns.items() if not isinstance(values, Same)}
    for name, values in each.items():
        if len(values) != count:
            raise OptionError(
                f"{name!r} has {counted(len(values), 'value')}, but the view has {counted(count, 'row')}. "
                "Nothing was changed. Give one value for each row, or a single one for all."
            )
    listed = view.rows.at(np.arange(count))
    if (listed[1:] > listed[:-1]).all():
        return Assignment(listed, columns, RowNames(range(count)))
    rows, firsts, distinct = np.unique(listed, return_index=True, return_inverse=True)
    for again in np.flatnonzero(firsts[distinct] != np.arange(count)).tolist():
        first = int(firsts[distinct[again]])
        for name, values in each.items():
            if contents_digest(values[first]) != contents_digest(values[again]):
                raise OptionError(
                    f"Rows {first} and {again} of the view are one row of the dataset, and get different values "
                    f"of {name!r}. Nothing was changed. List each row once."
                )
    order = firsts.tolist()
    return Assignment(
        rows, {name: _taken(values, order) for name, values in columns.items()}, RowNames(order)
    )


def _taken(values: Any, which: slice | list[int]) -> Any:
    if isinstance(values, StoredColumn):
        return replace(values, rows=_taken(values.rows, which))
    if isinstance(values, Same):
        return values
    if isinstance(which, slice) or isinstance(values, np.ndarray):
        return values[which]
    return [values[n] for n in which]


def _one_or_each(value: Any, field: UnischemaField | None) -> Any:
    """One value has the field's dimensions, and one for each row has one more."""
    if isinstance(value, Same):
        return value
    if isinstance(value, Mapping | set | frozenset) or callable(value):
        advice = " A function of a batch goes to add_columns in place of the dict." if callable(value) else ""
        raise OptionError(
            f"Give one value, or a list or array of them: {_shown(value)} cannot be stored.{advice}"
        )
    if hasattr(value, "isna") and value.ndim == 1:  # pandas's; a Series's index plays no part
        is_plain = isinstance(value.dtype, np.dtype) and value.dtype.kind != "O"
        pairs = zip(value, value.isna(), strict=True)
        value = np.asarray(value) if is_plain else [None if absent else each for each, absent in pairs]
    elif hasattr(value, "to_pylist"):
        value = value.to_pylist()
    elif hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        value = as_array(value, "values", "the edit")
    elif isinstance(value, range | ValuesView | Iterator):
        value = list(value)
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
        return Same(value)
    if field and field.shape and _depth(value, field) <= len(field.shape):
        return Same(value)
    return Chunk.of_columns({"": value}, ()).columns[""]


def _depth(value: Any, field: UnischemaField) -> int:
    """Return how many dimensions a value has. None and an image file stand for a whole cell."""
    if value is None or (isinstance(value, bytes) and field.codec._holds_files):
        return len(field.shape)
    if not isinstance(value, list | tuple) and getattr(value, "dtype", None) != np.dtype(object):
        return np.ndim(value)
    if not len(value):
        return len(field.shape)
    return 1 + _depth(value[0], field)


def _fitted(field: UnischemaField, values: Any, wheres: RowNames) -> tuple[UnischemaField, Any]:
    if isinstance(values, StoredColumn):
        return field, values
    is_same = isinstance(values, Same)
    listed, names = ([values.value], ["the new value"]) if is_same else (values, wheres)
    for row, value in enumerate(listed if isinstance(listed, list) and not field.nullable else ()):
        if value is None:
            raise SchemaError(
                f"{printable(names[row])} has no value for {field.name!r}, which cannot be null. "
                "Nothing was changed. Give it a value, or leave that row out."
            )
    field, listed = with_class_numbers(field, with_decimals_rounded(field, listed), names)
    return field, Same(listed[0]) if is_same else listed


def _new_field(name: str, assignment: Assignment, hint: Hint) -> UnischemaField:
    values = assignment.columns[name]
    if isinstance(values, StoredColumn) and hint.field:
        return replace(hint.field, nullable=True)
    blueprint = Blueprint("", {}, False, {name: hint})
    seen: Observation = reduce(unify, map(blueprint.observe, evened(assignment.chunks(name))), {})
    if not hint.field and (not seen or seen[name].dtype is None):
        raise no_type(name)
    return replace(blueprint.schema(seen).fields[name], nullable=True)


def no_type(name: str) -> SchemaError:
    return SchemaError(
        f"No row has a value for {name!r}, so its type cannot be told. Nothing was changed. Give one a value."
    )
