"""`where`: pyarrow's lists of tuples, evaluated on the filter's own columns."""

import datetime
import operator
import reprlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from numbers import Real
from typing import Any

import numpy as np

from imgparquet._read.io.columns import Loaded, Scalars
from imgparquet._read.io.layout import Layout
from imgparquet._read.io.loader import RowLoader
from imgparquet._read.io.members import MembersLoader
from imgparquet._read.views import View
from imgparquet._schema.codecs import ScalarCodec
from imgparquet._schema.dtypes import dtype_name, kind_of
from imgparquet._schema.roles import class_names
from imgparquet._schema.unischema import UnischemaField, describe_field
from imgparquet._text import INTEGER, composed, some_of
from imgparquet.errors import OptionError

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MEMBERSHIPS = ("in", "not in")
_CONTAINS = "contains"
_LISTS_AT_ONCE = 2**12
_EXAMPLE = "[('label', 'in', [0, 1]), ('width', '>', 100)]"


@dataclass(frozen=True)
class _Condition:
    field: UnischemaField
    operator: str
    value: Any  # a set for "in", "not in" and "contains"

    def matches_in(self, loaded: Loaded) -> np.ndarray:
        if self.operator != _CONTAINS:
            return self.matches(loaded.columns[self.field.name])  # type: ignore[arg-type]
        name, matches = self.field.name, np.zeros(len(loaded.rows), bool)
        for start in range(0, len(matches), _LISTS_AT_ONCE):
            indices = np.arange(start, min(start + _LISTS_AT_ONCE, len(matches)))
            lists = loaded.take(indices, names=[name])[name]
            if present := [one for one in lists if one is not None]:
                owners = indices.repeat([0 if one is None else len(one) for one in lists])
                items = np.concatenate(present)
                items = items.astype(object) if items.dtype.kind in "US" else items
                matches[owners[replace(self, operator="in").matches(Scalars(items))]] = True
        return matches

    def matches(self, column: Scalars) -> np.ndarray:
        """As in pyarrow, a null fails every comparison, and is "in" only a list that holds None."""
        present = ~column.null_mask()
        values = column.values[present]
        matches = np.zeros(len(present), bool)
        if self.operator in _COMPARISONS:
            matches[present] = _COMPARISONS[self.operator](values, self.value)
            return matches
        if values.dtype.kind == "M":
            matches[present] = np.isin(values, np.array([*self.value - {None}], "datetime64"))
        else:
            # Python compares exactly, where np.isin would round large integers to floats.
            matches[present] = np.fromiter(map(self.value.__contains__, values.tolist()), bool, len(values))
        matches[~present] = None in self.value
        return matches if self.operator == "in" else ~matches

    def rules_out(self, layout: Layout, group: int) -> bool:
        """Whether a row group's statistics show that no row matches."""
        kind = kind_of(self.field.numpy_dtype)
        # Statistics leave out NaN and null, which the negations can match.
        blind = self.operator in ("not in", _CONTAINS) or (self.operator == "!=" and kind == "f")
        is_converted = type(self.field.codec) is not ScalarCodec
        if blind or is_converted or kind not in "biufUSM" or self.field.name not in layout.leaves:
            return False
        extremes = layout.extremes(group, self.field.name)
        if extremes is None or any(comparable(self.field, value) is None for value in extremes):
            return False
        low, high = (Scalars.repeated(self.field, comparable(self.field, v), 1).values[0] for v in extremes)
        if self.operator == "!=":
            return bool(low == high == self.value)
        if self.operator in ("==", "in"):
            wanted = self.value if self.operator == "in" else [self.value]
            return all(value is not None and (value < low or value > high) for value in wanted)
        end = low if self.operator[0] == "<" else high
        return bool(end == end and not _COMPARISONS[self.operator](end, self.value))


