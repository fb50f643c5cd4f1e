"""The tasks of `add_columns`: making the new columns' cells for one data file, and putting them beside or in it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from imgparquet._build.chunk import Chunk, RowNames, evened
from imgparquet._build.inference import Blueprint, Observation, unify
from imgparquet._build.regroup import StagedGroup, StagedReader
from imgparquet._build.steps import function_failure
from imgparquet._build.task import Receipt, hand_in
from imgparquet._dask.tasks import stop_requested
from imgparquet._edit.cells import FileCells, encoded, nulls, spliced, table_of
from imgparquet._edit.rewrite import (
    EditJob,
    GroupCells,
    side_stager,
    with_side,
    write_data_file,
    write_side_file,
)
from imgparquet._edit.values import Assignment, check_new_names
from imgparquet._format.manifest import DataFile
from imgparquet._read.dataset import Dataset
from imgparquet._read.views import View
from imgparquet._schema.original import own_copy
from imgparquet._schema.unischema import Unischema, UnischemaField
from imgparquet._text import counted
from imgparquet.errors import UserFunctionError

_WINDOW_MB = 64


@dataclass(frozen=True)
class FunctionJob(EditJob):
    function: Callable[[dict[str, Any]], Any]
    batch_size: int


def new_fields(seen: Observation) -> list[UnischemaField]:
    """An added column may always be null, since a later append need not have it."""
    fields = Blueprint("", {}, False, {}).schema(seen).fields.values()
    return [replace(field, nullable=True) for field in fields]


def write_values(job: EditJob, index: int, assignment: Assignment) -> Receipt:
    file, fields = job.file(index), [job.schema.fields[name] for name in assignment.columns]
    groups = (
        _row_group(fields, count, own.rows, own.chunks)
        for count, own in zip(file.row_groups, assignment.by_row_group(file), strict=True)
    )
    side = write_side_file(job, FileCells(job.view.only_source, file), fields, groups)
    return hand_in(job.workspace, f"write-{index}", Receipt.of([side]))


def compute_values(job: FunctionJob, index: int, _part: None) -> Receipt:
    """As in a build, a file has one schema, so results that need a wider one start another file."""
    file, chosen = job.file(index), list(job.chosen_in(index))
    results = _Results(job, index, chosen)
    receipt, blueprint = Receipt(), Blueprint("", {}, False, {})
    seen: Observation = {}
    fields: list[UnischemaField] = []
    with side_stager(job.workspace, FileCells(job.view.only_source, file).compression) as stager:
        for count, rows in zip(file.row_groups, chosen, strict=True):
            chunks = results.take(len(rows))
            wider = seen
            for chunk in chunks or [results.first]:
                wider = unify(wider, blueprint.observe(chunk))
            if new_fields(wider) != fields:
                if stager.is_open:
                    receipt.files.append((stager.close(), seen))
                fields = new_fields(wider)
                stager.open(Unischema(job.schema.name, fields))
            seen = wider

            def column(name: str, chunks: list[Chunk] = chunks) -> list[Chunk]:
                return [Chunk({name: chunk.columns[name]}, chunk.wheres) for chunk in chunks]

            stager.add_row_group((), table_of(fields, _row_group(fields, count, rows, column)))
        receipt.files.append((stager.close(), seen))
    return hand_in(job.workspace, f"write-{index}", receipt)


def settle_values(job: EditJob, index: int, pieces: list[DataFile]) -> Receipt:
    """Join a file's staged cells under the final schema: in one side file, or for Petastorm in the data file."""
    file, old = job.file(index), job.view.source.schema.fields
    cells = FileCells(job.view.only_source, file)
    fields = [field for field in job.fields if field.name not in old]
    groups = _staged_columns(job, file, pieces, fields)
    if job.added:
        written = with_side(file, write_side_file(job, cells, fields, groups), fields)
    else:
        kept = cells.row_groups([field for field in job.fields if field.name in old])
        written = write_data_file(
            job, file, cells, (own | new for own, new in zip(kept, groups, strict=True))
        )
    return hand_in(job.workspace, f"regroup-{index}", Receipt.of([written]))


