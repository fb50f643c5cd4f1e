"""The write task: one slice of input becomes staged files and a receipt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from imgparquet._build.inference import Blueprint, Observation, Seen, unify
from imgparquet._build.listing import Doubt, Rejection, Row
from imgparquet._build.pipeline import Item, Pipeline, Relabelled
from imgparquet._dask.tasks import stop_requested
from imgparquet._build.staging import FileStager, Key, Layout, StagedFile
from imgparquet._schema.codecs import ScalarCodec
from imgparquet._schema.dtypes import dtype_name, kind_of
from imgparquet._schema.encoding import arrow_field, encode_column
from imgparquet._schema.original import remembered_bytes
from imgparquet._schema.unischema import Unischema
from imgparquet._schema.values import with_masked_as_none
from imgparquet._format.workspace import Workspace
from imgparquet._format.partitions import MAX_FOLDER_BYTES, folder_name
from imgparquet._format.snapshot import DataFile
from imgparquet._text import printable, some_of
from imgparquet.errors import ConflictError, SchemaError

MAX_PARTITIONS = 100_000
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Job:
    """What all tasks of a build share."""

    build: Workspace
    pipeline: Pipeline
    blueprint: Blueprint
    layout: Layout
    grouped: bool  # rows with one key are adjacent, so each key can have its own file at once
    petastorm: bool


class SpooledSlice(NamedTuple):
    name: str


@dataclass
class Receipt:
    # Each file, with what had been seen of the rows when its schema was chosen.
    files: list[tuple[StagedFile, Observation]] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    filtered: int = 0
    doubts: dict[str, tuple[str, int]] = field(default_factory=dict)  # by reason: one path, and how many

    @property
    def rows(self) -> int:
        return sum(sum(staged.file.row_groups) for staged, _ in self.files)

    def to_json(self) -> dict[str, Any]:
        files = [
            {"file": vars(staged.file), "keys": staged.keys, "seen": seen} for staged, seen in self.files
        ]
        return {"files": files, "rejections": self.rejections, "filtered": self.filtered, "doubts": self.doubts}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Receipt":
        files = [
            (
                StagedFile(DataFile(**entry["file"]), [tuple(key) for key in entry["keys"]]),
                {name: Seen(*seen) for name, seen in entry["seen"].items()},
            )
            for entry in stored["files"]
        ]
        rejections = [Rejection(*pair) for pair in stored["rejections"]]
        return cls(files, rejections, stored["filtered"], stored.get("doubts", {}))


def write_slice(job: Job, index: int, input_slice: Any) -> Receipt:
    if isinstance(input_slice, SpooledSlice):
        input_slice = pa.ipc.open_stream(job.build.folder.read(input_slice.name)).read_all()
    receipt = Receipt()
    relabelled: set[str] = set()
    seen: Observation = {}
    schema = open_key = None
    with FileStager(job.build, job.layout) as stager:
        for rows in _chunks(job.pipeline.items(input_slice), receipt, relabelled):
            wider = unify(seen, job.blueprint.observe(rows))
            wider = {name: column._replace(relabelled=name in relabelled) for name, column in wider.items()}
            wider_schema = schema if schema and wider == seen else job.blueprint.schema(wider)
            if wider_schema != schema:
                check_schema(wider_schema, job, wider)
                # A file has one schema, so a wider one starts another. They are merged before the commit.
                if stager.is_open:
                    receipt.files.append((stager.close(), seen))
            seen, schema = wider, wider_schema
            for key, table in _encode(rows, schema, job.layout.partition_by):
                if stager.is_open and job.grouped and key != open_key:
                    receipt.files.append((stager.close(), seen))
                if not stager.is_open:
                    stager.open(schema)
                stager.add(key, table)
                open_key = key
        if stager.is_open:
            receipt.files.append((stager.close(), seen))
    return hand_in(job.build, f"write-{index}", receipt)


def hand_in(build: Workspace, task: str, receipt: Receipt) -> Receipt:
    if build.plan_file.stat() is None:
        build.remove()
        raise build_is_gone(build)
    return Receipt.from_json(build.leave_receipt(task, receipt.to_json()))


def build_is_gone(build: Workspace) -> ConflictError:
    return ConflictError(
        f"The unfinished build in {build.folder.url_of()!r} has gone: a vacuum or another process deleted it, "
        "or the workers see different storage. Run the build again."
    )


def check_schema(schema: Unischema, job: Job, seen: Observation) -> None:
    partition_by = job.layout.partition_by
    if unknown := [name for name in partition_by if name not in schema.fields]:
        raise SchemaError(
            f"partition_by names {some_of(unknown)}, but the fields are {some_of(schema.fields, 20)}."
        )
    if len(partition_by) == len(schema.fields):
        raise SchemaError(
            "partition_by names every field, which leaves nothing for the files. Leave one out."
        )
    for key in (schema.fields[name] for name in partition_by):
        only_none_so_far = key.nullable and seen[key.name].dtype is None
        if not isinstance(key.codec, ScalarCodec) or not (
            kind_of(key.numpy_dtype) in "biuU" or only_none_so_far
        ):
            raise SchemaError(
                f"Cannot partition by {key.name!r}, which is {dtype_name(key.numpy_dtype)} {key.shape}. "
                "A partition column holds text, integers or booleans; make one with map()."
            )
    if job.petastorm:
        from imgparquet._interop.petastorm_metadata import check_readable

        check_readable(schema, partition_by)


def _chunks(items: Iterable[Item], receipt: Receipt, relabelled: set[str]) -> Iterator[list[Row]]:
    """Yield the rows a few megabytes at a time, and account for all else."""
    rows: list[Row] = []
    size = 0
    for item in items:
        if isinstance(item, Row):
            values = with_masked_as_none(item.values)
            rows.append(item if values is item.values else Row(item.where, values))
            size += weight_of(item)
        elif isinstance(item, Rejection):
            receipt.rejections.append(item)
        elif isinstance(item, Doubt):
            path, count = receipt.doubts.get(item.reason, (item.path, 0))
            receipt.doubts[item.reason] = path, count + 1
        elif isinstance(item, Relabelled):
            relabelled.add(item.column)
        else:
            receipt.filtered += 1
        if stop_requested():
            raise InterruptedError
        if len(rows) >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def weight_of(row: Row) -> int:
    """Return roughly how many bytes a row holds."""
    size = 0
    for value in row.values.values():
        if type(value) is np.ndarray:
            size += value.nbytes or _weight_of_object(value)
        elif type(value) is str:
            size += len(value)
        else:
            size += (getattr(value, "nbytes", 0) or _weight_of_object(value)) + remembered_bytes(value)
    return size


def _weight_of_object(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple):
        return len(value) and len(value) * (getattr(value[0], "nbytes", 0) or _weight_of_object(value[0]))
    return 4 * getattr(value, "width", 1) * getattr(value, "height", 2)  # a PIL image, or a number


def _encode(rows: list[Row], schema: Unischema, partition_by: list[str]) -> Iterator[tuple[Key, pa.Table]]:
    def column(name: str) -> pa.Array:
        return encode_column(
            schema.fields[name], [row.values[name] for row in rows], [row.where for row in rows]
        )

    runs: list[tuple[Key, int]] = [((), len(rows))]
    if partition_by:
        keys = list(zip(*(column(name).to_pylist() for name in partition_by), strict=True))
        rank = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        order = sorted(range(len(rows)), key=lambda number: rank[keys[number]])
        for key, row in dict(zip(keys, rows, strict=True)).items():
            _check_folder_names(dict(zip(partition_by, key, strict=True)), row.where)
        rows = [rows[number] for number in order]
        runs = [(key, len(list(run))) for key, run in groupby(keys[number] for number in order)]
    fields = [field for field in schema.fields.values() if field.name not in partition_by]
    table = pa.Table.from_arrays([column(f.name) for f in fields], schema=pa.schema(map(arrow_field, fields)))
    start = 0
    for key, count in runs:
        yield key, table.slice(start, count)
        start += count


def _check_folder_names(partition: dict[str, Any], where: str) -> None:
    for name in map(folder_name, partition, partition.values()):
        if (size := len(name.encode())) > MAX_FOLDER_BYTES:
            raise SchemaError(
                f"{printable(where)} needs the partition folder {printable(name[:40])}…, which has {size} bytes "
                f"where {MAX_FOLDER_BYTES} is the limit. Partition by a shorter value."
            )
