"""Turning what users put in a row into NumPy values that fit a field."""

import datetime
import os
import reprlib
import sys
from decimal import Decimal
from typing import Any

import numpy as np

from imgparquet._schema.dtypes import cast_exactly, dtype_name
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import SchemaError

_EXACT_FLOAT_LIMIT = 2**53
_MAX_DIMENSIONS = 64  # NumPy's


def as_array(value: Any, column: str, where: object) -> np.ndarray:
    """Return any storable value as an array; a scalar has no dimensions."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, bytearray | memoryview):
        value = bytes(value)
    elif isinstance(value, datetime.date) and value != value:
        value = np.datetime64("NaT", "D")  # pandas's; the coarsest unit leaves the choice to other rows
    elif isinstance(value, datetime.date) and getattr(value, "nanosecond", False):
        value = value.to_datetime64()  # type: ignore[attr-defined]  # NumPy would round it
    elif isinstance(value, datetime.date):
        if isinstance(value, datetime.datetime) and value.tzinfo:
            value = value.astimezone(datetime.UTC).replace(tzinfo=None)
        value = np.datetime64(value)
    cause = ""
    try:
        array = _unless_masked(value, column, where)
        if array.dtype.kind in "OT" and array.ndim:
            value = array.tolist()
            array = _unless_masked(value, column, where)
        elif array.ndim and array.dtype == bool:
            array = array.view(np.uint8) != 0  # Pillow's True is the byte 255
    except SchemaError:
        raise
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        # Torch and Pillow say what is wrong. NumPy's words on ragged lists would add nothing.
        array, cause = np.asarray(None), "" if isinstance(value, list | tuple) else f" ({error})"
    storable = array.dtype.kind not in "OVm" or isinstance(value, Decimal)
    if not storable or (isinstance(value, list | tuple) and _changed_by_mixing(value, array)):
        raise SchemaError(
            f"Field {column!r} of {where} is {reprlib.repr(value)}, which cannot be stored{cause}. "
            "Give a number, text, bytes, a date, None, or a rectangular array of one type."
        )
    return array


def is_masked_array(value: Any) -> bool:
    # NumPy imports its masked arrays on first use, and none can exist before that.
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def array_with_mask(value: Any) -> np.ndarray:
    """Like `np.asarray`, but a mask stays, even that of a netCDF variable or a Dask array."""
    if is_masked_array(getattr(value, "_meta", None)):
        value = value.compute()  # Dask's own `__array__` drops the mask
    array = np.asanyarray(value)
    return array if is_masked_array(array) else np.asarray(array)


def with_masked_as_none(values: dict[str, Any]) -> dict[str, Any]:
    """Return a row's values, with None for each masked scalar."""
    if "numpy.ma" not in sys.modules:
        return values
    masked_type = np.ma.MaskedArray
    for name, value in values.items():
        if isinstance(value, masked_type) and not value.ndim:
            values = {**values, name: None if np.ma.is_masked(value) else value[()]}
    return values


def is_empty_list(array: np.ndarray) -> bool:
    """`[]` becomes float64 (0,), which says nothing of the type and shape that were meant."""
    return array.shape == (0,) and array.dtype == np.float64


def fit_array(field: UnischemaField, value: Any, where: object) -> np.ndarray:
    """Return the value with the field's dtype, or say why it does not fit."""
    array = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else None
    if array is None:
        array = as_array(value, field.name, where)
    if is_empty_list(array) and field.shape:
        array = array.reshape(0, *(size or 0 for size in field.shape[1:]))
    if array.shape != field.shape and not shape_fits(array.shape, field.shape):
        raise misfit(
            field,
            where,
            f"{dtype_name(array.dtype)} {array.shape}",
            "Resize it, or declare None for each dimension that may vary.",
        )
    cast = cast_exactly(array, field.numpy_dtype)
    if cast is None:
        found = f"{array.dtype.name} {array.shape}" if array.ndim else reprlib.repr(value)
        raise misfit(field, where, found, "A cast would change it. Convert it first, or widen the field.")
    return cast


def shape_fits(shape: tuple[int | None, ...], declared: tuple[int | None, ...]) -> bool:
    return len(shape) == len(declared) and all(
        wanted is None or size == wanted for size, wanted in zip(shape, declared, strict=True)
    )


def misfit(field: UnischemaField, where: object, found: str, advice: str) -> SchemaError:
    expected = f"{dtype_name(field.numpy_dtype)} {field.shape}"
    return SchemaError(f"Field {field.name!r} expects {expected}, but {where} has {found}. {advice}")


def _unless_masked(value: Any, column: str, where: object) -> np.ndarray:
    given = value if isinstance(value, list | tuple) else array_with_mask(value)
    if "numpy.ma" in sys.modules and _hides_values(given):
        raise SchemaError(
            f"Field {column!r} of {where} has masked values, and a cell has no room for a mask. "
            "Say what stands for them, as with array.filled(np.nan), or also store np.ma.getmaskarray(array)."
        )
    return np.asarray(given)


def _hides_values(value: Any, depth: int = _MAX_DIMENSIONS) -> bool:
    if not isinstance(value, list | tuple):
        return is_masked_array(value) and not value.dtype.names and np.ma.is_masked(value)
    may_hide = any(issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in set(map(type, value)))
    return may_hide and depth > 0 and any(_hides_values(item, depth - 1) for item in value)


def _changed_by_mixing(value: Any, array: np.ndarray) -> bool:
    # NumPy turns [1, "a"] into text, and rounds a huge integer that stands beside a float.
    kind = array.dtype.kind
    if kind not in "US" and not (kind == "f" and (np.abs(array) >= np.float64(_EXACT_FLOAT_LIMIT)).any()):
        return False
    pairs = zip(np.array(value, dtype=object).flat, array.astype(object).flat, strict=True)
    return any(given != stored and given == given for given, stored in pairs)
