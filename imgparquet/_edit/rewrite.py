"""The tasks that write a data file anew: without some rows, with other values, or merged with its neighbours."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from imgparquet._build.known import distinct_rows
from imgparquet._build.plan import DEFAULT_ROW_GROUP_MB
from imgparquet._build.task import FileLayout, FileStager, Key, Receipt, check_folder_names, hand_in
from imgparquet._dask.tasks import stop_requested
from imgparquet._edit.cells import FileCells, encoded, picked, spliced, table_of
from imgparquet._edit.values import Assignment
from imgparquet._format.manifest import DataFile, SideFile
from imgparquet._format.workspace import Workspace
from imgparquet._read.views import View
from imgparquet._schema.unischema import Unischema, UnischemaField

_MAX_MOVING_BYTES = 256 * 2**20
_DEFAULT_ROW_GROUP_BYTES = DEFAULT_ROW_GROUP_MB * 2**20

GroupCells = dict[str, pa.ChunkedArray]  # the encoded cells of a row group


@dataclass(frozen=True)
class EditJob:
    """What all tasks of an edit share. The schema, side columns and partitioning are those that it leads to."""

    workspace: Workspace
    view: View
    schema: Unischema
    added: list[str]
    partition_by: list[str]

    @property
    def fields(self) -> list[UnischemaField]:
        """Those that files hold."""
        return [field for field in self.schema.fields.values() if field.name not in self.partition_by]

    def file(self, index: int) -> DataFile:
        return self.view.snapshot.files[index]

    def chosen_in(self, index: int) -> Iterator[np.ndarray]:
        """Yield the view's rows in each row group of a file, counted from the start of that group."""
        for group in range(*self.view.snapshot.files.group_bounds[index : index + 2].tolist()):
            yield distinct_rows(self.view, group) - self.view.source.bounds[group]

    def key_of(self, file: DataFile) -> Key:
        return tuple(file.partition[name] for name in self.partition_by)


class _Output:
    """Stages data files with their side files, one after another, and notes the ids of their rows."""

    def __init__(self, job: EditJob, compression: str | None, row_group_bytes: int = 0) -> None:
        layout = FileLayout(
            job.partition_by, row_group_bytes or _DEFAULT_ROW_GROUP_BYTES, compression, job.added
        )
        self.stager = FileStager(job.workspace, layout)
        self.files: list[DataFile] = []
        self._schema = job.schema
        self._ids: list[np.ndarray] = []

    def add(self, key: Key, table: pa.Table, ids: np.ndarray, *, as_row_group: bool) -> None:
        if stop_requested():
            raise InterruptedError
        if len(ids):
            if not self.stager.is_open:
                self.stager.open(self._schema)
            (self.stager.add_row_group if as_row_group else self.stager.add)(key, table)
            self._ids.append(ids)

    def end_file(self) -> None:
        if self.stager.is_open:
            self.files.append(self.stager.close().file.with_ids(np.concatenate(self._ids)))
            self._ids = []


def delete_from_file(job: EditJob, index: int, _part: None) -> Receipt:
    file = job.file(index)
    cells = FileCells(job.view.only_source, file)
    output = _Output(job, cells.compression)
    with output.stager:
        groups = zip(_ids_by_group(file), job.chosen_in(index), cells.row_groups(job.fields), strict=True)
        for ids, chosen, columns in groups:
            kept = np.delete(np.arange(len(ids)), chosen)
            output.add(job.key_of(file), _rows_of(job, columns, kept), ids[kept], as_row_group=True)
        output.end_file()
    return hand_in(job.workspace, f"write-{index}", Receipt.of(output.files))


def copy_file(job: EditJob, index: int, _part: None) -> Receipt:
    """Write the job's columns of a file, in the same row groups."""
    file = job.file(index)
    cells = FileCells(job.view.only_source, file)
    stored = _stored_only(job)
    written = write_data_file(stored, file, cells, cells.row_groups(stored.fields))
    return hand_in(job.workspace, f"write-{index}", Receipt.of([replace(written, sides=file.sides)]))


def merge_files(job: EditJob, index: int, indices: list[int]) -> Receipt:
    if len(indices) == 1:
        return copy_file(job, index, None)
    files = [job.file(each) for each in indices]
    cells_of = partial(FileCells, job.view.only_source)
    output = _Output(
        job, cells_of(files[0]).compression, max(cells_of(file).full_group_bytes for file in files)
    )
    with output.stager:
        for file in files:
            for ids, columns in zip(_ids_by_group(file), cells_of(file).row_groups(job.fields), strict=True):
                output.add(job.key_of(file), table_of(job.fields, columns), ids, as_row_group=False)
        output.end_file()
    return hand_in(job.workspace, f"write-{index}", Receipt.of(output.files))


def update_file(job: EditJob, index: int, assignment: Assignment) -> Receipt:
    """Rewrite no more than holds the changed columns. Rows that change partition take all their cells along."""
    file = job.file(index)
    cells = FileCells(job.view.only_source, file)
    if destinations := _destinations(job, file, assignment):
        files = _update_and_move(job, file, cells, assignment, destinations)
        return hand_in(job.workspace, f"write-{index}", Receipt.of(files))
    stored, updated = _stored_only(job), file
    if any(field.name in assignment.columns for field in stored.fields):
        groups = _updated_groups(file, cells, stored.fields, assignment)
        updated = replace(write_data_file(stored, file, cells, groups), sides=file.sides)
    if fields := [job.schema.fields[name] for name in job.added if name in assignment.columns]:
        side = write_side_file(job, cells, fields, _updated_groups(file, cells, fields, assignment))
        updated = with_side(updated, side, fields)
    return hand_in(job.workspace, f"write-{index}", Receipt.of([updated]))


