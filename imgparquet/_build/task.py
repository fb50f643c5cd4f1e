"""The write task: one slice of input becomes chunks, then row groups, staged files and a receipt."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from imgparquet._build.chunk import Chunk, Rejection, evened
from imgparquet._build.inference import Blueprint, Observation, Seen, unify
from imgparquet._build.known import Known, StampsIn, as_stored, key_field, marks_of
from imgparquet._build.rejections import HELD_BY_A_RECEIPT, Rejections
from imgparquet._build.runs import StoredRows
from imgparquet._build.steps import Pipeline
from imgparquet._dask.tasks import stop_requested
from imgparquet._format.manifest import DataFile, SideFile
from imgparquet._format.parquet_writer import DataFileWriter
from imgparquet._format.partitions import MAX_FOLDER_BYTES, folder_name
from imgparquet._format.petastorm_metadata import check_readable
from imgparquet._format.workspace import Workspace, new_id
from imgparquet._schema.codecs import ScalarCodec
from imgparquet._schema.dtypes import dtype_name, kind_of
from imgparquet._schema.encoding import arrow_field, encode_column
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import printable, some_of
from imgparquet.errors import ConflictError, SchemaError

# The values of the partition columns; empty for an unpartitioned dataset.
Key = tuple[Any, ...]

_MAX_BUFFERED_BYTES = 64 * 2**20

MAX_PARTITIONS = 100_000


@dataclass(frozen=True)
class FileLayout:
    partition_by: list[str]
    row_group_bytes: int
    compression: str | None
    added: Sequence[str] = ()  # the columns that go in a side file


class StagedFile(NamedTuple):
    file: DataFile
    keys: list[Key]  # of each row group


class FileStager:
    """Writes one staged file at a time. A row group holds one key; a file may hold many, until regrouped."""

    def __init__(self, workspace: Workspace, layout: FileLayout) -> None:
        self._workspace = workspace
        self._layout = layout
        self._writer: DataFileWriter | None = None
        self._side: DataFileWriter | None = None
        self._side_has_values = False
        self._keys: list[Key] = []
        self._buffers: dict[Key, list[pa.Table]] = defaultdict(list)
        self._buffered_bytes: dict[Key, int] = defaultdict(int)
        self._total_bytes = 0

    def __enter__(self) -> "FileStager":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        for writer in (self._writer, self._side):
            if error is not None and writer is not None:
                writer.abort(error)

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def open(self, schema: Unischema) -> None:
        added = self._layout.added
        self._writer = self._new_writer(
            schema.name, [f for f in schema.fields.values() if f.name not in added]
        )
        self._side = self._new_writer(schema.name, [schema.fields[name] for name in added]) if added else None
        self._keys, self._side_has_values = [], False

    def add_row_group(self, key: Key, table: pa.Table) -> None:
        """Write these rows as one row group, whatever their size."""
        assert self._writer is not None
        self._writer.write_row_group(table)
        if self._side:
            self._side.write_row_group(table)
            self._side_has_values |= any(table[name].null_count < len(table) for name in self._layout.added)
        self._keys.append(key)

    def add(self, key: Key, table: pa.Table) -> None:
        budget = self._layout.row_group_bytes
        row_bytes = max(1, table.nbytes // len(table))
        while len(table):
            room = (budget - self._buffered_bytes[key]) // row_bytes
            if room < 1 and self._buffers[key]:
                self._flush(key)
                continue
            head, table = table.slice(0, max(1, room)), table.slice(min(len(table), max(1, room)))
            self._buffers[key].append(head)
            self._buffered_bytes[key] += len(head) * row_bytes
            self._total_bytes += len(head) * row_bytes
        if self._total_bytes > max(_MAX_BUFFERED_BYTES, budget):
            self._flush_all()

    def close(self) -> StagedFile:
        assert self._writer is not None
        self._flush_all()
        file = self._writer.finish(dict(zip(self._layout.partition_by, self._keys[0], strict=True)))
        self._writer = None
        if self._side and self._side_has_values:
            file = replace(file, sides=(SideFile.of(self._side.finish({}), tuple(self._layout.added)),))
        elif self._side:  # without a side file, the columns are null
            self._side.abort(InterruptedError())
        self._side = None
        return StagedFile(file, self._keys)

    def _new_writer(self, schema_name: str, fields: list[UnischemaField]) -> DataFileWriter:
        # The name is unique, so a task that runs twice never writes over itself.
        name, layout = self._workspace.name(f"{new_id()}.staged"), self._layout
        schema = Unischema(schema_name, fields)
        return DataFileWriter(self._workspace.folder, name, schema, layout.partition_by, layout.compression)

    def _flush_all(self) -> None:
        for key in list(self._buffers):
            self._flush(key)

    def _flush(self, key: Key) -> None:
        self.add_row_group(key, pa.concat_tables(self._buffers.pop(key)))
        self._total_bytes -= self._buffered_bytes.pop(key)


@dataclass(frozen=True)
class Job:
    """What all tasks of a build share."""

    workspace: Workspace
    pipeline: Pipeline
    blueprint: Blueprint
    layout: FileLayout
    grouped: bool  # rows with one key are adjacent, so each key can have its own file at once
    petastorm: bool
    skip_by: str | None = None
    stamps_in: StampsIn | None = None
    known: Known | None = None  # what was rejected before is not rejected again


class SpooledSlice(NamedTuple):
    name: str


@dataclass
class Receipt:
    # Each file, with what had been seen of the rows when its schema was chosen.
    files: list[tuple[StagedFile, Observation]] = field(default_factory=list)
    rejections: Rejections = field(default_factory=Rejections)
    filtered: int = 0
    doubts: dict[str, tuple[str, int]] = field(default_factory=dict)  # by reason: one path, and how many
    key_marks: list[int] = field(default_factory=list)  # with `skip_existing`, one for each row

    @classmethod
    def of(cls, files: Iterable[DataFile]) -> "Receipt":
        return cls([(StagedFile(file, []), {}) for file in files])

    @property
    def staged(self) -> list[DataFile]:
        return [staged.file for staged, _ in self.files]

    def files_in(self, workspace: Workspace) -> list[DataFile]:
        """Return the data and side files that the task wrote. An edit's receipt also names those that it kept."""
        files = [each for file in self.staged for each in file.with_side_files()]
        files += [DataFile(run.name, run.whole.end, [], run.checksum) for run in self.rejections.runs]
        return [file for file in files if file.path.startswith(workspace.name())]

    @property
    def rows(self) -> int:
        return sum(sum(staged.file.row_groups) for staged, _ in self.files)

    def to_json(self) -> dict[str, Any]:
        files = [
            {"file": staged.file.to_json(), "keys": staged.keys, "seen": seen} for staged, seen in self.files
        ]
        return {
            "files": files,
            "rejections": self.rejections.to_json(),
            "filtered": self.filtered,
            "doubts": self.doubts,
            "key_marks": self.key_marks,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Receipt":
        files = [
            (
                StagedFile(DataFile.from_json(entry["file"]), [tuple(key) for key in entry["keys"]]),
                {name: Seen(*seen) for name, seen in entry["seen"].items()},
            )
            for entry in stored["files"]
        ]
        rejections = Rejections.from_json(stored["rejections"])
        return cls(
            files, rejections, stored["filtered"], stored.get("doubts", {}), stored.get("key_marks", [])
        )


def write_slice(job: Job, index: int, input_slice: Any) -> Receipt:
    if isinstance(input_slice, SpooledSlice):
        input_slice = pa.ipc.open_stream(job.workspace.folder.read(input_slice.name)).read_all()
    elif isinstance(input_slice, StoredRows):
        input_slice = input_slice.load(job.workspace)
    receipt = Receipt()
    rejected: list[Rejection] = []
    relabelled: set[str] = set()
    seen: Observation = {}
    schema = open_key = None
    with FileStager(job.workspace, job.layout) as stager:
        chunks = _accounted(job.pipeline.chunks(input_slice), receipt, rejected, relabelled)
        for chunk in evened(map(job.blueprint.completed, chunks)):
            wider = unify(seen, job.blueprint.observe(chunk))
            wider = {name: column._replace(relabelled=name in relabelled) for name, column in wider.items()}
            wider_schema = schema if schema and wider == seen else job.blueprint.schema(wider)
            if wider_schema != schema:
                check_schema(wider_schema, job, wider)
                # A file has one schema, so a wider one starts another. They are merged before the commit.
                if stager.is_open:
                    receipt.files.append((stager.close(), seen))
            seen, schema = wider, wider_schema
            if (name := job.skip_by) is not None:
                receipt.key_marks += marks_of(
                    as_stored(schema.fields[name], chunk.columns[name], chunk.wheres)
                )
            for key, table in _encode(chunk, schema, job.layout.partition_by):
                if stager.is_open and job.grouped and key != open_key:
                    receipt.files.append((stager.close(), seen))
                if not stager.is_open:
                    stager.open(schema)
                stager.add(key, table)
                open_key = key
        if stager.is_open:
            receipt.files.append((stager.close(), seen))
    stamps = job.stamps_in(input_slice, {path for path, _ in rejected}) if rejected and job.stamps_in else {}
    new = [
        each for each in rejected if not (job.known and job.known.is_on_record(each, stamps.get(each.path)))
    ]
    receipt.filtered += len(rejected) - len(new)
    receipt.rejections = Rejections.of(new, stamps).holding(HELD_BY_A_RECEIPT, job.workspace)
    return hand_in(job.workspace, f"write-{index}", receipt)


def hand_in(workspace: Workspace, task: str, receipt: Receipt) -> Receipt:
    if workspace.plan_file.stat() is None:
        workspace.remove()
        raise build_is_gone(workspace)
    return Receipt.from_json(workspace.leave_receipt(task, receipt.to_json()))


def build_is_gone(workspace: Workspace) -> ConflictError:
    return ConflictError(
        f"The unfinished build in {workspace.folder.url_of()!r} has gone: a vacuum or another process deleted it, "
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
    if job.skip_by is not None:
        key_field(schema, job.skip_by)
    if job.petastorm:
        check_readable(schema, partition_by)


def _accounted(
    chunks: Iterable[Chunk], receipt: Receipt, rejected: list[Rejection], relabelled: set[str]
) -> Iterator[Chunk]:
    """Yield the chunks that have rows, and note all else."""
    for chunk in chunks:
        if stop_requested():
            raise InterruptedError
        rejected += chunk.rejections
        receipt.filtered += chunk.filtered
        relabelled.update(chunk.relabelled)
        for path, reason in chunk.doubts:
            first, count = receipt.doubts.get(reason, (path, 0))
            receipt.doubts[reason] = first, count + 1
        if len(chunk):
            yield chunk


def _encode(chunk: Chunk, schema: Unischema, partition_by: list[str]) -> Iterator[tuple[Key, pa.Table]]:
    def column(name: str) -> pa.Array:
        return encode_column(schema.fields[name], chunk.columns[name], chunk.wheres)

    counts: dict[Key, int] = {(): len(chunk)}
    if partition_by:
        rows_of: dict[Key, list[int]] = {}
        for number, key in enumerate(zip(*(column(name).to_pylist() for name in partition_by), strict=True)):
            rows_of.setdefault(key, []).append(number)
        for key, rows in rows_of.items():
            check_folder_names(dict(zip(partition_by, key, strict=True)), chunk.wheres[rows[-1]])
        counts = {key: len(rows) for key, rows in rows_of.items()}
        if len(counts) > 1:
            chunk = chunk.take([number for rows in rows_of.values() for number in rows])
    fields = [field for field in schema.fields.values() if field.name not in partition_by]
    table = pa.Table.from_arrays([column(f.name) for f in fields], schema=pa.schema(map(arrow_field, fields)))
    start = 0
    for key, count in counts.items():
        yield key, table.slice(start, count)
        start += count


def check_folder_names(partition: dict[str, Any], where: str) -> None:
    for name in map(folder_name, partition, partition.values()):
        if (size := len(name.encode())) > MAX_FOLDER_BYTES:
            raise SchemaError(
                f"{printable(where)} needs the partition folder {printable(name[:40])}…, which has {size} bytes "
                f"where {MAX_FOLDER_BYTES} is the limit. Partition by a shorter value."
            )
