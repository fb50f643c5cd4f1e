"""What people write for a column that exists: class names, decimals, and the text of a table or a command."""

import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from imgparquet._schema.dtypes import dtype_name, kind_of
from imgparquet._schema.roles import class_names, is_label
from imgparquet._schema.unischema import UnischemaField
from imgparquet._tables.cell_values import parse_numbers
from imgparquet._tables.table import Table
from imgparquet._text import INTEGER, are_own_numbers, composed, counted, printable, some_of
from imgparquet.errors import ImgParquetWarning, SchemaError

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_MAX_OWN_NUMBER = 2**16
# From text to a scalar, by the kind of its type.
PARSERS: dict[str, Callable[[str], Any]] = {
    "b": lambda text: _BOOLEANS[text.lower()],
    "i": lambda text: int(_without_zero_decimals(text)),
    "u": lambda text: int(_without_zero_decimals(text)),
    "f": float,
    "c": complex,
    "U": str,
    "S": str.encode,
    "M": np.datetime64,
    "O": Decimal,
}


def cells_as_values(field: UnischemaField, table: Table, column: str, rows: Sequence[int]) -> list[Any]:
    """Read a text file's cells as the field's type, so that "007" stays text in a column of text."""
    is_number = kind_of(field.numpy_dtype) in "iuf" and not field.shape and field.classes is None
    cells = table.columns[column]
    if is_number and (numbers := parse_numbers(table, column, rows)) is not None:
        return [numbers.get(cells[row]) for row in rows]
    names = set(map(composed, field.classes or ()))
    return [value_of_text(field, cells[row], table.where(row), names) for row in rows]


def value_of_text(field: UnischemaField, text: str, where: str, names: set[str]) -> Any:
    """Blank is null, an array is JSON, and a label is one of the class `names`, a number, or a new name."""
    try:
        if not text:
            return None
        if field.shape:
            return json.loads(text)
        if field.classes is None:
            return PARSERS[kind_of(field.numpy_dtype)](text)
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
        holds = dtype_name(field.numpy_dtype) + (f" {field.shape}" if field.shape else "")
        advice = "Write a list in brackets, as in [1, 2]" if field.shape else "Correct it"
        raise SchemaError(
            f"{where}: {field.name!r} holds {holds}, and {text[:80]!r} is not that. Nothing was changed. "
            f"{advice}{', or leave it blank for null' if field.nullable else ''}."
        ) from None
    number = _without_zero_decimals(text)
    return int(number) if INTEGER.fullmatch(number) and composed(text) not in names else text


def with_decimals_rounded(field: UnischemaField, values: Any) -> Any:
    """Text and Python's floats state no precision, so 0.1 means the float32 nearest to it."""
    if field.numpy_dtype not in (np.float16, np.float32):
        return values
    largest = float(np.finfo(field.numpy_dtype).max)

    def rounded(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(rounded, value)]
        # One that overflows is left for encoding to refuse.
        return float(field.numpy_dtype(value)) if type(value) is float and abs(value) <= largest else value

    return rounded(values)


def with_class_numbers(
    field: UnischemaField, values: Any, wheres: Sequence[str]
) -> tuple[UnischemaField, Any]:
    """Return the values with a number for each class name, and the field with any new classes last."""
    if field.classes is None or not is_label(field):
        return field, values
    classes, first_rows = list(field.classes), _first_rows(values)
    number_of = {composed(name): number for number, name in enumerate(class_names(field))}
    texts = {label: composed(label) for label in first_rows if isinstance(label, str)}
    if classes and are_own_numbers(classes):  # a new number then names itself, and so do those below it
        own = {name: int(name) for name in texts.values() if name.isdecimal() and INTEGER.fullmatch(name)}
        numbers = [*own.values(), *(label for label in first_rows if isinstance(label, int))]
        highest = max((number for number in numbers if number < _MAX_OWN_NUMBER), default=0)
        classes += map(str, range(len(classes), highest + 1))
        number_of |= {name: number for name, number in own.items() if number <= highest}
    for label, row in first_rows.items():
        if not isinstance(label, str) and label >= len(classes):
            raise SchemaError(
                f"{printable(wheres[row])} has the {field.name} {label}, but there are only "
                f"{counted(len(classes), 'class')}: {some_of(classes)}. To add a class, give its name."
            )
    lookalikes = {_letters(name): name for name in classes} if set(texts.values()) - number_of.keys() else {}
    for label, name in sorted(texts.items()):
        if name not in number_of:
            _check_new_class(field, name, wheres[first_rows[label]], lookalikes.get(_letters(name)))
            number_of[name] = len(classes)
            classes.append(name)
    if texts:
        values = [_numbered(value, number_of) for value in values]
    return replace(field, classes=classes), values


def _without_zero_decimals(text: str) -> str:
    """A column of whole numbers with a blank among them comes out of pandas as 1.0, 2.0."""
    return re.sub(r"\.0*$", "", text)


def _first_rows(values: Any) -> dict[Any, int]:
    """Return the first row that has each label. Of an array of numbers, only the highest matters."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return (
            {int(values.max()): int(np.unravel_index(values.argmax(), values.shape)[0])}
            if values.size
            else {}
        )
    first_rows: dict[Any, int] = {}
    for row, value in enumerate(values):
        for label in _labels_in(value):
            first_rows.setdefault(label, row)
    return first_rows


def _labels_in(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [label for item in value for label in _labels_in(item)]
    return [value] if isinstance(value, str | int | float) else []


def _numbered(value: Any, number_of: dict[str, int]) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "UOT":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_numbered(item, number_of) for item in value]
    return number_of[composed(value)] if isinstance(value, str) else value


def _letters(name: str) -> str:
    return re.sub(r"[\s._-]", "", unicodedata.normalize("NFKC", name).casefold())


def _check_new_class(field: UnischemaField, name: str, where: str, lookalike: str | None) -> None:
    if not name.strip():
        raise SchemaError(f"{printable(where)} has a blank {field.name}. Give a class name or a number.")
    if lookalike is None:
        return
    if namesakes := [number for number, known in enumerate(field.classes or ()) if composed(known) == name]:
        raise SchemaError(
            f"{printable(where)} has the {field.name} {name!r}, which names the classes {some_of(namesakes)}. "
            "Give the number."
        )
    warnings.warn(
        f"{name!r} becomes a new class of {field.name!r}, beside {lookalike!r}. "
        "If they are one class, update those rows again.",
        ImgParquetWarning,
        stacklevel=7,
    )
