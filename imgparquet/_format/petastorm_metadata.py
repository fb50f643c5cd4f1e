"""The `_common_metadata` file that lets Petastorm read our datasets."""

import json
import keyword
import pickle
import pickletools
import re
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from imgparquet._format.footer import ROW_GROUPS_KEY, SCHEMA_KEY
from imgparquet._format.snapshot import COMMON_METADATA, Snapshot, latest_snapshot
from imgparquet._fs.folder import Folder
from imgparquet._schema.codecs import Codec, CompressedImageCodec, ImageFileCodec, ScalarCodec
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.encoding import arrow_field
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import ImgParquetWarning, SchemaError

# Petastorm's schema has an attribute for each field, which must not hide these of its own.
_SCHEMA_ATTRIBUTES = {
    *("fields", "as_spark_schema", "create_schema_view", "from_arrow_schema"),
    *("make_namedtuple", "make_namedtuple_tf"),
}


def check_readable(schema: Unischema, partition_by: Sequence[str] | None) -> None:
    """Refuse a schema that Petastorm would fail on, or read as other values."""
    for field in schema.fields.values():
        problem = _field_problem(field)
        if field.name in (partition_by or ()):
            problem = problem or _partition_problem(field)
        if problem:
            raise SchemaError(
                f"Petastorm could not read field {field.name!r}: {problem}, or drop petastorm=True."
            )


def update_petastorm_metadata(folder: Folder) -> None:
    # It is one file, replaced by each writer in turn, so the last to write it must have seen the newest snapshot.
    described = None
    while (latest := latest_snapshot(folder)) and latest.number != described:
        if latest.petastorm:
            write_petastorm_metadata(folder, latest)
        else:
            folder.remove(COMMON_METADATA)
        described = latest.number


def write_petastorm_metadata(folder: Folder, snapshot: Snapshot, *, warn: bool = True) -> None:
    if snapshot.schema is None:
        return
    stored = [field for field in snapshot.schema.fields.values() if field.name not in snapshot.partition_by]
    row_groups = dict(zip(snapshot.files.paths, np.diff(snapshot.files.group_bounds).tolist(), strict=True))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, pa.schema(map(arrow_field, stored)), store_schema=False) as writer:
        writer.add_key_value_metadata(
            {SCHEMA_KEY: _pickled_schema(snapshot.schema), ROW_GROUPS_KEY: json.dumps(row_groups)}
        )
    folder.write(COMMON_METADATA, sink.getvalue().to_pybytes())
    if warn:
        _warn_of_misread_partitions(snapshot)


def _field_problem(field: UnischemaField) -> str | None:
    name, codec = field.name, field.codec
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        return "its rows are named tuples. Use a Python identifier that does not begin with an underscore"
    if isinstance(codec, ImageFileCodec):
        return 'it has no codec for original files. Use store="array", "png" or "jpeg"'
    if isinstance(codec, CompressedImageCodec) and field.shape[2:] not in ((), (3,)):
        return (
            f"its images are (height, width) or (height, width, 3), not {field.shape}. "
            'Use color="rgb" or "gray", or store="array"'
        )
    if isinstance(codec, ScalarCodec) and field.numpy_dtype is np.float16:
        return "it has no float16 scalars. Use float32"
    if isinstance(codec, ScalarCodec) and field.numpy_dtype == np.dtype("datetime64[ns]"):
        return "it cuts times to microseconds. Use datetime64[us]"
    return None


def _partition_problem(field: UnischemaField) -> str | None:
    if kind_of(field.numpy_dtype) == "b":
        return "it reads every boolean folder name as True. Partition by an integer or by text"
    if field.nullable:
        return "it has no nulls in folder names. Give every row a value"
    return None


def _warn_of_misread_partitions(snapshot: Snapshot) -> None:
    """Petastorm undoes no escapes in folder names, and takes them for integers if it can."""
    for depth, key in enumerate(snapshot.partition_by):
        texts = (path.split("/")[depth].partition("=")[2] for path in snapshot.files.paths)
        written = dict(zip(texts, snapshot.files.partitions.get(key, []), strict=True))
        try:
            read = {text: str(int(text)) for text in written}
        except ValueError:
            read = {text: text for text in written}
        if changed := [value for text, value in written.items() if read[text] != str(value)]:
            warnings.warn(
                f"Petastorm will read other values of {key!r} in place of {some_of(changed)}, because it takes "
                "them from folder names. Do not partition by this column if that matters.",
                ImgParquetWarning,
                stacklevel=2,
            )


# The pickle names classes that are not installed here, so it is assembled from protocol 2's instructions.


class _Pickled(bytes):
    """Instructions that leave one value on the stack."""


def _pickled_schema(schema: Unischema) -> bytes:
    fields = {name: _pickled_field(field) for name, field in schema.fields.items()}
    state = {
        **{name: field for name, field in fields.items() if name not in _SCHEMA_ATTRIBUTES},
        # Petastorm names a class after the schema.
        "_name": re.sub(r"\W|^(?=\d)", "_", schema.name, flags=re.ASCII),
        "_fields": _Pickled(_global("collections", "OrderedDict") + b")R" + _items(fields)),
    }
    return b"\x80\x02" + _instance("petastorm.unischema", "Unischema", state=state) + b"."


def _pickled_field(field: UnischemaField) -> _Pickled:
    if field.numpy_dtype is Decimal:
        dtype = _global("decimal", "Decimal")
    else:
        # NumPy 1 has no `numpy.bool`.
        dtype = _global("numpy", np.dtype(field.numpy_dtype).type.__name__.replace("bool", "bool_"))
    args = (field.name, dtype, field.shape, _pickled_codec(field.codec), field.nullable)
    return _instance("petastorm.unischema", "UnischemaField", args)


def _pickled_codec(codec: Codec) -> _Pickled | None:
    if isinstance(codec, ScalarCodec):
        return None  # read alike, and Petastorm then needs no PySpark
    state = None
    if isinstance(codec, CompressedImageCodec):
        state = {"_image_codec": f".{codec.image_codec}", "_quality": codec.quality}
    return _instance("petastorm.codecs", type(codec).__name__, state=state)


def _global(module: str, name: str) -> _Pickled:
    return _Pickled(f"c{module}\n{name}\n".encode())


def _instance(module: str, name: str, args: tuple = (), state: dict[str, Any] | None = None) -> _Pickled:
    built = b"}" + _items(state) + b"b" if state else b""
    return _Pickled(_global(module, name) + _value(args) + b"\x81" + built)


def _items(items: dict[str, Any]) -> bytes:
    return b"(" + b"".join(_value(key) + _value(value) for key, value in items.items()) + b"u"


def _value(value: Any) -> bytes:
    if isinstance(value, _Pickled):
        return value
    if isinstance(value, tuple):
        return b"(" + b"".join(map(_value, value)) + b"t"
    # Without the protocol's header and the full stop.
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]
