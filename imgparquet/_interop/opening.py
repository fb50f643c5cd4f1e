"""A snapshot for a folder that has none."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from imgparquet._format.footer import CLASSES_KEY, SCHEMA_KEY, UNISCHEMA_KEY, classes_fit
from imgparquet._format.manifest import DataFile, Manifest
from imgparquet._format.snapshot import COMMON_METADATA, ForeignSnapshot
from imgparquet._fs.folder import Entry, Folder
from imgparquet._fs.urls import open_folder
from imgparquet._interop.array_codecs import ConvertedScalarCodec, EachCodec, ListCodec, is_list
from imgparquet._interop.completeness import Problems, find_gaps, snapshot_above
from imgparquet._interop.conversion import MICROSECONDS, NANOSECONDS
from imgparquet._interop.data_files import (
    list_files,
    partition_dtype,
    partition_texts,
    partition_value,
    warn,
)
from imgparquet._interop.fields import common_type, infer_field, readable_parts
from imgparquet._interop.image_codecs import HuggingFaceImageCodec
from imgparquet._interop.petastorm_schema import DeclaredField, read_petastorm_schema
from imgparquet._interop.survey import (
    Survey,
    SurveyedColumn,
    UnreadableColumnError,
    read_footer,
    sample_images,
)
from imgparquet._interop.tensors import TensorCodec
from imgparquet._schema.codecs import ScalarCodec
from imgparquet._schema.dtypes import common_dtype, kind_of, normalize_dtype, widened
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import printable
from imgparquet.errors import ImageError, NotFoundError, SchemaError

_PARTITIONS_AND_FILE = re.compile(r"(?:^|(?<=/))(?:[^/=]+=[^/]*/)*[^/]*$")


def foreign_snapshot(folder: Folder, names: Sequence[str] = ("",)) -> ForeignSnapshot:
    """Describe a Petastorm dataset, a Parquet folder or one file. `names` picks parts of a folder."""
    url = folder.url_of()
    picked = dict(zip(names, folder.each(partial(list_files, folder), names), strict=True))
    entries = [entry for name in names for entry in picked[name]]
    survey = Survey(folder, entries)
    if not survey.columns:
        raise NotFoundError(
            f"There is no dataset at {url!r}: no Parquet file is there. "
            "To make a dataset from images, use write_dataset or `imgparquet build`."
        )
    name, declared = _declared_schema(survey, is_one_file=not entries[0].name)
    fields = _stored_fields(survey, declared)
    partitions = {}
    for key, texts in partition_texts([file.entry.name for file in survey.files], url).items():
        if key not in survey.columns:
            fields[key], partitions[key] = _partition_column(key, texts, declared.get(key), url)
    files = [
        DataFile(entry.name, entry.size, row_groups, None, {key: v[number] for key, v in partitions.items()})
        for number, (entry, row_groups, _) in enumerate(survey.files)
    ]
    schema = Unischema(name, [fields[key] for key in {**declared, **fields} if key in fields])
    lacks = _lacks(survey, picked)
    return ForeignSnapshot(
        0,
        _identity_of(schema, survey),
        schema,
        Manifest.of(files),
        partition_by=list(partitions),
        lacks=lacks,
    )


def _lacks(survey: Survey, picked: dict[str, list[Entry]]) -> Problems:
    lacks = []
    for name, entries in picked.items():
        if entries and entries[0].name != name:  # whoever names one file wants no more
            paths = [entry.name.removeprefix(f"{name}/") for entry in entries]
            lacks += [(f"{name}/{path}".lstrip("/"), why) for path, why in find_gaps(survey, name, paths)]
    if lacks:
        more = f", and {len(lacks) - 1:,} more" if lacks[1:] else ""
        warn(
            f"{survey.folder.url_of()!r} may not hold its dataset's rows, as after an unfinished copy: "
            f"{lacks[0][0]!r} {lacks[0][1]}{more}. Finish the copy, or to read only a part, open single files."
        )
    return lacks


def _declared_schema(survey: Survey, is_one_file: bool) -> tuple[str, dict[str, Any]]:
    """Return the fields that our own footers declare, or else Petastorm's metadata."""
    if own := [Unischema.from_json(text) for text in sorted(survey.metadata[UNISCHEMA_KEY])]:
        fields = dict(own[0].fields)
        for schema in own[1:]:
            fields |= {name: _field_for_both(fields.get(name, f), f) for name, f in schema.fields.items()}
        return own[0].name, _with_classes(survey, fields, is_one_file)
    folder = survey.folder
    # Where parts of a folder were picked, each may be a dataset of its own.
    roots = sorted({_PARTITIONS_AND_FILE.sub("", file.entry.name) for file in survey.files} or {""})
    entries = [] if is_one_file else folder.each(folder.stat, [root + COMMON_METADATA for root in roots])
    schemas = [
        read_petastorm_schema(pickled, folder.url_of(entry.name))
        for entry in entries
        if entry and (pickled := (read_footer(folder, entry)[0].metadata or {}).get(SCHEMA_KEY))
    ]
    if any(fields != schemas[0][1] for _, fields in schemas):
        raise SchemaError(f"The Petastorm datasets in {folder.url_of()!r} differ in schema. Open each alone.")
    return (schemas[0][0], {field.name: field for field in schemas[0][1]}) if schemas else ("parquet", {})


