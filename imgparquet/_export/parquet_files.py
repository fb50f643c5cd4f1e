"""Parquet in the layouts of Hugging Face `datasets` and of Spark's image source."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from imgparquet._export.export_job import ExportJob, Portion
from imgparquet._interop.image_codecs import SPARK_CHANNEL_ORDER, SPARK_MODES
from imgparquet._interop.survey import HUGGING_FACE_KEY
from imgparquet._read.arrow import nested, to_arrow_column
from imgparquet._schema.decoding import Column
from imgparquet._schema.dtypes import arrow_scalar_type, kind_of
from imgparquet._schema.roles import channels_last, may_be_ragged
from imgparquet._schema.unischema import UnischemaField
from imgparquet.errors import SchemaError

_ROW_GROUP_BYTES = 2**25
_FILE_BYTES = 2**29
_HUGGING_FACE_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_SPARK_SIZES = ("height", "width", "nChannels", "mode")
_SPARK_IMAGE = pa.struct(
    [("origin", pa.string()), *((name, pa.int32()) for name in _SPARK_SIZES), ("data", pa.binary())]
)
_TYPES_FOR_SPARK = {pa.float16(): pa.float32(), pa.timestamp("ns"): pa.timestamp("us")}


def write_hugging_face(job: ExportJob) -> None:
    roles = job.roles
    others = _other_fields(job)
    types = dict.fromkeys(roles.images, _HUGGING_FACE_IMAGE)
    features: dict[str, Any] = {name: {"_type": "Image"} for name in roles.images}
    for field in others:
        is_label = field.name in roles.class_names and len(field.shape) < 2
        types[field.name] = nested(pa.int64() if is_label else arrow_scalar_type(field.numpy_dtype), field)
        if is_label:
            label = {"_type": "ClassLabel", "names": roles.class_names[field.name]}
            features[field.name] = {"_type": "Sequence", "feature": label} if field.shape else label
    schema = pa.schema(types, {HUGGING_FACE_KEY: json.dumps({"info": {"features": features}})})

    def columns_of(portion: Portion) -> dict[str, Any]:
        # `datasets` opens a path only where there are no bytes, and such a row is null here.
        paths = portion.column(roles.path)
        images = {
            name: [data and {"bytes": data, "path": path} for data, path in zip(files, paths, strict=True)]
            for name, files in portion.files.items()
        }
        return {**portion.values, **images}

    _write(job, schema, map(columns_of, job.portions([field.name for field in others], list(roles.images))))


def write_spark_images(job: ExportJob) -> None:
    roles = job.roles
    others = _other_fields(job)
    types = dict.fromkeys(roles.images, _SPARK_IMAGE)
    for field in others:
        scalar = arrow_scalar_type(field.numpy_dtype)
        types[field.name] = nested(_TYPES_FOR_SPARK.get(scalar, scalar), field)
    types.pop(f"{roles.image}.origin", None)  # it goes back into the struct
    # Spark's schema has no place for the names of classes.
    name_column = f"{roles.label}_name"
    is_one_label = roles.label in roles.class_names and not job.ds.schema.fields[roles.label].shape
    if has_names := is_one_label and name_column not in types:
        types[name_column] = pa.string()

    def columns_of(portion: Portion) -> dict[str, Any]:
        columns: dict[str, Any] = dict(portion.values)
        origins = [
            path or f"row {n}" for n, path in zip(portion.rows, portion.column(roles.path), strict=True)
        ]
        for name, field in roles.images.items():
            columns[name] = [
                _spark_image(name, origin, None if value is None else channels_last(field, value))
                for origin, value in zip(origins, columns[name], strict=True)
            ]
        if has_names:
            columns[name_column] = job.label_names(portion)
        return columns

    _write(
        job, pa.schema(types), map(columns_of, job.portions([*roles.images, *(f.name for f in others)], []))
    )


def _spark_image(name: str, origin: str, pixels: np.ndarray | None) -> dict[str, Any]:
    if pixels is None:
        # As Spark records a file that it cannot decode.
        return {"origin": origin, **dict.fromkeys(_SPARK_SIZES, -1), "data": b""}
    channels = pixels.shape[2]
    if pixels.dtype != np.uint8 or channels not in SPARK_MODES:
        raise SchemaError(
            f"Spark's images are uint8 with 1, 3 or 4 channels, but {name!r} of {origin!r} is "
            f"{pixels.dtype} {pixels.shape}. Convert it with from_dataset(ds).map(...) first."
        )
    sizes = dict(zip(_SPARK_SIZES, (*pixels.shape, SPARK_MODES[channels]), strict=True))
    return {"origin": origin, **sizes, "data": pixels.take(SPARK_CHANNEL_ORDER[channels], axis=2).tobytes()}


def _other_fields(job: ExportJob) -> list[UnischemaField]:
    fields = [field for name, field in job.ds.schema.fields.items() if name not in job.roles.images]
    unfit = [f.name for f in fields if kind_of(f.numpy_dtype) == "c" or f.numpy_dtype is np.longdouble]
    unfit += [field.name for field in fields if may_be_ragged(field)]
    job.note_left_out(unfit)
    return [field for field in fields if field.name not in unfit]


def _to_arrow(values: Column, target: pa.Field) -> pa.Array:
    try:
        return to_arrow_column(values, target.type)
    except pa.ArrowException as error:
        raise SchemaError(f"Column {target.name!r} cannot be exported as {target.type}: {error}") from None


def _row_groups(schema: pa.Schema, portions: Iterable[dict[str, Any]]) -> Iterator[pa.Table]:
    held, size = [], 0
    for columns in portions:
        held.append(
            pa.record_batch([_to_arrow(columns[field.name], field) for field in schema], schema=schema)
        )
        size += held[-1].nbytes
        if size >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _write(job: ExportJob, schema: pa.Schema, portions: Iterable[dict[str, Any]]) -> None:
    groups = _row_groups(schema, portions)
    first = next(groups, schema.empty_table())
    for number in count():
        name = f"part-{number:05}.parquet"
        job.created.add(name)
        with job.destination.writing(name) as stream, pq.ParquetWriter(stream, schema) as writer:
            for table in chain([first], groups):
                writer.write_table(table)
                job.rows += len(table)
                if stream.tell() >= _FILE_BYTES:
                    break
        if (first := next(groups, None)) is None:
            return
