"""The plain checks of users' arguments. Each takes the argument's name and value, and returns the value."""

import math
import reprlib
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from imgparquet.errors import OptionError


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing: no value can be an instance of a class that was never imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def whole_number(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """`most` needs `least`."""
    if not is_whole(value) or (least is not None and value < least) or (most is not None and value > most):
        if most is not None:
            raise _refusal(name, f"a whole number from {least:,} to {most:,}", value)
        raise _refusal(name, "a whole number" + ("" if least is None else f" of at least {least}"), value)
    return int(value)


def fraction(name: str, value: Any) -> float:
    if not is_real(value) or not 0 <= value <= 1:
        raise _refusal(name, "a number from 0 to 1, such as 0.5", value)
    return float(value)


def megabytes(name: str, value: Any) -> int:
    """Return the size in bytes. Infinity stands for no limit."""
    if not is_real(value) or not float(value) > 0:
        raise _refusal(name, "a positive number of megabytes", value)
    return math.ceil(min(float(value), 2**32) * 2**20)


def flag(name: str, value: Any, *, takes_numbers: bool = True) -> bool:
    """With `takes_numbers`, whatever equals 0 or 1 will do."""
    with suppress(ValueError, RuntimeError):  # an array or a tensor of several values
        if value in (0, 1) if takes_numbers else isinstance(value, bool | np.bool_):
            return bool(value)
    raise _refusal(name, "True or False", value)


def one_of(name: str, value: Any, choices: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise _refusal(name, f"one of {', '.join(map(repr, choices))}", value)
    return value


def text(name: str, value: Any, meaning: str = "text") -> str:
    if not isinstance(value, str):
        raise _refusal(name, meaning, value)
    return value


def column_name(name: str, value: Any) -> str:
    return text(name, value, "a column's name")


def function(name: str, value: Any, meaning: str = "a function") -> Callable[..., Any]:
    if not callable(value):
        raise _refusal(name, meaning, value)
    return value


def _refusal(name: str, wanted: str, value: Any) -> OptionError:
    return OptionError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")
