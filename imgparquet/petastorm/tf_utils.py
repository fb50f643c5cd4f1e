"""A reader from `make_reader` or `make_batch_reader` as a `tf.data.Dataset`."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import MissingExtraError, SchemaError

try:
    import tensorflow as tf

    from imgparquet.tensorflow import _until_exit
except ImportError as error:
    raise MissingExtraError("This needs TensorFlow. Run: pip install 'imgparquet[tensorflow]'") from error

__all__ = ["make_petastorm_dataset"]

_WIDER = {np.uint16: np.int32, np.uint32: np.int64}


def make_petastorm_dataset(reader: Any) -> "tf.data.Dataset":
    """Return a dataset of named tuples. Decimals become text, and times nanoseconds since 1970."""
    fields = list(reader.schema.fields.values())
    row_type = reader.schema._row_type()
    leading = (None,) if reader.batched_output else ()

    def generate() -> Iterator[tuple]:
        if reader.last_row_consumed:
            reader.reset()
        for row in reader:
            yield row_type._make(map(_for_tensorflow, fields, row))

    signature = row_type._make(tf.TensorSpec(leading + field.shape, _dtype(field)) for field in fields)
    return tf.data.Dataset.from_generator(lambda: _until_exit(generate()), output_signature=signature)


def _dtype(field: UnischemaField) -> Any:
    kind = kind_of(field.numpy_dtype)
    if kind in "USO":
        return tf.string
    return tf.int64 if kind == "M" else tf.as_dtype(_WIDER.get(field.numpy_dtype, field.numpy_dtype))


def _for_tensorflow(field: UnischemaField, value: Any) -> Any:
    kind = kind_of(field.numpy_dtype)
    is_objects = isinstance(value, np.ndarray) and value.dtype == object
    if value is None or (is_objects and any(item is None for item in value.flat)):
        raise SchemaError(
            f"Field {field.name!r} holds None, which cannot become a tensor. "
            "Drop such rows with a predicate, or fill them in with a TransformSpec."
        )
    if kind == "O":
        return np.frompyfunc(lambda number: str(Decimal(number).normalize()), 1, 1)(value)
    if kind == "M":
        return np.asarray(value, "datetime64[ns]").astype(np.int64)
    return np.asarray(value, object) if kind in "US" else value
