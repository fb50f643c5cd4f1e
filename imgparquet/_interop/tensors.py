"""Ray's, Daft's and Arrow's tensors and images: flat values, with a shape in the schema or beside each row."""

import json
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from imgparquet._interop.array_codecs import (
    elements_of,
    is_list,
    lengths_of,
    not_an_array,
    numbers_of,
)
from imgparquet._interop.inert_pickle import RefusedNameError, load_inert
from imgparquet._schema.buffers import number_column
from imgparquet._schema.decoding import Column, ForeignCodec
from imgparquet._schema.unischema import UnischemaField
from imgparquet._schema.values import shape_fits
from imgparquet.errors import DamagedDatasetError

_ENCODING_TYPES = ("ray.data.", "arrow.py_extension_type", "arrow.variable_shape_tensor", "pandas.period")
_DAFT_CHANNELS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
_DAFT_SIDES = ("height", "width", "channel")


class Tensors(NamedTuple):
    """What one file's schema says of a column."""

    shape: tuple[int | None, ...] | None  # None if not even the number of dimensions is declared
    value_type: pa.DataType


@dataclass(frozen=True)
class TensorCodec(ForeignCodec):
    """A cell is a struct of flat `data` and its `shape`, as `with_shapes` makes it."""

    def _decode_column(self, field: UnischemaField, cells: pa.Array) -> Column:
        data, shapes = cells.flatten()
        sizes = np.split(numbers_of(shapes.flatten()), np.cumsum(lengths_of(shapes))[:-1])
        found, lengths = [tuple(shape.tolist()) for shape in sizes], lengths_of(data)
        for shape, length in set(zip(found, lengths.tolist(), strict=True)):
            if prod(shape) != length or min(shape, default=0) < 0:
                raise DamagedDatasetError(
                    f"A row of {field.name!r} has {length:,} values for the shape {shape}."
                )
            if not shape_fits(shape, field.shape):
                raise not_an_array(field, f"the shape {shape}, where its first rows have {field.shape}")
        if pa.types.is_fixed_size_binary(data.type.value_type):  # Ray stores NumPy's text as it is in memory
            texts = b"".join(data.flatten().to_pylist())
            values = np.frombuffer(texts, f"<U{data.type.value_type.byte_width // 4}").copy()
        else:
            values = elements_of(field, data.flatten())
        if None not in field.shape:
            return values.reshape(len(cells), *found[0])
        spans = pairwise([0, *np.cumsum(lengths).tolist()])
        return [
            values[start:end].reshape(shape).copy() for (start, end), shape in zip(spans, found, strict=True)
        ]


def tensors_in(stored: pa.Field) -> Tensors | None:
    """Describe a field, if it holds one of these types. That may be registered in this process, or not."""
    layout = getattr(stored.type, "storage_type", stored.type)
    name, metadata = _extension_of(stored)
    try:
        shape = _declared_shape(name, metadata, layout)
        values = layout if is_list(layout) else layout.field("data").type
        if is_list(layout) and not all(type(size) is int and size >= 0 for size in shape):
            return None
        return Tensors(shape, values.value_type)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, RefusedNameError):
        return None


def unread_type(stored: pa.Field) -> str | None:
    """For a field without tensors, return its type's name if its own tool gives other values than those stored."""
    name, metadata = _extension_of(stored)
    is_dafts = name == "daft.super_extension" and (b"Tensor" in metadata or b"Python" in metadata)
    return name if is_dafts or name.startswith(_ENCODING_TYPES) else None


def with_shapes(stored: pa.Field, cells: pa.Array) -> pa.Array:
    """Give tensors one layout. Ray chooses it, and a fixed shape, for each file anew."""
    tensors = tensors_in(stored)
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    if tensors is None:
        return with_values(cells, with_shapes(cells.type.value_field, cells.flatten()))
    if is_list(cells.type):
        data, sizes = cells, np.tile(np.array(tensors.shape, np.int64), (len(cells), 1))
    else:
        members = dict(zip(cells.type.names, cells.flatten(), strict=True))
        data = members["data"]
        if "shape" in members:
            shapes = with_values(members["shape"], members["shape"].flatten().cast(pa.int64()))
            return _joined(cells, data, shapes)
        sizes = np.stack([numbers_of(members[side]) for side in _DAFT_SIDES], axis=1)
    bounds = _integers(np.arange(len(cells) + 1) * sizes.shape[1])
    return _joined(cells, data, pa.LargeListArray.from_arrays(bounds, _integers(sizes)))


def with_values(lists: pa.Array, values: pa.Array) -> pa.Array:
    """Return lists of the same lengths, which hold `values` in place of `lists.flatten()`."""
    bounds = _integers(np.append(0, np.cumsum(lengths_of(lists))))
    return pa.LargeListArray.from_arrays(bounds, values, mask=lists.is_null())


def _extension_of(stored: pa.Field) -> tuple[str, bytes]:
    if isinstance(stored.type, pa.ExtensionType):
        return stored.type.extension_name, stored.type.__arrow_ext_serialize__()
    if isinstance(stored.type, pa.BaseExtensionType):
        return stored.type.extension_name, str(stored.type).encode()
    keys = stored.metadata or {}
    name = keys.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, keys.get(b"ARROW:extension:metadata", b"")


def _declared_shape(name: str, metadata: bytes, layout: pa.DataType) -> Any:
    if name.startswith("ray.data."):
        # Some releases of Ray pickle it.
        declared = load_inert(metadata, ()) if metadata[:1] == b"\x80" else json.loads(metadata)
        if name in ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"):
            return tuple(declared)
        if name == "ray.data.arrow_variable_shaped_tensor":
            return (None,) * min(declared, 64)
    if name == "arrow.variable_shape_tensor" and b"permutation" not in metadata:
        return (None,) * layout.field("shape").type.list_size
    if name == "daft.super_extension":
        declared = json.loads(metadata)
        match declared.get("datatype", declared):
            case {"FixedShapeImage": [mode, height, width]}:
                return height, width, _daft_channels(mode)
            case {"Image": mode} if set(_DAFT_SIDES) <= set(layout.names):
                return None, None, mode and _daft_channels(mode)
            case {"FixedShapeTensor": [_, shape]}:
                return tuple(shape)
            case {"Tensor": _} if "shape" in layout.names:
                return None
    raise LookupError(name)


def _daft_channels(mode: str) -> int:
    return _DAFT_CHANNELS[mode.removesuffix("16").removesuffix("32F")]


def _joined(cells: pa.Array, data: pa.Array, shapes: pa.Array) -> pa.Array:
    members = [with_values(data, data.flatten()), shapes]
    return pa.StructArray.from_arrays(members, ["data", "shape"], mask=cells.is_null())


def _integers(numbers: np.ndarray) -> pa.Array:
    return number_column(np.asarray(numbers, np.int64))
