"""Converting other tools' cells as each row group is read, where only their own file can say how.

Tensors get one layout, and dates and times are kept from wrapping round or shifting.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from imgparquet._interop.array_codecs import EachCodec, is_list, numbers_of
from imgparquet._interop.data_files import warn
from imgparquet._interop.tensors import TensorCodec, with_shapes, with_values
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import UnsupportedError

NANOSECONDS, MICROSECONDS = np.dtype("datetime64[ns]"), np.dtype("datetime64[us]")

_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
# In days since 1970.
_JULIAN_MARCH_OF_YEAR_0, _GREGORIAN_START, _YEAR_1900 = -719_470, -141_427, -25_567


def as_meant(
    field: UnischemaField,
    column: pa.Table,
    footer_keys: Mapping[bytes, bytes],
    read_nanoseconds: Callable[[], pa.Table] | None,
) -> pa.ChunkedArray:
    """Convert a table's one column. An INT96 column is in microseconds, and comes with `read_nanoseconds`."""
    codec = field.codec
    while isinstance(codec, EachCodec):
        codec = codec.codec
    if isinstance(codec, TensorCodec):
        return pa.chunked_array([with_shapes(column.field(0), chunk) for chunk in column[0].chunks])
    if kind_of(field.numpy_dtype) != "M" or not _holds_times(column.field(0).type):
        return column[0]
    nanoseconds = read_nanoseconds()[0].combine_chunks() if read_nanoseconds else None
    cells = _in_unit_of(field, column[0].combine_chunks(), nanoseconds)
    return pa.chunked_array([_from_julian(field.name, cells, footer_keys, nanoseconds is not None)])


def _holds_times(arrow_type: pa.DataType) -> bool:
    if is_list(arrow_type):
        return _holds_times(arrow_type.value_type)
    return pa.types.is_timestamp(arrow_type) or pa.types.is_date32(arrow_type)


def needs_nanoseconds(samples: list[tuple[pa.Array, pa.Array]]) -> bool:
    """Decide for an INT96 column, from cells read both in microseconds and in nanoseconds."""
    has_digits = any(_has_nanoseconds(*pair) for pair in samples)
    return has_digits and all(_fit_nanoseconds(coarse) for coarse, _ in samples)


def _in_unit_of(field: UnischemaField, cells: pa.Array, nanoseconds: pa.Array | None) -> pa.Array:
    """Return cells that lose nothing unsaid as the field's type. INT96 comes in `nanoseconds` as well."""
    unit = getattr(_innermost(cells).type, "unit", None)
    if field.numpy_dtype == NANOSECONDS:
        if unit not in (None, "ns") and not _fit_nanoseconds(cells):
            raise UnsupportedError(
                f"Column {field.name!r} has nanoseconds, and also a time outside the years 1678 to 2261 that "
                "NumPy can hold with them. Leave it out with select(), or write it again in microseconds."
            )
        return cells if nanoseconds is None else nanoseconds
    is_cut = (_ticks(cells) % 1000).any() if unit == "ns" else False
    if is_cut or (nanoseconds is not None and _has_nanoseconds(cells, nanoseconds)):
        warn(f"Column {field.name!r} is read in microseconds, and some of its times lose their nanoseconds.")
    return cells


def has_julian_dates(footer_keys: Mapping[bytes, bytes]) -> bool:
    """Whether Spark counted this file's days before October 1582 in the Julian calendar."""
    is_old = footer_keys.get(b"org.apache.spark.version", b"3.")[:2] in (b"1.", b"2.")
    return is_old or b"org.apache.spark.legacyDateTime" in footer_keys


def _from_julian(name: str, cells: pa.Array, footer_keys: Mapping[bytes, bytes], is_int96: bool) -> pa.Array:
    """Give each time the year, month and day that Spark shows for it."""
    if is_list(cells.type):
        return with_values(cells, _from_julian(name, cells.flatten(), footer_keys, is_int96))
    # Spark has had a separate setting for INT96 since 3.1, and never shifts a time without a zone.
    if is_int96:
        is_old = footer_keys.get(b"org.apache.spark.version", b"4.").startswith((b"1.", b"2.", b"3.0."))
        is_julian = is_old or b"org.apache.spark.legacyINT96" in footer_keys
    else:
        is_julian = has_julian_dates(footer_keys) and getattr(cells.type, "tz", "UTC") is not None
    if not is_julian:
        return cells
    is_date, ticks = pa.types.is_date32(cells.type), _ticks(cells)
    per_day = 1 if is_date else _PER_DAY[cells.type.unit]
    days = ticks // per_day
    zone = footer_keys.get(b"org.apache.spark.timeZone")
    if not is_date and zone not in (b"UTC", b"Etc/UTC", b"GMT") and (days < _YEAR_1900).any():
        warn(
            f"Spark wrote {name!r} with its legacy calendar, in a time zone that may not be UTC, so times before "
            "1900 can differ from those that it shows. Write it again with the rebase mode CORRECTED."
        )
    years = (4 * (days - _JULIAN_MARCH_OF_YEAR_0) + 3) // 1461  # each from March
    ticks -= np.where(days < _GREGORIAN_START, years // 100 - years // 400 - 2, 0) * per_day
    valid = np.packbits(numbers_of(cells.is_valid()).astype(bool), bitorder="little")
    buffers = [pa.py_buffer(valid), pa.py_buffer(ticks.astype(np.int32 if is_date else np.int64))]
    return pa.Array.from_buffers(cells.type, len(cells), buffers)


def _has_nanoseconds(microseconds: pa.Array, nanoseconds: pa.Array) -> bool:
    if _innermost(microseconds).type.unit != "us":  # this file of the dataset has another type than INT96
        return _innermost(nanoseconds).type.unit == "ns" and bool((_ticks(nanoseconds) % 1000).any())
    is_int96 = _innermost(nanoseconds).type.unit == "ns"
    return is_int96 and bool((_ticks(nanoseconds) != _ticks(microseconds) * 1000).any())  # both wrap alike


def _fit_nanoseconds(cells: pa.Array) -> bool:
    limit = (2**63 - 1) // (_PER_DAY["ns"] // _PER_DAY[_innermost(cells).type.unit])
    return bool((np.abs(_ticks(cells)) <= limit).all())


def _ticks(cells: pa.Array) -> np.ndarray:
    cells = _innermost(cells)
    return numbers_of(cells.view(pa.int32() if pa.types.is_date32(cells.type) else pa.int64()))


def _innermost(cells: pa.Array) -> pa.Array:
    return _innermost(cells.flatten()) if is_list(cells.type) else cells
