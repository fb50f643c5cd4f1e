"""Other tools' ways to store arrays and scalars. These codecs are only ever read."""

import dataclasses
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from imgparquet._schema.codecs import Codec, ScalarCodec
from imgparquet._schema.decoding import Column, ForeignCodec, decode_column, stack
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet._schema.values import shape_fits
from imgparquet.errors import DamagedDatasetError, UnsupportedError

_DENSE = 1
# Dense, one row of this size takes 1 GiB.
_MAX_VECTOR_SIZE = 2**27


@dataclass(frozen=True)
class ListCodec(ForeignCodec):
    """A cell is a Parquet list, or lists in a list, or one of Arrow's tensors."""

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        if isinstance(cells, pa.ExtensionArray):
            if isinstance(cells.type, pa.FixedShapeTensorType):
                return cells.to_numpy_ndarray().astype(field.numpy_dtype, order="C")
            cells = cells.storage
        rows = len(cells)
        # Row i owns cells[bounds[i] : bounds[i + 1]], at each depth in turn.
        bounds, sizes = np.arange(rows + 1), []
        for declared in field.shape:
            if cells.null_count:
                raise not_an_array(field, "a null in place of an inner list")
            lengths, counts = lengths_of(cells), np.diff(bounds)
            size = np.where(counts > 0, np.append(lengths, 0)[bounds[:-1]], declared or 0)
            if not np.array_equal(np.repeat(size, counts), lengths):
                raise not_an_array(field, "inner lists of different lengths")
            sizes.append(size)
            bounds, cells = np.append(0, np.cumsum(lengths))[bounds], cells.flatten()
        values, shapes = elements_of(field, cells), np.stack(sizes, axis=1)
        _check_shapes(field, shapes)
        if None not in field.shape:
            return values.reshape(rows, *shapes[0])
        spans = pairwise(bounds.tolist())
        return [
            values[a:b].reshape(shape).copy() for (a, b), shape in zip(spans, shapes.tolist(), strict=True)
        ]


@dataclass(frozen=True)
class EachCodec(ForeignCodec):
    """A cell is a list of another codec's cells. If they differ in shape, it gives an array of arrays."""

    codec: Codec = dataclasses.field(compare=False)  # a schema's JSON has only the options that compare

    _holds_lists = True

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        element = UnischemaField(field.name, field.numpy_dtype, field.shape[1:], self.codec, nullable=True)
        arrays = decode_column(element, cells.flatten())

        def joined(part: Any) -> np.ndarray:
            if not len(part):
                return np.empty([size or 0 for size in field.shape], field.numpy_dtype)
            if all(array is not None and array.shape == part[0].shape for array in part):
                return np.stack(part)
            return np.fromiter(part, object, len(part))

        return [joined(arrays[a:b]) for a, b in pairwise([0, *np.cumsum(lengths_of(cells)).tolist()])]


@dataclass(frozen=True)
class SparkVectorCodec(ForeignCodec):
    """A cell is an MLlib vector, dense or sparse."""

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        is_dense = numbers_of(cells.field("type")) == _DENSE
        counts = lengths_of(cells.field("values"))
        sizes = np.where(is_dense, counts, numbers_of(cells.field("size")))
        _check_shapes(field, sizes[:, np.newaxis])
        if sizes.max() > _MAX_VECTOR_SIZE:
            raise not_an_array(field, f"{sizes.max():,} dimensions, where the limit is {_MAX_VECTOR_SIZE:,}")
        rows = np.repeat(np.arange(len(cells)), counts)
        positions = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        indices = numbers_of(cells.field("indices").flatten())
        is_sound = np.array_equal(lengths_of(cells.field("indices")), np.where(is_dense, 0, counts))
        if is_sound:
            positions[~is_dense[rows]] = indices
        if not is_sound or (sizes < 0).any() or ((positions < 0) | (positions >= sizes[rows])).any():
            raise DamagedDatasetError(f"A sparse vector in {field.name!r} has indices that do not fit it.")
        starts = np.cumsum(sizes) - sizes
        try:
            dense = np.zeros(sizes.sum(), field.numpy_dtype)
        except MemoryError:
            raise not_an_array(field, f"{sizes.max():,} dimensions, too many for memory when dense") from None
        dense[starts[rows] + positions] = elements_of(field, cells.field("values").flatten())
        return np.split(dense, starts[1:]) if None in field.shape else dense.reshape(len(cells), sizes[0])


@dataclass(frozen=True)
class ConvertedScalarCodec(ScalarCodec, ForeignCodec):
    """A cell is a scalar of another kind than its field declares, such as text for a Decimal."""

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        try:
            return stack(field, [_convert(value, field.numpy_dtype) for value in cells.to_pylist()])
        except (ValueError, TypeError, ArithmeticError) as error:
            raise DamagedDatasetError(f"A {cells.type} cell does not fit {field}: {error}") from None


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def numbers_of(cells: pa.Array) -> np.ndarray:
    """Return a column of integers, with 0 for a null."""
    numbers = np.zeros(len(cells), np.int64)
    present = _values(cells.is_valid(), np.bool_) if cells.null_count else slice(None)
    numbers[present] = _values(cells.drop_null(), np.int64)
    return numbers


def _convert(value: Any, dtype: Any) -> Any:
    kind = kind_of(dtype)
    if kind == "S":
        return str(value).encode()
    if kind == "U":
        return value.decode() if isinstance(value, bytes) else str(value)
    return Decimal(value) if dtype is Decimal else np.array(value, dtype)[()]


def _values(cells: pa.Array, dtype: Any) -> np.ndarray:
    values = decode_column(UnischemaField("values", dtype, ()), cells)
    # NumPy's own bytes would lose trailing zeros.
    return np.asarray(values, object if dtype is np.bytes_ else dtype)


def lengths_of(cells: pa.Array) -> np.ndarray:
    return numbers_of(cells.value_lengths())


def elements_of(field: UnischemaField, cells: pa.Array) -> np.ndarray:
    if cells.null_count and kind_of(field.numpy_dtype) not in "fM":
        raise not_an_array(field, "a null among its values")
    # NumPy turns None into NaN or NaT.
    return _values(cells, field.numpy_dtype)


def _check_shapes(field: UnischemaField, shapes: np.ndarray) -> None:
    for shape in (shapes.min(axis=0), shapes.max(axis=0)):
        if not shape_fits(tuple(shape), field.shape):
            raise not_an_array(field, f"another shape than {field.shape}, which its first rows all have")


def not_an_array(field: UnischemaField, found: str) -> UnsupportedError:
    return UnsupportedError(
        f"A row of column {field.name!r} has {found}, so it cannot be read as an array. "
        "Leave the column out with select(), or mend it with the tool that wrote it."
    )
