"""Checking the values of options."""

import math
import reprlib
from numbers import Integral, Real
from typing import Any

import numpy as np

from imgparquet.errors import OptionError


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or (least is not None and int(value) < least)
    ):
        bound = "" if least is None else f" of at least {least}"
        raise OptionError(f"{name} must be a whole number{bound}, not {reprlib.repr(value)}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise OptionError(f"{name} must be True or False, not {reprlib.repr(value)}.")
    return bool(value)


def megabytes(name: str, value: Any) -> int:
    """Return the size in bytes. Infinity stands for no limit."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise OptionError(f"{name} must be a positive number of megabytes, not {reprlib.repr(value)}.")
    return math.ceil(min(float(value), 2**32) * 2**20)
