"""What other tools' cells need that only their own file can say, done as each row group is read."""

from collections.abc import Callable, Mapping

import pyarrow as pa

from imgparquet._interop.array_codecs import EachCodec
from imgparquet._interop.tensors import TensorCodec, with_shapes
from imgparquet._interop.times import from_julian, holds_times, in_unit_of
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField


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
    if kind_of(field.numpy_dtype) != "M" or not holds_times(column.field(0).type):
        return column[0]
    nanoseconds = read_nanoseconds()[0].combine_chunks() if read_nanoseconds else None
    cells = in_unit_of(field, column[0].combine_chunks(), nanoseconds)
    return pa.chunked_array([from_julian(field.name, cells, footer_keys, nanoseconds is not None)])
