"""What tells one folder without snapshots from another, in a reader's state."""

from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np
from xxhash import xxh3_128_hexdigest

from imgparquet._interop.array_codecs import EachCodec, ListCodec, is_list
from imgparquet._interop.footers import StoredColumn, Survey
from imgparquet._interop.image_codecs import HuggingFaceImageCodec
from imgparquet._interop.sampling import sample_files
from imgparquet._interop.tensors import TensorCodec
from imgparquet._interop.times import MICROSECONDS, NANOSECONDS
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet.errors import ImageError


def identity_of(schema: Unischema, survey: Survey) -> str:
    # Not the times of change, so that a reader's state also serves a copy of the dataset.
    files = [(file.entry.name, file.entry.size, file.digest) for file in survey.files]
    fields = [_as_first_read(field, survey) for field in schema.fields.values()]
    first = Unischema(schema.name, filter(None, fields)) if any(fields) else schema
    return xxh3_128_hexdigest(ascii([first.to_json(), files]).encode())


def _as_first_read(field: UnischemaField, survey: Survey) -> UnischemaField | None:
    """Return the field that the first release saw, so that the states which it saved still fit."""
    outer, _, member = field.name.partition(".")
    column = survey.columns.get(field.name)
    if column is None and outer in survey.columns:
        column = survey.columns[outer].member(member)
    if column is None:  # it is in the folders' names
        return field
    if isinstance(field.codec, EachCodec):
        return None
    if isinstance(field.codec, TensorCodec) and all(map(is_list, column.types)):
        size = None if None in field.shape else prod(size or 0 for size in field.shape)
        return replace(field, shape=(size,), codec=ListCodec(), nullable=column.nullable)
    if isinstance(field.codec, HuggingFaceImageCodec) and field.codec.role != "picture":
        return _grey_or_rgb(field, column, survey)
    if field.numpy_dtype == MICROSECONDS and column.leaves[0].is_int96:
        return replace(field, numpy_dtype=NANOSECONDS)
    return field


def _grey_or_rgb(field: UnischemaField, column: StoredColumn, survey: Survey) -> UnischemaField:
    from imgparquet._images.decode import decode_stored

    rgb = replace(field, numpy_dtype=np.uint8, shape=(None, None, 3), codec=HuggingFaceImageCodec())
    dtypes = []
    for data in sample_files(column, survey):
        with suppress(ImageError):
            pixels = decode_stored(data)
            if pixels.ndim != 2 or pixels.dtype not in (np.uint8, np.uint16):
                return rgb
            dtypes.append(pixels.dtype)
    if not dtypes:
        return rgb
    return replace(
        field, numpy_dtype=np.result_type(*dtypes), shape=(None, None), codec=HuggingFaceImageCodec("gray")
    )