def write_data_file(job: EditJob, file: DataFile, cells: FileCells, groups: Iterable[GroupCells]) -> DataFile:
    """Stage a file in place of another, with the same rows in the same row groups."""
    output = _Output(job, cells.compression)
    with output.stager:
        for ids, columns in zip(_ids_by_group(file), groups, strict=True):
            output.add(job.key_of(file), table_of(job.fields, columns), ids, as_row_group=True)
        output.end_file()
    [written] = output.files
    return written


def write_side_file(
    job: EditJob, cells: FileCells, fields: list[UnischemaField], groups: Iterable[GroupCells]
) -> DataFile:
    with side_stager(job.workspace, cells.compression) as stager:
        stager.open(Unischema(job.schema.name, fields))
        for columns in groups:
            stager.add_row_group((), table_of(fields, columns))
        return stager.close().file


def with_side(file: DataFile, staged: DataFile, fields: list[UnischemaField]) -> DataFile:
    return replace(file, sides=(*file.sides, SideFile.of(staged, (field.name for field in fields))))


def side_stager(workspace: Workspace, compression: str | None) -> FileStager:
    return FileStager(workspace, FileLayout([], _DEFAULT_ROW_GROUP_BYTES, compression))


def _stored_only(job: EditJob) -> EditJob:
    """Return the job for a data file alone, whose side files stay as they are."""
    fields = [field for field in job.schema.fields.values() if field.name not in job.added]
    return replace(job, schema=Unischema(job.schema.name, fields), added=[])


def _ids_by_group(file: DataFile) -> list[np.ndarray]:
    return np.split(file.row_ids, np.cumsum(file.row_groups)[:-1])


def _destinations(job: EditJob, file: DataFile, assignment: Assignment) -> dict[int, Key]:
    """Return the new partition of each row that leaves the file's."""
    if assignment.columns.keys().isdisjoint(job.partition_by):
        return {}
    columns = []
    for name in job.partition_by:
        is_given = name in assignment.columns
        given = encoded(job.schema.fields[name], assignment.chunks(name)).to_pylist() if is_given else []
        columns.append(given if len(given) > 1 else (given or [file.partition[name]]) * len(assignment.rows))
    keys = list(zip(*columns, strict=True))
    for key, number in {key: number for number, key in enumerate(keys)}.items():
        check_folder_names(dict(zip(job.partition_by, key, strict=True)), assignment.wheres[number])
    own = job.key_of(file)
    return {row: key for row, key in zip(assignment.rows.tolist(), keys, strict=True) if key != own}


def _updated_groups(
    file: DataFile, cells: FileCells, fields: list[UnischemaField], assignment: Assignment
) -> Iterator[GroupCells]:
    for columns, own in zip(cells.row_groups(fields), assignment.by_row_group(file), strict=True):
        for field in fields:
            if len(own.rows) and field.name in own.columns:
                new = encoded(field, own.chunks(field.name))
                columns[field.name] = spliced(field, columns[field.name], own.rows, new)
        yield columns


def _update_and_move(
    job: EditJob, file: DataFile, cells: FileCells, assignment: Assignment, destinations: dict[int, Key]
) -> list[DataFile]:
    staying, leaving = (
        _Output(job, cells.compression),
        _Output(job, cells.compression, cells.full_group_bytes),
    )
    waiting: dict[Key, list[tuple[pa.Table, np.ndarray]]] = defaultdict(list)
    waiting_bytes = start = 0

    def write_waiting() -> None:
        for key in list(waiting):
            for table, ids in waiting.pop(key):
                leaving.add(key, table, ids, as_row_group=False)
            leaving.end_file()

    movers = np.fromiter(destinations, np.int64, len(destinations))
    with staying.stager, leaving.stager:
        groups = _updated_groups(file, cells, job.fields, assignment)
        for ids, columns in zip(_ids_by_group(file), groups, strict=True):
            moved = movers[slice(*movers.searchsorted([start, start + len(ids)]))] - start
            kept = np.delete(np.arange(len(ids)), moved)
            staying.add(job.key_of(file), _rows_of(job, columns, kept), ids[kept], as_row_group=True)
            rows_of: dict[Key, list[int]] = defaultdict(list)
            for row in moved.tolist():
                rows_of[destinations[start + row]].append(row)
            for key, rows in rows_of.items():
                waiting[key].append((_rows_of(job, columns, np.array(rows)), ids[rows]))
            # A slice keeps its whole row group in memory.
            waiting_bytes += sum(column.nbytes for column in columns.values()) if rows_of else 0
            if waiting_bytes > _MAX_MOVING_BYTES:
                write_waiting()
                waiting_bytes = 0
            start += len(ids)
        staying.end_file()
        write_waiting()
    return staying.files + leaving.files


def _rows_of(job: EditJob, columns: GroupCells, rows: np.ndarray) -> pa.Table:
    return table_of(job.fields, {name: picked(cells, rows) for name, cells in columns.items()})