def _staged_columns(
    job: EditJob, file: DataFile, pieces: list[DataFile], fields: list[UnischemaField]
) -> Iterator[GroupCells]:
    reader = StagedReader(job.workspace)
    for piece in pieces:
        for number in range(len(piece.row_groups)):
            table = reader.read(
                StagedGroup(piece.path, piece.size, number, 0, f"those of {file.path}", ()), fields
            )
            yield dict(zip(table.column_names, table.columns, strict=True))
    if not pieces:
        for rows in file.row_groups:
            yield {field.name: nulls(field, rows) for field in fields}


def _row_group(
    fields: list[UnischemaField], count: int, rows: np.ndarray, chunks_of: Callable[[str], Any]
) -> GroupCells:
    """Return `count` rows, of which `rows` have values and the others null."""
    if stop_requested():
        raise InterruptedError
    columns = {field.name: nulls(field, count) for field in fields}
    if len(rows):
        for field in fields:
            new = encoded(field, chunks_of(field.name))
            columns[field.name] = spliced(field, columns[field.name], rows, new)
    return columns


class _Results:
    """What the function makes of a file's chosen rows. Its batches pay no heed to where row groups end."""

    def __init__(self, job: FunctionJob, index: int, chosen: list[np.ndarray]) -> None:
        source = job.view.only_source
        starts = source.bounds[job.view.snapshot.files.group_bounds[index] :]
        self._job = job
        self._rows = np.concatenate([rows + start for rows, start in zip(chosen, starts, strict=False)])
        self._chunks = evened(self._computed(Dataset(View.whole(source)).select(job.view.columns)))
        self.first = self._held = next(self._chunks)

    def take(self, count: int) -> list[Chunk]:
        taken = []
        while count:
            held = self._held if len(self._held) else next(self._chunks)
            taken.append(held.part(slice(count)))
            self._held, count = held.part(slice(count, None)), count - len(taken[-1])
        return taken

    def _computed(self, whole: Dataset) -> Iterator[Chunk]:
        size, function = self._job.batch_size, self._job.function
        # Tasks already fill the cores, so the reader starts no threads to decode.
        with whole.subset(self._rows).reader(batch_size=size, threads=0, window_mb=_WINDOW_MB) as reader:
            for start, batch in zip(range(0, len(self._rows), size), reader, strict=True):
                if stop_requested():
                    raise InterruptedError
                wheres = RowNames(self._rows[start : start + size].tolist())
                where = f"the batch that starts with {wheres[0]}"
                try:
                    result = function(batch)
                    if isinstance(result, Mapping):
                        result = {name: _own_values(values) for name, values in result.items()}
                except Exception as error:
                    raise function_failure("add_columns", function, where, error) from error
                self._check(result, len(wheres), where)
                yield Chunk.of_columns(result, wheres)

    def _check(self, result: Any, count: int, where: str) -> None:
        if not isinstance(result, Mapping) or not result:
            found = "no columns" if isinstance(result, Mapping) else type(result).__name__
            raise UserFunctionError(
                f"The add_columns function gave {found} for {where}. "
                "It must return a dict from each new column to an array with a value for each row."
            )
        check_new_names(list(result), self._job.view.source.schema.fields)
        for name, values in result.items():
            is_column = isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim)
            if not is_column or len(values) != count:
                raise UserFunctionError(
                    f"The add_columns function gave {counted(len(values), 'value') if is_column else 'a single value'} "
                    f"of {name!r} for {where}, which has {counted(count, 'row')}. It must give one for each row."
                )


def _own_values(values: Any) -> Any:
    """Copy a result, since the function may fill the same array again for the next batch."""
    if isinstance(values, list | tuple):
        return [own_copy(value) for value in values]
    return np.array(values, subok=True) if isinstance(values, np.ndarray) else np.asarray(values).copy()
