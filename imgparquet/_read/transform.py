"""Running a user's transform on rows, and stacking whatever it returns."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from imgparquet._read.io.cells import Allocate
from imgparquet._read.io.columns import Batch, DecodedRow, Loaded, rows_of
from imgparquet._read.order.hashing import Use, Visits, key_of
from imgparquet._schema.decoding import Column
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import UserFunctionError

Transform = Callable[[DecodedRow, "np.random.Generator"], Mapping[str, Any]]


class Transformed(NamedTuple):
    row: DecodedRow
    loaded: Loaded
    place: int  # its index in `loaded`
    varying: set[str]  # fields with a None dimension whose shape the transform left alone


def transform_rows(
    transform: Transform,
    fields: Sequence[UnischemaField],
    batch: Batch,
    visits: Visits,
    loaded: Loaded,
    indices: np.ndarray,
) -> list[Transformed]:
    varying = [field.name for field in fields if None in field.shape]
    results = []
    for row, index, row_id, repeat in zip(
        rows_of(batch), indices.tolist(), visits.ids.tolist(), visits.repeats.tolist(), strict=True
    ):
        shapes, path = {name: _shape(row[name]) for name in varying}, row.get("path")
        key = key_of(Use.TRANSFORM, visits.seed, visits.epoch, row_id, *([repeat] if repeat else []))
        rng = np.random.Generator(np.random.PCG64(key))
        try:
            result = transform(row, rng)
        except Exception as error:
            source = f", made from {path!r}" if isinstance(path, str) else ""
            raise UserFunctionError(
                f"transform(row, rng) raised {type(error).__name__} on {loaded.name_row(index)}{source}: {error}"
            ) from error
        if not isinstance(result, Mapping):
            raise UserFunctionError(
                f"transform returned {reprlib.repr(result)} for {loaded.name_row(index)}. "
                "It must return the row, as a dict."
            )
        unchanged = {name for name, shape in shapes.items() if _shape(result.get(name)) == shape}
        results.append(Transformed(dict(result), loaded, index, unchanged))
    return results


def stack_transformed(results: Sequence[Transformed], allocate: Allocate | None) -> Batch:
    first = results[0]
    for other in results:
        if other.row.keys() != first.row.keys():
            raise UserFunctionError(
                f"transform returned the keys {list(other.row)} for {other.loaded.name_row(other.place)}, "
                f"but {list(first.row)} for row {first.loaded.rows[first.place]}. Return the same keys for every row."
            )
    batch: Batch = {}
    for name in first.row:
        values = [result.row[name] for result in results]
        stays_a_list = all(name in result.varying for result in results)
        batch[name] = values if stays_a_list else _stack(values, allocate)
    return batch


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


def _stack(values: list[Any], allocate: Allocate | None) -> Column:
    """Stack values of one shape; others stay a list."""
    if all(isinstance(value, str | bytes | Decimal) for value in values):
        return np.fromiter(values, object, len(values))
    try:
        arrays = [np.asarray(value) for value in values]
        shape, dtype = arrays[0].shape, np.result_type(*{array.dtype for array in arrays})
    except (ValueError, TypeError, RuntimeError):
        return values
    if dtype.kind == "O" or any(array.shape != shape for array in arrays):
        return values
    make = allocate if allocate and shape and dtype.kind in "biufc" else np.empty
    # Without `out`, a stack of transposed arrays would not be contiguous.
    return np.stack(arrays, out=make((len(arrays), *shape), dtype))
