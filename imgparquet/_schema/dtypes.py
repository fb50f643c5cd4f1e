"""The types that a field can have, their names in JSON, and casts that change no value."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet.errors import SchemaError

_TIME_UNITS = ("D", "s", "ms", "us", "ns")
_NUMBER_KINDS = "biufc"
_DECIMAL = pa.decimal128(38, 18)


def normalize_dtype(given: Any) -> Any:
    """Return a NumPy scalar type, `Decimal`, or for times a dtype, since only that has a unit."""
    if given is Decimal or (isinstance(given, str) and given == "decimal"):
        return Decimal
    try:
        dtype: np.dtype = np.dtype(object if given is None else given)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype.kind == "M":
        unit = np.datetime_data(dtype)[0]
        return np.dtype(f"datetime64[{unit if unit in _TIME_UNITS else 'us'}]")
    if dtype.kind in "UT":
        return np.str_
    if dtype.kind not in _NUMBER_KINDS + "S":
        raise SchemaError(
            f"The type {given!r} cannot be stored. "
            "Use a NumPy number type, bool, np.str_, np.bytes_, np.datetime64 or Decimal."
        )
    # By name, because np.longlong and np.int64 are two types for one thing.
    return np.bytes_ if dtype.kind == "S" else np.dtype(dtype.name).type


def dtype_name(dtype: Any) -> str:
    return "decimal" if dtype is Decimal else np.dtype(dtype).name


def kind_of(dtype: Any) -> str:
    """Return NumPy's one-letter kind; a Decimal is "O"."""
    return np.dtype(dtype).kind


def arrow_scalar_type(dtype: Any) -> pa.DataType:
    return _DECIMAL if dtype is Decimal else pa.from_numpy_dtype(dtype)


def common_dtype(first: Any, second: Any) -> Any | None:
    """Return the type that can hold both, or None where there is none."""
    kinds = {kind_of(first), kind_of(second)}
    if kinds == {"i", "u"} and np.promote_types(first, second).kind == "f":
        return np.uint64  # NumPy says float64, which would round hashes and ids
    if kinds <= set(_NUMBER_KINDS) or kinds == {"M"}:
        return normalize_dtype(np.promote_types(first, second))
    return first if len(kinds) == 1 else None


def widened(
    first: tuple[Any, Sequence[int | None]], second: tuple[Any, Sequence[int | None]]
) -> tuple[Any, tuple[int | None, ...]] | None:
    """Return the (dtype, shape) that can hold the values of both, or None where there is none."""
    dtype = common_dtype(first[0], second[0])
    if dtype is None or len(first[1]) != len(second[1]):
        return None
    return dtype, tuple(
        size if size == other else None for size, other in zip(first[1], second[1], strict=True)
    )


def cast_exactly(array: np.ndarray, dtype: Any) -> np.ndarray | None:
    """Return the array as `dtype`, or None if that would change a value."""
    target = np.dtype(dtype)
    if array.dtype == target or (target.kind in "US" and array.dtype.kind == target.kind):
        return array
    if array.size == 0:
        return np.empty(array.shape, target)
    if array.dtype.kind == "O" or common_dtype(array.dtype, target) is None:
        return None
    if array.dtype.kind == "c" and target.kind != "c":
        return None if array.imag.any() else cast_exactly(array.real, target)
    with np.errstate(all="ignore"):
        cast = array.astype(target)
        # NumPy warns when a cast drops imaginary parts, and no thread can safely silence a warning.
        back = (cast if array.dtype.kind == "c" else cast.real).astype(array.dtype)
        unchanged = np.array_equal(back, array, equal_nan=True)
    # -1 survives a trip through an unsigned type, so compare signs as well.
    if unchanged and target.kind in "iu" and array.dtype.kind in "iuf":
        unchanged = np.array_equal(cast < 0, array < 0)
    return cast if unchanged else None