def _with_classes(
    survey: Survey, fields: dict[str, UnischemaField], is_one_file: bool
) -> dict[str, UnischemaField]:
    """Small files leave a long list of classes to their dataset's snapshot."""
    folder = survey.folder
    if not (digests := survey.metadata[CLASSES_KEY]):
        return fields
    snapshot, _ = snapshot_above(
        open_folder(folder.url.rpartition("/")[0], folder.options) if is_one_file else folder
    )
    if not (snapshot and snapshot.schema and all(classes_fit(each, snapshot.schema) for each in digests)):
        warn(
            f"The files at {folder.url_of()!r} are read without their classes' names, which only the snapshot "
            "of their dataset has. Open the whole dataset, or copy its _imgparquet folder too."
        )
        return fields
    named = {name: field.classes for name, field in snapshot.schema.fields.items() if field.classes}
    return {
        name: replace(field, classes=named[name]) if name in named else field
        for name, field in fields.items()
    }


def _field_for_both(first: UnischemaField, second: UnischemaField) -> UnischemaField:
    """Each of our files declares only what its own rows showed."""
    form = widened((first.numpy_dtype, first.shape), (second.numpy_dtype, second.shape))
    shorter, longer = sorted((first.classes or [], second.classes or []), key=len)
    if form is None or shorter != longer[: len(shorter)]:
        raise SchemaError(f"These files are of different datasets: one has {first}, another {second}.")
    nullable = first.nullable or second.nullable
    return replace(first, numpy_dtype=form[0], shape=form[1], nullable=nullable, classes=longer or None)


def _stored_fields(survey: Survey, declared: dict[str, Any]) -> dict[str, UnischemaField]:
    fields, problems = {}, []

    @contextmanager
    def left_out_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except (UnreadableColumnError, SchemaError) as error:
            problems.append(f"{name!r} ({printable(error)})")

    for name, column in survey.columns.items():
        if declared and name not in declared:
            continue
        with left_out_on_failure(name):
            if column.files != max(len(survey.files), 1):
                raise UnreadableColumnError("it is not in every file exactly once")
            for part in readable_parts(column, survey):
                with left_out_on_failure(part.name):
                    if part is not column and part.name in survey.columns:
                        raise UnreadableColumnError("another column has this name")
                    fields[part.name] = _stored_field(part, declared.get(part.name), survey)
    listed = ", ".join(sorted(problems)[:5]) + (", …" if problems[5:] else "")
    url = survey.folder.url_of()
    if not fields:
        raise SchemaError(
            f"No column of {url!r} can be read: {listed or 'none is in its schema'}. "
            "If the folder holds several datasets, open one of them."
        )
    if problems:
        warn(f"Columns of {url!r} are left out: {listed}.")
    return fields