class ClassLabels:
    """Finds a field's labels by class name. Of two classes with one name, each is also "name (number)"."""

    def __init__(self, field: UnischemaField) -> None:
        self._field, self._labels = field, defaultdict(list)
        for label, spellings in enumerate(zip(field.classes or [], class_names(field), strict=True)):
            for name in set(map(composed, spellings)):
                self._labels[name].append(label)

    def every(self, name: str) -> list[int]:
        if composed(name) not in self._labels:
            raise no_such_class(self._field, name)
        return self._labels[composed(name)]

    def only(self, name: str) -> int:
        first, *others = self.every(name)
        if others:
            spellings = some_of(class_names(self._field)[label] for label in (first, *others))
            raise OptionError(
                f"{self._field.name!r} has several classes named {name!r}. Give one of {spellings}, or its number."
            )
        return first


def no_such_class(field: UnischemaField, name: str) -> OptionError:
    classes = field.classes or []
    near = [one for one in classes if one.casefold() == name.casefold()] or get_close_matches(name, classes)
    hint = f"Did you mean {some_of(near)}?" if near else f"It has {some_of(classes, 10) or 'none'}."
    number = " Text is a class name here, and an integer is a class's number." * bool(INTEGER.fullmatch(name))
    return OptionError(f"{field.name!r} has no class {name!r}. {hint}{number}")


def filtered(view: View, filters: Any) -> View:
    alternatives = _parse(view, filters)
    masks: dict[int, np.ndarray | None] = {}
    names = {condition.field.name: None for conditions in alternatives for condition in conditions}
    with view.loader(list(names)) as loader:
        for groups in view.rows.scans(view.groups):
            open_questions = {}
            for group in groups:
                left = _after_partition(alternatives, view.source.partition_of(group))
                if not all(left):
                    masks[group] = None
                elif left:
                    open_questions[group] = left
            if unsure := _after_statistics(view, loader, open_questions):
                masks |= _evaluate(view, loader, alternatives, unsure)
    return replace(view, rows=view.rows.keeping(masks))


def _after_partition(alternatives: list[list[_Condition]], values: dict[str, Any]) -> list[list[_Condition]]:
    """Return what is left to test in a file with these partition values."""
    return [
        [condition for condition in conditions if condition.field.name not in values]
        for conditions in alternatives
        if all(
            condition.matches(Scalars.repeated(condition.field, values[condition.field.name], 1))[0]
            for condition in conditions
            if condition.field.name in values
        )
    ]


def _after_statistics(
    view: View, loader: RowLoader | MembersLoader, questions: dict[int, list[list[_Condition]]]
) -> list[int]:
    if isinstance(loader, MembersLoader):  # members' statistics are of their own class numbers
        return list(questions)
    layouts, unsure = loader.layouts(list(questions)), []
    for group, alternatives in questions.items():
        file, number = view.only_source.locate(group)
        layout = layouts[file.path]
        if not all(any(c.rules_out(layout, number) for c in conditions) for conditions in alternatives):
            unsure.append(group)
    return unsure


def _evaluate(
    view: View, loader: RowLoader | MembersLoader, alternatives: list[list[_Condition]], groups: list[int]
) -> dict[int, np.ndarray]:
    loaded = loader.load(view.rows.rows_in_all(groups))
    matches = np.any(
        [np.all([c.matches_in(loaded) for c in conditions], axis=0) for conditions in alternatives],
        axis=0,
    )
    return view.rows.masks_of(groups, matches)


def _parse(view: View, filters: Any) -> list[list[_Condition]]:
    """Return alternatives, of which one must hold; each is conditions, of which all must hold."""
    if _is_condition(filters):
        filters = [filters]
    if _is_list(filters) and all(map(_is_condition, filters)):
        filters = [filters]
    if not (_is_list(filters) and all(_is_list(part) and all(map(_is_condition, part)) for part in filters)):
        raise OptionError(
            f"filters must be a list of (column, operator, value) tuples, such as {_EXAMPLE}, "
            f"or a list of such lists, not {reprlib.repr(filters)}."
        )
    return [[_condition(view, *condition) for condition in part] for part in filters]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _is_condition(value: Any) -> bool:
    return _is_list(value) and len(value) == 3 and isinstance(value[0], str) and isinstance(value[1], str)


