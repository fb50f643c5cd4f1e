"""The second pass, for staged files that cannot be published as they are.

A file is rewritten if other rows widened the schema after it was written, or if it holds several partitions.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from imgparquet._build.inference import Observation
from imgparquet._build.task import MAX_PARTITIONS, FileLayout, FileStager, Job, Key, Receipt, hand_in
from imgparquet._dask.tasks import stop_requested
from imgparquet._format.footer import UNISCHEMA_KEY
from imgparquet._format.manifest import DataFile, SideFile
from imgparquet._format.operations import not_whole
from imgparquet._format.workspace import Workspace
from imgparquet._fs.ranges import open_parquet
from imgparquet._schema.codecs import ImageFileCodec
from imgparquet._schema.decoding import decode_column
from imgparquet._schema.dtypes import kind_of
from imgparquet._schema.encoding import arrow_field, encode_column
from imgparquet._schema.revision import revised
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import some_of
from imgparquet.errors import ImgParquetError, SchemaError

_MAX_FILE_BYTES = 256 * 2**20
_MIN_TASK_BYTES = 64 * 2**20
_OPEN_FILES = 128


class StagedGroup(NamedTuple):
    """One row group of a staged file."""

    path: str
    file_size: int
    number: int
    size: int  # roughly
    near: str  # a row of the same slice, for errors
    sides: tuple[SideFile, ...]


class Rewrite(NamedTuple):
    key: Key
    row_groups: list[StagedGroup]


@dataclass(frozen=True)
class RegroupJob:
    workspace: Workspace
    schema: Unischema
    layout: FileLayout


class StagedReader:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._open = lru_cache(_OPEN_FILES)(partial(_open_staged, workspace))

    def read(self, row_group: StagedGroup, fields: list[UnischemaField]) -> pa.Table:
        """Return the cells as these fields hold them, which may be wider than those that they were written for."""
        found: dict[str, tuple[pa.ChunkedArray, UnischemaField]] = {}
        for path, size in [
            (row_group.path, row_group.file_size),
            *((s.path, s.size) for s in row_group.sides),
        ]:
            with _reading_staged(self._workspace, path):
                parquet, schema = self._open(path, size)
                table = parquet.read_row_group(row_group.number, use_threads=False)
            found |= {name: (table[name], schema.fields[name]) for name in table.column_names}
        columns = [
            _widen(found[f.name][0], found[f.name][1], f, row_group.near)
            if f.name in found
            else pa.nulls(len(table), arrow_field(f).type)
            for f in fields
        ]
        return pa.Table.from_arrays(columns, schema=pa.schema(map(arrow_field, fields)))


def plan_files(job: Job, receipts: list[Receipt], schema: Unischema) -> list[DataFile | Rewrite]:
    """Return the dataset's new files in order: staged ones that are ready, and ones to rewrite."""
    by_key = bool(job.layout.partition_by) and not job.grouped
    is_integer = [kind_of(schema.fields[name].numpy_dtype) in "iu" for name in job.layout.partition_by]
    ready: dict[str, DataFile] = {}
    groups: dict[tuple[int, Key], list[StagedGroup]] = defaultdict(list)
    for index, receipt in enumerate(receipts):
        for (file, keys), seen in receipt.files:
            if job.blueprint.schema(seen) == schema:
                ready[file.path] = file
            near, row_bytes = _first_row(seen), file.size / sum(file.row_groups)
            for number, (key, rows) in enumerate(zip(keys, file.row_groups, strict=True)):
                # One slice may have seen only booleans in a column of integers.
                key = tuple(
                    int(v) if whole and v is not None else v for v, whole in zip(key, is_integer, strict=True)
                )
                row_group = StagedGroup(file.path, file.size, number, int(rows * row_bytes), near, file.sides)
                groups[0 if by_key else index, key].append(row_group)
    check_partition_count(job, len({key for _, key in groups}))

    planned: list[DataFile | Rewrite] = []
    for group in sorted(groups, key=_key_order) if by_key else groups:
        for row_groups in _fill(groups[group], _MAX_FILE_BYTES) if by_key else [groups[group]]:
            whole = ready.get(row_groups[0].path)
            if whole and len(row_groups) == len(whole.row_groups) and row_groups[-1].path == whole.path:
                planned.append(whole)
            else:
                planned.append(Rewrite(group[1], row_groups))
    return planned


def rewrite_tasks(planned: list[DataFile | Rewrite]) -> list[list[Rewrite]]:
    """Share the rewrites among tasks. Small ones go together, since they read the same footers."""
    tasks: list[list[Rewrite]] = []
    size = _MIN_TASK_BYTES
    for rewrite in (entry for entry in planned if isinstance(entry, Rewrite)):
        if size >= _MIN_TASK_BYTES:
            tasks.append([])
            size = 0
        tasks[-1].append(rewrite)
        size += sum(row_group.size for row_group in rewrite.row_groups)
    return tasks


def regroup_files(job: RegroupJob, index: int, rewrites: list[Rewrite]) -> Receipt:
    reader = StagedReader(job.workspace)
    fields = [field for field in job.schema.fields.values() if field.name not in job.layout.partition_by]
    receipt = Receipt()
    with FileStager(job.workspace, job.layout) as stager:
        for key, row_groups in rewrites:
            stager.open(job.schema)
            for row_group in row_groups:
                if stop_requested():
                    raise InterruptedError
                stager.add(key, reader.read(row_group, fields))
            receipt.files.append((stager.close(), {}))
    return hand_in(job.workspace, f"regroup-{index}", receipt)


def check_partition_count(job: Job, count: int) -> None:
    if count > MAX_PARTITIONS:
        raise SchemaError(
            f"Partitioning by {some_of(job.layout.partition_by)} makes more than {MAX_PARTITIONS:,} folders, "
            "which is the limit. Partition by a column with fewer values, and filter the rest with where()."
        )


def _open_staged(workspace: Workspace, path: str, size: int) -> tuple[pq.ParquetFile, Unischema]:
    parquet = open_parquet(workspace.folder, path, size)
    return parquet, Unischema.from_json(parquet.metadata.metadata[UNISCHEMA_KEY])


@contextmanager
def _reading_staged(workspace: Workspace, path: str) -> Iterator[None]:
    try:
        yield
    except (ImgParquetError, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise not_whole(workspace, [path], "Run it again, and check the storage if this recurs.") from error


def _widen(cells: pa.ChunkedArray, old: UnischemaField, new: UnischemaField, near: str) -> pa.ChunkedArray:
    same_cells = old.numpy_dtype == new.numpy_dtype or isinstance(new.codec, ImageFileCodec)
    if same_cells and revised(old).codec == revised(new).codec and len(old.shape) == len(new.shape):
        return cells
    return encode_column(new, list(decode_column(old, cells)), [f"a row near {near}"] * len(cells))


def _fill(row_groups: list[StagedGroup], limit: int) -> list[list[StagedGroup]]:
    files: list[list[StagedGroup]] = [[]]
    size = 0
    for row_group in row_groups:
        if size >= limit:
            files.append([])
            size = 0
        files[-1].append(row_group)
        size += row_group.size
    return files


def _first_row(seen: Observation) -> str:
    return next(iter(seen.values())).where


def _key_order(group: tuple[int, Key]) -> list[tuple[bool, object]]:
    return [(value is None, value) for value in group[1]]