def _stored_field(
    column: SurveyedColumn, declared: DeclaredField | UnischemaField | None, survey: Survey
) -> UnischemaField:
    if isinstance(declared, UnischemaField):
        if not isinstance(declared.codec, ScalarCodec):
            return declared
        # A tool that rewrites one of our files can change a type, and keep the footer's keys.
        found = infer_field(column, survey)
        fits = (
            not found.shape and common_dtype(found.numpy_dtype, declared.numpy_dtype) == declared.numpy_dtype
        )
        return replace(declared, nullable=declared.nullable or found.nullable) if fits else found
    if declared and declared.codec and not isinstance(declared.codec, ScalarCodec):
        if (arrow_type := common_type(column)) not in (pa.binary(), pa.large_binary()):
            raise UnreadableColumnError(f"{declared.codec} needs bytes, and it holds {arrow_type}")
        return UnischemaField(*declared)
    stored = infer_field(column, survey)
    if declared is None or declared.dtype is None or stored.shape:
        return stored
    dtype = normalize_dtype(declared.dtype)
    kinds = {kind_of(dtype), kind_of(stored.numpy_dtype)}
    if kinds == {"M"} or (kind_of(dtype) in "iu" and _might_not_fit(column, stored.numpy_dtype, dtype)):
        dtype = stored.numpy_dtype
    codec = ScalarCodec() if len(kinds) == 1 or kinds <= set("biuf") else ConvertedScalarCodec()
    return UnischemaField(column.name, dtype, (), codec, declared.nullable)


def _might_not_fit(column: SurveyedColumn, stored: Any, declared: Any) -> bool:
    """Spark has no unsigned types, and nothing checked that its wider integers fit the declared one."""
    limits, (leaf,) = np.iinfo(declared), column.leaves
    return kind_of(stored) == "f" or leaf.low < limits.min or leaf.high > limits.max


def _partition_column(
    key: str, texts: list[str | None], declared: DeclaredField | UnischemaField | None, url: str
) -> tuple[UnischemaField, list[Any]]:
    if isinstance(declared, UnischemaField):
        field = declared
    else:
        dtype = (declared and declared.dtype) or partition_dtype(texts)
        field = UnischemaField(key, dtype, (), None, None in texts)
    try:
        return field, [partition_value(text, field.numpy_dtype) for text in texts]
    except (ValueError, KeyError, ArithmeticError) as error:
        raise SchemaError(f"A folder name in {url!r} does not fit {field}: {error}. Rename it.") from None


def _identity_of(schema: Unischema, survey: Survey) -> str:
    """Return what tells this folder from another, in a reader's state."""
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
        if field.codec.role == "mask" and all(map(_is_grey_png, sample_images(column, survey))):
            # These have the same type as masks and as pictures, so they need no second decoding.
            return replace(field, codec=HuggingFaceImageCodec(field.codec.color))
        return _grey_or_rgb(field, column, survey)
    if field.numpy_dtype == MICROSECONDS and column.leaves[0].is_int96:
        return replace(field, numpy_dtype=NANOSECONDS)
    return field


def _is_grey_png(data: bytes) -> bool:
    """Whether the header says 8 or 16 bits of grey, and no value is transparent."""
    return data.startswith(b"\x89PNG") and data[24:26] in (b"\x08\x00", b"\x10\x00") and b"tRNS" not in data


def _grey_or_rgb(field: UnischemaField, column: SurveyedColumn, survey: Survey) -> UnischemaField:
    from imgparquet._images.decode import decode_stored

    rgb = replace(field, numpy_dtype=np.uint8, shape=(None, None, 3), codec=HuggingFaceImageCodec())
    dtypes = []
    for data in sample_images(column, survey):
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