def _condition(view: View, name: str, written: str, value: Any) -> _Condition:
    sign = "==" if written.strip() == "=" else " ".join(written.lower().split())
    if sign not in (operators := [*_COMPARISONS, *_MEMBERSHIPS, _CONTAINS]):
        raise OptionError(f"{written!r} is not an operator. Use {', '.join(operators)}.")
    field = _field_for(view, name, sign)
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    if sign == _CONTAINS:
        if value is None or (is_many and getattr(value, "shape", None) != ()):
            raise OptionError(
                f"'contains' takes one value, not {reprlib.repr(value)}. Give a tuple for each: in one list if all "
                "must be there, or in a list each if any will do."
            )
        return _Condition(field, sign, _members(field, [value]))
    if sign in _MEMBERSHIPS:
        if not is_many:
            raise OptionError(f"{sign!r} needs a list of values for {name!r}, not {reprlib.repr(value)}.")
        return _Condition(field, sign, _members(field, value))
    if not (isinstance(value, str) and field.classes is not None):
        return _Condition(field, sign, _operand(field, value))
    if sign in ("==", "!=") and len(labels := ClassLabels(field).every(value)) > 1:
        # A null fails "!=" too.
        return (
            _Condition(field, "in", {*labels})
            if sign == "=="
            else _Condition(field, "not in", {*labels, None})
        )
    return _Condition(field, sign, ClassLabels(field).only(value))


def _field_for(view: View, name: str, sign: str) -> UnischemaField:
    field = view.field(name)
    if sign == _CONTAINS and len(field.shape) != 1:
        advice = "" if field.shape else " To compare whole values, use == or in."
        raise OptionError(
            f"'contains' needs a column of lists, but {name!r} is {describe_field(field)}.{advice}"
        )
    if sign != _CONTAINS and len(field.shape) == 1:
        raise OptionError(
            f"{sign!r} needs a column of scalars, but {name!r} is {describe_field(field)}. "
            "To look into its lists, use 'contains'."
        )
    return field if sign == _CONTAINS else view.scalar_field(name, "where")


def _members(field: UnischemaField, values: Iterable[Any]) -> set[Any]:
    labels, members = ClassLabels(field), set[Any]()
    for value in values:
        if isinstance(value, str) and field.classes is not None:
            members.update(labels.every(value))
        else:
            members.add(None if value is None else _operand(field, value))
    if kind_of(field.numpy_dtype) == "f":  # as for "==", 0.1 finds a float32's 0.1
        members = {None if member is None else float(field.numpy_dtype(member)) for member in members}
    return members


def _operand(field: UnischemaField, value: Any) -> Any:
    operand = comparable(field, value)
    if operand is not None:
        return operand
    if value is None:
        advice = f"To find nulls, use ({field.name!r}, 'in', [None])."
    else:
        advice = "Give a value of the column's type."
    raise OptionError(
        f"Column {field.name!r} holds {dtype_name(field.numpy_dtype)}, "
        f"which cannot be compared with {reprlib.repr(value)}. {advice}"
    )


def comparable(field: UnischemaField, value: Any) -> Any:
    """Return the value in a form that compares with the field's, or None if it has none."""
    kind = kind_of(field.numpy_dtype)
    if kind == "M":
        if isinstance(value, datetime.datetime) and value.tzinfo:
            value = value.astimezone(datetime.UTC).replace(tzinfo=None)
        if hasattr(value, "to_datetime64"):  # pandas has nanoseconds, which np.datetime64() would cut
            return value.to_datetime64()
        try:
            return np.datetime64(value) if isinstance(value, datetime.date | np.datetime64 | str) else None
        except ValueError:
            return None
    if getattr(value, "shape", None) == ():
        value = value.item()
    if kind in "US":
        return value if isinstance(value, str if kind == "U" else bytes) else None
    if not isinstance(value, Real | Decimal):
        return None
    return Decimal(str(value)) if kind == "O" and isinstance(value, float) else value
