"""Inferring a schema from every row: tasks report what they saw, and the reports are unified."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from imgparquet._build.chunk import Chunk, Values
from imgparquet._schema.codecs import ImageFileCodec, NdarrayCodec, ScalarCodec
from imgparquet._schema.dtypes import dtype_name, kind_of, normalize_dtype, widened
from imgparquet._schema.original import EncodedCell, untouched_cell
from imgparquet._schema.revision import revised, revision_of
from imgparquet._schema.unischema import Hint, Unischema, UnischemaField, field_from_dict, field_to_dict
from imgparquet._schema.values import as_array, is_empty_list
from imgparquet._text import printable, some_of
from imgparquet.errors import SchemaError

_SELF_EVIDENT_TYPES = frozenset({str, bytes, float, bool, type(None)})


class Seen(NamedTuple):
    """What some rows hold in one column. It is JSON as it stands."""

    where: str  # one of the rows
    found: str = "None"  # what that row holds, for errors
    dtype: str | None = None  # None while only None and [] have been seen
    shape: Sequence[int | None] = ()
    nullable: bool = False
    had_empty_list: bool = False
    relabelled: bool = False
    revised: int = 0  # the highest `Revised` among the image files to be stored
    copied_field: dict[str, Any] | None = None  # where some of the cells are copied from, as they are


Observation = dict[str, Seen]


@dataclass(frozen=True)
class Blueprint:
    """What is settled about the schema before any row is read."""

    name: str
    declared: dict[str, UnischemaField]
    complete: bool  # rows must have the declared columns and no others
    hints: dict[str, Hint]
    appending: bool = False
    optional: Sequence[str] = ()  # columns that were added to the dataset, which rows may leave out

    def completed(self, chunk: Chunk) -> Chunk:
        omitted: dict[str, Values] = {n: [None] * len(chunk) for n in self.optional if n not in chunk.columns}
        return Chunk(chunk.columns | omitted, chunk.wheres) if omitted else chunk

    def observe(self, chunk: Chunk) -> Observation:
        first, columns = chunk.wheres[0], chunk.columns
        keys = (self.declared if self.complete else {**columns, **self.declared}).keys()
        if not keys or not all(isinstance(name, str) for name in keys):
            raise SchemaError(f"A row's keys must be column names, but {first} has {list(columns)}.")
        if columns.keys() != keys:
            raise _different_columns(first, list(columns), "the schema", list(keys))
        seen = {
            name: Seen(first) if name in self.declared else _observe(name, columns[name], chunk.wheres)
            for name in keys
        }
        for name in keys:
            codec = (self.declared.get(name) or self.hints.get(name, Hint())).codec
            if isinstance(codec, ImageFileCodec):
                highest = max(revision_of(value, codec) for value in columns[name])
                seen[name] = seen[name]._replace(revised=int(highest))
        return seen

    def schema(self, observation: Observation) -> Unischema:
        return Unischema(self.name, [self._field(name, seen) for name, seen in observation.items()])

    def _field(self, name: str, seen: Seen) -> UnischemaField:
        hint = self.hints.get(name, Hint())
        field = self.declared.get(name) or _inferred_field(name, seen, hint)
        if seen.revised and not self.appending:
            return revised(field)
        if hint.classes and not seen.relabelled and kind_of(field.numpy_dtype) in "iu":
            return replace(field, classes=hint.classes)
        return field


def unify(first: Observation, second: Observation) -> Observation:
    """Return what the two saw together, or fail if no one field could hold it."""
    if not first or not second:
        return first or second
    if first.keys() != second.keys():
        ours, theirs = (next(iter(observation.values())).where for observation in (first, second))
        raise _different_columns(theirs, list(second), ours, list(first))
    return {name: _unify_column(name, seen, second[name]) for name, seen in first.items()}


def _observe(name: str, values: Values, wheres: Sequence[str]) -> Seen:
    examples: dict[Any, int] = {}  # the first row of each kind
    cell = None
    are_alike = isinstance(values, np.ndarray) or set(map(type, values)) == {str}
    for row, value in enumerate(values[:1] if are_alike else values):
        kind = type(value)
        if kind in _SELF_EVIDENT_TYPES or (kind is int and -(2**63) <= value < 2**63):
            examples.setdefault(kind, row)
        elif kind is EncodedCell:
            examples.setdefault(id(value.field), row)
            cell = cell or value
        else:
            is_plain = (
                kind is np.ndarray or isinstance(value, np.ndarray | np.generic)
            ) and not value.dtype.hasobject
            array = value if is_plain else as_array(value, name, wheres[row])
            examples.setdefault((array.dtype, array.shape), row)
            if kind is not np.ndarray:
                cell = cell or untouched_cell(value)
    kinds = (_seen_in(name, values[row], wheres[row]) for row in examples.values())
    seen = reduce(partial(_unify_column, name), kinds)
    if seen.shape and cell:
        return seen._replace(copied_field=field_to_dict(replace(cell.field, classes=None)))
    # Parquet has no NaT, so a missing time is a null.
    is_time = seen.dtype is not None and seen.dtype.startswith("datetime") and not seen.shape
    if is_time and any(np.isnat(values) if isinstance(values, np.ndarray) else (v != v for v in values)):
        return seen._replace(nullable=True)
    return seen


def _seen_in(name: str, value: Any, where: str) -> Seen:
    if value is None:
        return Seen(where, nullable=True)
    if isinstance(value, EncodedCell):
        dtype = dtype_name(value.field.numpy_dtype)
        return Seen(where, f"{dtype} {value.field.shape}", dtype, value.field.shape)
    array = as_array(value, name, where)
    if is_empty_list(array):
        return Seen(where, "an empty list", had_empty_list=True)
    dtype = "decimal" if array.dtype.kind == "O" else dtype_name(normalize_dtype(array.dtype))
    return Seen(where, f"{dtype} {array.shape}", dtype, array.shape)


def _unify_column(name: str, first: Seen, second: Seen) -> Seen:
    if first.dtype is None and (second.dtype or second.had_empty_list):
        first, second = second, first
    dtype, shape = first.dtype, tuple(first.shape)
    if dtype is not None and second.dtype is not None:
        both = widened((normalize_dtype(dtype), shape), (normalize_dtype(second.dtype), second.shape))
        if both is None:
            raise _conflict(name, first, second)
        dtype, shape = dtype_name(both[0]), both[1]
    had_empty_list = first.had_empty_list or second.had_empty_list
    if dtype is not None and had_empty_list:
        if not shape:
            raise _conflict(name, first, second)
        shape = (0 if shape[0] == 0 else None, *shape[1:])
    nullable, relabelled = first.nullable or second.nullable, first.relabelled or second.relabelled
    highest = max(first.revised, second.revised)
    copied = first.copied_field or second.copied_field
    return Seen(first.where, first.found, dtype, shape, nullable, had_empty_list, relabelled, highest, copied)


def _inferred_field(name: str, seen: Seen, hint: Hint) -> UnischemaField:
    if known := hint.field:
        dtype = dtype_name(known.numpy_dtype)
        stated = Seen("the source's schema", f"{dtype} {known.shape}", dtype, known.shape, known.nullable)
        seen = _unify_column(name, seen, stated)
    if seen.dtype is None:
        return UnischemaField(name, np.float64, (0,) if seen.had_empty_list else (), nullable=seen.nullable)
    copied = field_from_dict(seen.copied_field) if seen.copied_field else None
    codec = (copied and copied.codec) or hint.codec or (known and known.codec)
    classes = known.classes if known and kind_of(normalize_dtype(seen.dtype)) in "iu" else None
    field = UnischemaField(name, seen.dtype, seen.shape, nullable=seen.nullable, classes=classes)
    if codec and not isinstance(codec, NdarrayCodec | ScalarCodec):
        # A function may have made something that the source's codec cannot hold, such as floats for a PNG.
        with suppress(SchemaError):
            return replace(field, codec=codec)
    return field


def _conflict(name: str, first: Seen, second: Seen) -> SchemaError:
    looks_like_images = {len(first.shape), len(second.shape)} == {2, 3}
    return SchemaError(
        f"Field {name!r} is {first.found} in {printable(first.where)}, "
        f"but {second.found} in {printable(second.where)}. "
        "Give it one kind of value, with one number of dimensions, in every row."
        + ' For grey and colour images together, use color="rgb".'
        * looks_like_images
    )


def _different_columns(where: str, found: list[str], reference: str, expected: list[str]) -> SchemaError:
    missing, extra = [n for n in expected if n not in found], [n for n in found if n not in expected]
    faults = [f"lacks {some_of(missing)}"] * bool(missing) + [f"also has {some_of(extra)}"] * bool(extra)
    advice = ["Use None for a missing value."] * bool(missing) + ["Drop columns with select()."] * bool(extra)
    return SchemaError(
        f"Expected the fields {some_of(expected, 20)}, as in {printable(reference)}, "
        f"but {printable(where)} {' and '.join(faults)}. {' '.join(advice)}"
    )
