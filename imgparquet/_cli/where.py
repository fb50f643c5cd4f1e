"""Filters as people type them on a command line: `label=cat,dog`, `score >= 0.5` or `labels contains cat`."""

import re
import unicodedata
from typing import Any

from imgparquet._edit.typed import PARSERS
from imgparquet._read.filters import no_such_class
from imgparquet._schema.dtypes import dtype_name, kind_of
from imgparquet._schema.roles import class_names
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import ColumnError, OptionError

_CONDITION = re.compile(r"(.+?)(==|!=|<=|>=|=|<|>|\snot\s+in\s|\sin\s|\scontains\s)(.*)", re.DOTALL)
_FURTHER_CONDITION = re.compile(r"(?:\s(?:and|or)\s|\s[&|]+|[,;])\s*(\w+)\s*(?:[=<>]|!=)", re.IGNORECASE)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def parse_condition(schema: Unischema, text: str) -> tuple[str, str, Any]:
    """Return one tuple for `Dataset.where`. A label may be given by its class name."""
    match = _CONDITION.fullmatch(text.strip())
    if match is None:
        raise OptionError(
            f"{text!r} is not a filter. Write COLUMN=VALUE, as in label=cat, or use != < <= > >= or contains."
        )
    name, operator, wanted = match[1].strip(), " ".join(match[2].split()), match[3].strip()
    field = schema.fields.get(name) or next((f for f in schema.fields.values() if _same(f.name, name)), None)
    if field is None:
        raise ColumnError(f"The filter {text!r} names no column. There are {some_of(schema.fields, 20)}.")
    # As one value of text, `split!=val and label=cat` would pick every row.
    if not _is_one_value(field, wanted) and any(
        word in schema.fields for word in _FURTHER_CONDITION.findall(wanted)
    ):
        raise OptionError(
            f"{text!r} looks like several filters. Give each its own --where, and rows must pass them all. "
            "If it is one, put its value in quotes."
        )
    if operator == "contains" or (operator in ("=", "==") and len(field.shape) == 1):
        labels = _values(field, wanted)
        # Classes that share a name are all found by that name.
        return field.name, "contains", (field.classes or [])[labels[0]] if labels[1:] else labels[0]
    if operator[0] in "<>":
        return field.name, operator, _values(field, wanted)[0]
    if operator.endswith("in"):
        wanted = wanted.strip("()[]")
    parts = [wanted] if _is_one_value(field, wanted) else wanted.split(",")
    values = [value for part in parts for value in _values(field, part)]
    return field.name, "not in" if operator in ("!=", "not in") else "in", values


def unquoted(text: str) -> str:
    return re.sub(r"""^(['"])(.*)\1$""", r"\2", text.strip())


def _is_one_value(field: UnischemaField, text: str) -> bool:
    """A class name may itself hold a comma, as ImageNet's do."""
    return bool(_QUOTED.fullmatch(text) or _labels_named(field, text))


def _values(field: UnischemaField, text: str) -> list[Any]:
    text = unquoted(text)
    if labels := _labels_named(field, text):
        return labels
    kind = kind_of(field.numpy_dtype)
    try:
        if kind in "iuf":
            return [int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text)]
        return [PARSERS[kind](text)]
    except (ValueError, KeyError, ArithmeticError):
        if field.classes:
            raise no_such_class(field, text) from None
        raise OptionError(
            f"{field.name!r} holds {dtype_name(field.numpy_dtype)}, and {text!r} is not one."
        ) from None


def _labels_named(field: UnischemaField, text: str) -> list[int]:
    spellings = list(enumerate(zip(field.classes or [], class_names(field), strict=True)))
    exact = [label for label, names in spellings if text in names]
    return exact or [label for label, names in spellings if _same(names[0], text)]


def _same(first: str, second: str) -> bool:
    return unicodedata.normalize("NFC", first).casefold() == unicodedata.normalize("NFC", second).casefold()
